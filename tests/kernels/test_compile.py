"""The Triton kernels compile with no GPU. The gate's own tests compile the gate."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import export

import jax_dsa
from tests.support import inputs, paging, programs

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


@pytest.mark.parametrize(("queries", "format"), [(1, "fp8"), (3, "fp4"), (128, "fp4")])
def test_pages_and_candidates(queries, format):
    def select(q, keys, weights):
        options = {"ends": 99, "implementation": "triton"}
        candidates = jax_dsa.indexer_candidates(q, keys, weights, 4, **options)
        return jax_dsa.indexer_top_k(q, keys, weights, 9, candidates=candidates, **options)

    q, keys, weights = inputs.exact_indexer((2, queries), (2, 128), 32, 128, (format, format))
    assert_compiles(select, q, paging.paged(keys, 64), weights)


@pytest.mark.parametrize(("queries", "is_latent"), [("t", True), ("1", False)])
@pytest.mark.quick
def test_attention_and_the_loss_both_ways(queries, is_latent):
    def total(q, kv, indices):
        options = {"indices": indices, "implementation": "triton"}
        if is_latent:
            out = jax_dsa.sparse_mla(q, kv[:, 0], value_dim=512, **options)
        else:
            out = jax_dsa.sparse_attention(q, kv, kv, **options)
        loss = jax_dsa.indexer_loss(q[..., :128], kv[:, 0, :128], q[..., 0], q, kv, **options)
        return out.sum() + loss.sum()

    rows, keys = export.symbolic_shape(f"{queries}, n")
    groups, channels = (1, 576) if is_latent else (8, 128)
    assert_compiles(
        jax.value_and_grad(total, (0, 1)),
        jax.ShapeDtypeStruct((rows, 64, channels), jnp.bfloat16),
        jax.ShapeDtypeStruct((keys, groups, channels), jnp.bfloat16),
        jax.ShapeDtypeStruct((rows, 256), jnp.int32),
    )


def test_key_sets_of_symbolic_sizes():
    def attend(q, recent, entries, indices):
        sets = [
            jax_dsa.KeySet(jax_dsa.quantize_latents(recent, "v4.1"), ends=9),
            jax_dsa.KeySet(jax_dsa.quantize_latents(entries, "v3.2_no_rope"), indices),
        ]
        return jax_dsa.sparse_mla(q, sets, value_dim=512, implementation="triton")

    b, t, n, m = export.symbolic_shape("b, t, n, m")
    shapes = (b, t, 16, 512), (b, n, 512), (m, 512)
    floats = [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]
    assert_compiles(attend, *floats, jax.ShapeDtypeStruct((b, t, 70), jnp.int32))


def test_a_kernel_must_declare_its_buffers_in_the_order_that_they_arrive():
    from jax_dsa.kernels.common.launch import launch

    kernel = SimpleNamespace(__name__="add", arg_names=["out", "total"])
    outputs = {"out": jax.ShapeDtypeStruct((1,), jnp.float32), "total": jnp.zeros(1)}
    with pytest.raises(TypeError, match=r"add must declare \['total'\] before \['out'\]"):
        launch(kernel, tasks=1, inputs={}, sizes={}, outputs=outputs)


def assert_compiles(f, *shapes):
    checks = jax_dsa.EXPORT_DISABLED_CHECKS
    artifact = export.export(jax.jit(f), platforms=("cuda",), disabled_checks=checks)(*shapes)
    assert programs.kernel_targets(artifact.mlir_module()) == {programs.TRITON_TARGET}
