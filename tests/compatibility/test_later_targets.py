"""The FFI targets that came after format version 1 keep their formats too.

Each `later/NAME.bin` is `export(NAME)`, serialized by jax 0.12.1. Never write one again.
"""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dsa
from jax_dsa._formats.rotation import Rotation
from jax_dsa._ops.expanded_mla.api import expanded_mla
from jax_dsa._ops.indexer_loss.routes import SLOT_ATTENTION, WINDOW_LSE
from tests.compatibility import custom_calls
from tests.compatibility.handlers import Handler, handlers_of
from tests.support import dense, programs

BACKWARD = "q kv indices lengths d_out lse kept d_common"
GROUPED = "q keys values indices starts ends page_table"
EXPANDED = "q table q_tails key_tails indices starts ends"
KEY_SET = "values_{0} scales_{0} page_table_{0} indices_{0} starts_{0} ends_{0}"
# For each stored export: its targets' operands, results and attributes.
FORMATS = {
    "few_heads": {
        "jax_dsa_union_mla_v1": ("q kv indices lengths sinks", "out lse scratch", "scale key_cost"),
        "jax_dsa_union_mla_backward_v1": (BACKWARD, "d_q d_kv scratch", "scale key_cost"),
        "jax_dsa_exact_mla_backward_v1": (
            f"{BACKWARD} rounders",
            "d_q d_kv scratch",
            "scale key_cost",
        ),
    },
    "grouped": {
        "jax_dsa_grouped_v1": (f"{GROUPED} sinks", "out lse scratch", "scale"),
        "jax_dsa_grouped_backward_v1": (
            f"{GROUPED} d_out shift bias key_rounders value_rounders",
            "d_q d_keys d_values scratch",
            "scale",
        ),
    },
    "key_sets": {
        "jax_dsa_key_sets_v1": (
            f"q sinks {KEY_SET.format(0)} {KEY_SET.format(1)}",
            "out lse split_out split_lse",
            "scale format_0 format_1",
        ),
    },
    "loss": {"jax_dsa_loss_target_v1": ("q keys corner indices starts ends lse", "out", "scale")},
    "expanded": {
        "jax_dsa_expanded_mla_v1": (EXPANDED, "out lse scratch", "scale"),
        "jax_dsa_expanded_mla_backward_v1": (
            f"{EXPANDED} d_out shift bias",
            "d_q d_table d_key_tails scratch",
            "scale",
        ),
    },
    "fused": {
        "jax_dsa_indexer_top_k_v2": (
            "q q_scales weights keys key_scales page_table starts ends offsets blocks first_entry",
            "scores indices scratch",
            "block_size",
        ),
    },
    "candidates": {
        "jax_dsa_indexer_candidates_v1": (
            "q q_scales weights keys key_scales page_table starts ends",
            "blocks scratch",
            "",
        ),
    },
}
TARGETS = {target: names for some in FORMATS.values() for target, names in some.items()}

needs_the_exporting_jax = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="the export was written by jax 0.12.1"
)


def attend_both_ways(q, kv, sinks, implementation):
    indices = (jnp.arange(1024) + 37 * jnp.arange(len(q))[:, None]) % 1600
    mla = partial(jax_dsa.sparse_mla, value_dim=512, sinks=sinks, implementation=implementation)
    passes = (jax.vjp(partial(mla, indices=indices, deterministic=x), q, kv) for x in (False, True))
    return [(out, pull_back(out)) for out, pull_back in passes]


def attend_in_groups(q, k, v, sinks, implementation):
    indices, ends = (jnp.arange(64) + 7 * jnp.arange(len(q))[:, None]) % 620, jnp.arange(len(q))
    attend = partial(jax_dsa.sparse_attention, sinks=sinks, implementation=implementation)

    def over_pages(q, *stored):
        pools = (x.reshape(60, 10, *x.shape[1:]) for x in stored)
        paged = (jax_dsa.PagedKeys(pool, 58 - jnp.arange(60)) for pool in pools)
        return attend(q, *paged, starts=ends - 90, ends=ends)

    calls = *(partial(attend, indices=indices, deterministic=x) for x in (False, True)), over_pages
    passes = (jax.vjp(call, q, k, v) for call in calls)
    return [(out, pull_back(out)) for out, pull_back in passes]


def attend_to_sets(q, kv, sinks, implementation):
    def attend(format):
        width = 576 if format == "v3.2" else 512
        plain = kv[..., :width]
        pool = jax_dsa.quantize_latents(plain, format)
        sets = [
            jax_dsa.KeySet(plain[0], starts=jnp.array([3, 9]), ends=40),
            jax_dsa.KeySet(
                jax_dsa.PagedKeys(pool, jnp.array([2, 1])), jnp.arange(200).reshape(2, 100)
            ),
        ]
        options = {"value_dim": 512, "sinks": sinks, "implementation": implementation}
        return jax_dsa.sparse_mla(q[..., :width], sets, **options)

    return [attend(format) for format in ("v3.2", "v3.2_no_rope", "v4", "v4.1", "v4.1_fp4")]


def weigh_keys(q, keys, implementation):
    """The loss's own ops, since the rest of it is Triton's, whose exports do not last."""
    operands, ends = {"q": q, "keys": keys}, 11 * jnp.arange(len(q)) + 9
    options = {"scale": 0.05, "memory_budget": 2**28, "implementation": implementation}
    indices = (jnp.arange(150) + 7 * jnp.arange(len(q))[:, None]) % len(keys)
    lse = WINDOW_LSE(operands | {"starts": ends - 140, "ends": ends}, **options)
    return lse, SLOT_ATTENTION(operands | lse | {"indices": indices}, **options)


def attend_expanded(q, latents, up, implementation):
    rows = jnp.arange(len(q))
    angles = rows[:, None] * 0.9 ** jnp.arange(32)
    rotation = Rotation(jnp.cos(angles), jnp.sin(angles), is_interleaved=True)

    def attend(q, latents, up, **seen):
        options = {"scale": 0.07, "implementation": implementation}
        return expanded_mla(q, latents, up / 8, rotation, **seen, **options)[0]

    chosen = {"indices": (jnp.arange(64) + 7 * rows[:, None]) % 620}
    windows = {"indices": None, "starts": rows - 90, "ends": rows + 1}
    passes = (jax.vjp(partial(attend, **seen), q, latents, up) for seen in (chosen, windows))
    return [(out, pull_back(out)) for out, pull_back in passes]


def select_fused(q, keys, weights, implementation):
    """Only the scores, in order, since keys that all but tie may change places."""
    rows = jnp.arange(len(q))
    blocks = 3 * jnp.arange(20) + rows[:, None] % 3
    options = {"starts": rows % 50, "ends": 300 + rows % 99, "implementation": implementation}

    def select(quantize, candidates):
        pool = quantize(keys.reshape(8, 64, 128))
        operands = quantize(q), jax_dsa.PagedKeys(pool, 7 - jnp.arange(8)), weights
        return jnp.sort(jax_dsa.indexer_top_k(*operands, 16, candidates=candidates, **options)[0])

    return [
        select(quantize, candidates)
        for quantize in (jax_dsa.quantize_fp8, jax_dsa.quantize_fp4)
        for candidates in (None, jax_dsa.Candidates(blocks, 8, is_sorted=True))
    ]


def pick_candidates(q, keys, weights, implementation):
    """Small integers make the scores exact."""
    q, keys, weights = map(jnp.round, (q, keys, weights))
    rows = jnp.arange(len(q))
    options = {"starts": rows % 50, "ends": 300 + rows % 99, "implementation": implementation}

    def pick(quantize):
        pages = jax_dsa.PagedKeys(quantize(keys.reshape(8, 64, 128)), 7 - jnp.arange(8))
        blocks = jax_dsa.indexer_candidates(quantize(q), pages, weights, 16, **options).blocks
        return jax.nn.one_hot(blocks, 64)

    return [pick(jax_dsa.quantize_fp8), pick(jax_dsa.quantize_fp4)]


CALLS = {
    "candidates": (pick_candidates, [(1024, 12, 128), (512, 128), (1024, 12)]),
    "expanded": (attend_expanded, [(600, 32, 192), (600, 128), (64, 32, 256)]),
    "fused": (select_fused, [(1024, 12, 128), (512, 128), (1024, 12)]),
    "few_heads": (attend_both_ways, [(2048, 8, 576), (1500, 576), (8,)]),
    "grouped": (attend_in_groups, [(600, 32, 64), (600, 8, 64), (600, 8, 64), (32,)]),
    "key_sets": (attend_to_sets, [(2, 8, 576), (3, 64, 576), (8,)]),
    "loss": (weigh_keys, [(20, 1, 32, 576), (300, 1, 576)]),
}


def export(name):
    call, shapes = CALLS[name]
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps paths out of the export.
    return jax.export.export(
        jax.jit(partial(call, implementation="native")),
        platforms=["cuda"],
        disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS,
    )(*(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes))


def stored_export(name):
    path = Path(__file__).parent / "later" / f"{name}.bin"
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_every_target_has_a_format():
    assert set(jax_dsa.ffi.TARGETS) == {*custom_calls.FORMATS, *TARGETS}


@pytest.mark.parametrize("target", TARGETS)
def test_the_handler_keeps_its_order(target):
    assert handlers_of(target) == {"cuda": Handler(*map(str.split, TARGETS[target]))}


@needs_the_exporting_jax
@pytest.mark.parametrize("name", FORMATS)
def test_the_stored_export_calls_each_target(name):
    assert programs.kernel_targets(stored_export(name).mlir_module()) >= set(FORMATS[name])


@needs_the_exporting_jax
@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", FORMATS)
def test_the_stored_export_agrees_with_the_reference(name):
    call, shapes = CALLS[name]
    operands = [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]
    expected = jax.jit(partial(call, implementation="xla"))(*operands)
    jax_dsa.ffi.register("cuda")
    actual = stored_export(name).call(*operands)
    dense.assert_close(actual, jax.tree.map(np.float64, expected), jnp.bfloat16)
