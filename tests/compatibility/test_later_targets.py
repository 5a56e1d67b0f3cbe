"""The FFI targets that came after format version 1 keep their formats too.

`later/few_heads.bin` is `export()`, serialized by jax 0.12.1. Never write it again.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dsa
from tests.compatibility import custom_calls
from tests.compatibility.handlers import Handler, handlers_of
from tests.support import dense, programs

STORED = Path(__file__).parent / "later" / "few_heads.bin"
SHAPES = (2048, 8, 576), (1500, 576), (8,)
BACKWARD = "q kv indices lengths d_out lse kept d_common"
FORMATS = {
    "jax_dsa_union_mla_v1": ("q kv indices lengths sinks", "out lse scratch"),
    "jax_dsa_union_mla_backward_v1": (BACKWARD, "d_q d_kv scratch"),
    "jax_dsa_exact_mla_backward_v1": (f"{BACKWARD} rounders", "d_q d_kv scratch"),
}

needs_the_exporting_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="the export was written by jax 0.12.1"
)


def attend_both_ways(q, kv, sinks, implementation):
    indices = (jnp.arange(1024) + 37 * jnp.arange(len(q))[:, None]) % 1600
    mla = partial(jax_dsa.sparse_mla, value_dim=512, sinks=sinks, implementation=implementation)
    passes = (jax.vjp(partial(mla, indices=indices, deterministic=x), q, kv) for x in (False, True))
    return [(out, pull_back(out)) for out, pull_back in passes]


def export():
    return jax.export.export(
        jax.jit(partial(attend_both_ways, implementation="native")),
        platforms=["cuda"],
        disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS,
    )(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in SHAPES))


def stored_export():
    return jax.export.deserialize(bytearray(STORED.read_bytes()))


def test_every_target_has_a_format():
    assert set(jax_dsa.ffi.TARGETS) == {*custom_calls.FORMATS, *FORMATS}


@pytest.mark.parametrize("target", FORMATS)
def test_the_handler_keeps_its_order(target):
    operands, results = map(str.split, FORMATS[target])
    assert handlers_of(target) == {"cuda": Handler(operands, results, ["scale", "key_cost"])}


@needs_the_exporting_jax
def test_the_stored_export_calls_each_target():
    assert programs.kernel_targets(stored_export().mlir_module()) >= set(FORMATS)


@needs_the_exporting_jax
@pytest.mark.gpu
@pytest.mark.hopper
def test_the_stored_export_agrees_with_the_reference():
    operands = [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(SHAPES)]
    expected = jax.jit(partial(attend_both_ways, implementation="xla"))(*operands)
    jax_dsa.ffi.register("cuda")
    actual = stored_export().call(*operands)
    dense.assert_close(actual, jax.tree.map(np.float64, expected), jnp.bfloat16)
