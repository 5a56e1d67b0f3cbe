"""The Triton scorer and top-k compile for Hopper. Lowering does that, and needs no GPU."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import export

import jax_dsa
from tests import inputs, programs

pytest.importorskip("jax_triton")


@pytest.mark.parametrize(
    ("dtype", "shape", "k", "order"),
    [
        (jnp.float32, "4096, 32768", 2048, "index"),
        (jnp.float32, "t, n", 4096, "score"),
        (jnp.bfloat16, "t, n", 512, "score"),
        (jnp.float16, "1, 1", 1, "index"),
    ],
    ids=str,
)
def test_top_k(dtype, shape, k, order):
    def select(scores, ends):
        return jax_dsa.top_k(scores, k, ends=ends, order=order, implementation="triton")

    scores = jax.ShapeDtypeStruct(export.symbolic_shape(shape), dtype)
    assert_compiles(select, scores, jax.ShapeDtypeStruct(scores.shape[:1], jnp.int32))


@pytest.mark.parametrize(
    ("heads", "channels", "format"),
    [(64, 128, "fp8"), (4, 64, "fp8"), (128, 128, jnp.bfloat16), (12, 64, jnp.float32)],
    ids=str,
)
def test_scores(heads, channels, format):
    operands = inputs.exact_indexer((2, 2), (2, 2), heads, channels, (format, format))
    shapes = export.symbolic_args_specs(operands, ("b, t, ...", "b, n, ...", "b, t, ..."))
    assert_compiles(partial(jax_dsa.indexer_scores, ends=1, implementation="triton"), *shapes)


def assert_compiles(f, *shapes):
    checks = jax_dsa.EXPORT_DISABLED_CHECKS
    artifact = export.export(jax.jit(f), platforms=("cuda",), disabled_checks=checks)(*shapes)
    assert programs.kernel_targets(artifact.mlir_module()) == {programs.TRITON_TARGET}
