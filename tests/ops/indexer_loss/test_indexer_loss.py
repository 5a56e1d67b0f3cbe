"""The dense and the sparse KL, against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_dsa
from tests.ops.attention.test_attention import normal, ragged_indices, with_gradients
from tests.support import dense

pytestmark = pytest.mark.implementations("xla", "triton")


def operands_of(queries, keys, dtype, index=(4, 16), attention=(6, 2, 32)):
    heads, groups, channels = attention
    shapes = [(queries, *index), (keys, index[1]), (queries, index[0])]
    shapes += [(queries, heads, channels), (keys, groups, channels)]
    operands = normal(dtype, *((2, *shape) for shape in shapes))
    operands[2] = (operands[2] / np.sqrt(np.prod(index))).astype(dtype)
    return operands


def assert_matches_dense(operands, counts, **options):
    (cotangent,) = normal(jnp.float32, counts.shape[:-1], seed=2)
    loss, gradients = jax.jit(with_gradients(partial(jax_dsa.indexer_loss, **options)))(
        operands, cotangent
    )
    expected = with_gradients(partial(dense.indexer_loss, counts=counts))
    expected_loss, expected_gradients = dense.in_float64(expected, operands, cotangent)
    dense.assert_close(
        (loss, gradients[:3]), (expected_loss, expected_gradients[:3]), operands[0].dtype
    )
    assert not any(np.asarray(x).any() for x in gradients[3:]), "the target is detached"
    assert not np.asarray(loss)[counts.sum(-1) == 0].any()


@pytest.mark.parametrize(
    "options",
    [{}, {"memory_budget": 60_000}, {"memory_budget": 12_000}, {"deterministic": True}],
    ids=str,
)
def test_sparse(implementation, options):
    indices = ragged_indices((2, 5), 140, 60)
    assert_matches_dense(
        operands_of(5, 60, jnp.float16),
        dense.counts_of(indices, 60),
        indices=indices,
        implementation=implementation,
        **options,
    )


@pytest.mark.large
@pytest.mark.parametrize("index", [(64, 128), (128, 256)], ids=["the model's", "the largest"])
def test_sparse_at_full_size(implementation, index):
    indices = ragged_indices((2, 9), 300, 200)
    operands = operands_of(9, 200, jnp.bfloat16, index, (128, 1, 576))
    counts = dense.counts_of(indices, 200)
    assert_matches_dense(operands, counts, indices=indices, implementation=implementation)


def test_sparse_with_slots_far_apart_in_weight(implementation):
    """Whole runs of slots name no key, and others hold logits far below the row's best."""
    indices = np.full((2, 3, 520), -1)
    indices[..., 130:250], indices[..., 400:] = np.arange(120), np.arange(120, 240)
    operands = operands_of(3, 240, jnp.float16)
    operands[4][:, :120] *= 8
    counts = dense.counts_of(indices, 240)
    assert_matches_dense(operands, counts, indices=indices, implementation=implementation)


def test_sparse_leaks_nothing_through_padding(implementation):
    operands = operands_of(3, 9, jnp.float16)
    indices = np.array([[[4, -1, 5], [9, 5, 6], [-1, -1, -1]]])
    loss = partial(jax_dsa.indexer_loss, indices=indices, implementation=implementation)
    run = partial(jax.jit(with_gradients(loss)), cotangents=np.ones((2, 3), np.float32))
    expected = jax.device_get(run([x.copy() for x in operands]))
    for keys in (operands[1], operands[4]):
        keys[:, :4] = keys[:, 7:] = np.nan
    jax.tree.map(np.testing.assert_array_equal, run(operands), expected)


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.quick
def test_sparse_gives_each_gradient_alone(implementation, operand):
    operands, indices = operands_of(5, 60, jnp.float16), ragged_indices((2, 5), 140, 60)

    def total(*operands):
        return jax_dsa.indexer_loss(*operands, indices, implementation=implementation).sum()

    alone, together = (jax.jit(jax.grad(total, x))(*operands) for x in (operand, (0, 1, 2)))
    dense.assert_close(alone, together[operand], jnp.float16)


@pytest.mark.implementations("xla")
@pytest.mark.parametrize(("keys", "memory_budget"), [(30, None), (2500, 400_000)])
def test_dense(implementation, keys, memory_budget):
    rng = np.random.default_rng(0)
    starts, ends = rng.integers(-2, keys // 2, (2, 5)), rng.integers(0, keys + 9, (2, 5))
    ends[0, 0] = -1
    counts = (np.arange(keys) >= starts[..., None]) & (np.arange(keys) < ends[..., None])
    options = {"memory_budget": memory_budget, "implementation": implementation}
    assert_matches_dense(
        operands_of(5, keys, jnp.float32), counts, starts=starts, ends=ends, **options
    )


@pytest.mark.parametrize("where", [{"indices": np.array([[[0, 3, -1], [5, 1, 2]]])}, {"ends": 4}])
def test_both_modes_match_finite_differences(where):
    *indexer, q, k = operands_of(2, 6, jnp.float32, (2, 4))
    loss = jax.jit(partial(jax_dsa.indexer_loss, q=q, k=k, **where))
    check_grads(loss, indexer, order=1, eps=1e-3, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_memory_is_bounded(is_sparse):
    tokens = 16384
    shapes = [(8, 64), (64,), (8,), (8, 64), (1, 64)]
    types = [jax.ShapeDtypeStruct((tokens, *shape), jnp.float32) for shape in shapes]
    types += [jax.ShapeDtypeStruct((tokens, 1024), jnp.int32)] * is_sparse
    gradient = jax.grad(lambda *x: jax_dsa.indexer_loss(*x).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(*types).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**29  # Half of one [T, N] matrix.


def test_windows_and_indices_exclude_each_other():
    with pytest.raises(ValueError, match="pass them or indices, got both"):
        jax_dsa.indexer_loss(*operands_of(2, 6, jnp.float32), np.zeros((2, 2, 1), int), ends=1)
