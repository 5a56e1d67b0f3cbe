"""Attention over whole windows, and windows that narrow a selection."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from tests.ops.attention.test_attention import (
    BF16,
    F16,
    F32,
    assert_matches_dense,
    assert_poison_is_confined,
    normal,
    ragged_indices,
    with_gradients,
    with_native,
)
from tests.support import dense

pytestmark = pytest.mark.implementations("xla", "triton")


def windows(kind, rows, keys):
    rng = np.random.default_rng(4)
    ends = np.broadcast_to(np.arange(keys - rows[-1], keys) + 1, rows)
    starts = {"causal": 0 * ends, "sliding": ends - 9, "packed": (ends - 1) // 23 * 23}.get(kind)
    if starts is None:
        starts, ends = rng.integers(-9, keys + 9, (2, *rows))
        starts.flat[0], ends.flat[0] = -(2**31), 2**31 - 1
    return {"starts": starts.astype(np.int32), "ends": ends.astype(np.int32)}


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "heads", "groups", "options"),
    [
        ("causal", 70, 300, 8, 2, {}),
        ("sliding", 45, 45, 3, 3, {"memory_budget": 200_000}),
        ("packed", 100, 100, 6, 2, {"deterministic": True}),
        ("random", 19, 140, 12, 1, {"memory_budget": 5000}),
        ("random", 1, 600, 4, 2, {}),
        ("random", 9, 50, 4, 2, {"memory_budget": 5000}),
    ],
)
def test_grouped_heads(implementation, kind, queries, keys, heads, groups, options):
    shapes = (2, queries, heads, 32), (2, keys, groups, 32), (1, keys, groups, 16)
    window = windows(kind, (2, queries), keys)
    options = options | window | {"return_lse": True, "implementation": implementation}
    assert_matches_dense(
        lambda q, k, v, sinks: jax_dsa.sparse_attention(q, k, v, sinks=sinks, **options),
        partial(dense.attention, counts=dense.counts_in(**window, keys=keys)),
        (*normal(F16, *shapes), *normal(F32, heads)),
    )


@pytest.mark.large
@pytest.mark.parametrize(("heads", "groups", "channels"), [(8, 2, 128), (12, 1, 256), (9, 3, 64)])
def test_the_models_grouped_heads(implementation, heads, groups, channels):
    window = {"starts": (np.arange(600) - 400).clip(0), "ends": np.arange(600) + 1}
    options = window | {"return_lse": True, "implementation": implementation}
    assert_matches_dense(
        lambda q, k, v: jax_dsa.sparse_attention(q, k, v, **options),
        partial(dense.attention, sinks=None, counts=dense.counts_in(**window, keys=600)),
        normal(BF16, (600, heads, channels), *[(600, groups, channels)] * 2),
    )


@with_native
@pytest.mark.large
@pytest.mark.parametrize(("kind", "budget"), [("causal", None), ("random", 100_000)])
def test_latents(implementation, kind, budget):
    window = windows(kind, (2, 150), 290)
    options = {"value_dim": 512, "return_lse": True, "memory_budget": budget} | window

    def expected(q, kv, sinks):
        kv, counts = kv[..., None, :], dense.counts_in(**window, keys=290)
        return dense.attention(q, kv, kv[..., :512], sinks, counts=counts)

    assert_matches_dense(
        lambda q, kv, sinks: jax_dsa.sparse_mla(
            q, kv, sinks=sinks, implementation=implementation, **options
        ),
        expected,
        (*normal(BF16, (2, 150, 2, 576), (2, 290, 576)), *normal(F32, 2)),
    )


@pytest.mark.implementations("xla")
def test_both_modes_match_finite_differences(implementation):
    from jax.test_util import check_grads

    def attend(q, k, v, sinks):
        window = {"starts": np.array([0, 2]), "ends": np.array([3, 9])}
        return jax_dsa.sparse_attention(q, k, v, sinks=sinks, return_lse=True, **window)

    operands = normal(F32, (2, 4, 8), (5, 2, 8), (5, 2, 3), 4)
    check_grads(jax.jit(attend), operands, order=1, eps=1e-2, atol=2e-3, rtol=2e-3)


def test_an_index_outside_the_window_names_no_key(implementation):
    indices, window = ragged_indices((2, 5), 20, 30), windows("random", (2, 5), 30)
    options = window | {"return_lse": True, "implementation": implementation}
    counts = dense.counts_of(indices, 30) * dense.counts_in(**window, keys=30)
    assert_matches_dense(
        lambda q, k, v: jax_dsa.sparse_attention(q, k, v, indices, **options),
        partial(dense.attention, sinks=None, counts=counts),
        normal(F16, (2, 5, 4, 16), (30, 2, 16), (30, 2, 16)),
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "d_out"])
def test_nothing_leaks_between_windows(implementation, poisoned, poison):
    """Query 2 alone sees keys 16 to 19. Its neighbours see those before, and none those after."""
    is_alone = np.arange(16) == 2
    window = {"starts": np.where(is_alone, 16, 0), "ends": np.where(is_alone, 20, 16)}
    attend = partial(jax_dsa.sparse_attention, implementation=implementation, **window)
    arrays = normal(F16, (16, 16, 16), (24, 1, 16), (24, 1, 16), (16, 16, 16))
    out, _, _, d_v = assert_poison_is_confined(attend, *arrays, is_alone, poisoned, poison)
    assert not np.isfinite(d_v[17] if poisoned == "d_out" else out[2]).any()


@pytest.mark.parametrize(("queries", "keys", "end"), [(0, 4, 2), (3, 0, 2), (3, 4, -1)])
def test_empty_shapes_and_windows(implementation, queries, keys, end):
    def attend(q, k):
        options = {"ends": end, "return_lse": True, "implementation": implementation}
        return jax_dsa.sparse_attention(q, k, k, **options)

    q, k = normal(F16, (queries, 2, 16), (keys, 1, 16))
    (out, lse), (d_q, d_k) = with_gradients(attend)((q, k), (q, np.ones(q.shape[:2], F32)))
    assert_array_equal(lse, np.full((queries, 2), -np.inf))
    assert [x.shape for x in (out, d_q, d_k)] == [q.shape, q.shape, k.shape]
    assert not any(x.any() for x in (out, d_q, d_k))


@pytest.mark.large
def test_memory_is_bounded_both_ways(implementation):
    def total(q, k):
        options = {"ends": jnp.arange(len(q)) + 1, "implementation": implementation}
        return jax_dsa.sparse_attention(q, k, k, **options).astype(F32).sum()

    types = (jax.ShapeDtypeStruct((65536, heads, 64), BF16) for heads in (4, 1))
    compiled = jax.jit(jax.grad(total, (0, 1))).lower(*types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30  # The logits take 64 GiB.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"starts": 0}, "ends must give each query's window when indices is None"),
        ({"ends": np.ones(3, int)}, "ends must be a scalar or have one axis for each row axis"),
    ],
)
def test_bad_windows_are_named(options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        jax_dsa.sparse_mla(*normal(F32, (2, 3, 2, 8), (4, 8)), value_dim=8, **options)
