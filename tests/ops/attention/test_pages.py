"""Attention over pages, pools with grouped heads, and selections that differ by group."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import PagedKeys
from tests.ops.attention.test_attention import (
    F16,
    F32,
    assert_matches_dense,
    normal,
    ragged_indices,
    with_native,
)
from tests.ops.attention.test_windows import windows
from tests.support import dense

pytestmark = pytest.mark.implementations("xla", "triton")

PAGES, PAGE_SIZE, POSITIONS = 6, 8, 40
TABLE = np.array([[4, 0, -1, 2, 2], [4, 6, 1, 2**31 - 1, 5]], np.int32)  # None holds page 3.
IS_PRESENT = ((TABLE >= 0) & (TABLE < PAGES)).repeat(PAGE_SIZE, 1)[:, None]


def unpaged(pool):
    return pool[np.where(TABLE < PAGES, TABLE, 0).clip(0)].reshape(2, POSITIONS, *pool.shape[2:])


def paged(pool):
    unused = np.zeros(pool.shape, pool.dtype)
    unused[3] = np.nan
    return PagedKeys(pool + unused, TABLE)


def chosen_keys(has_indices):
    """The arguments that choose keys, and how often each query names each position."""
    window = windows("random", (2, 7), POSITIONS)
    counts = dense.counts_in(**window, keys=POSITIONS) * IS_PRESENT
    if not has_indices:
        return window, counts
    indices = ragged_indices((7,), 30, POSITIONS)
    return window | {"indices": indices}, counts * dense.counts_of(indices, POSITIONS)


@pytest.mark.parametrize("has_indices", [False, True])
def test_grouped_heads(implementation, has_indices):
    options, counts = chosen_keys(has_indices)
    options |= {"return_lse": True, "implementation": implementation}
    assert_matches_dense(
        lambda q, k, v: jax_dsa.sparse_attention(q, paged(k), paged(v), **options),
        lambda q, k, v: dense.attention(q, unpaged(k), unpaged(v), None, counts=counts),
        normal(F16, (2, 7, 4, 32), (PAGES, PAGE_SIZE, 2, 32), (PAGES, PAGE_SIZE, 2, 16)),
    )


@with_native
@pytest.mark.large
@pytest.mark.parametrize("has_indices", [False, True])
def test_latents(implementation, has_indices):
    options, counts = chosen_keys(has_indices)
    options |= {"value_dim": 512, "return_lse": True, "implementation": implementation}

    def expected(q, pool):
        kv = unpaged(pool)[:, :, None]
        return dense.attention(q, kv, kv[..., :512], None, counts=counts)

    assert_matches_dense(
        lambda q, pool: jax_dsa.sparse_mla(q, paged(pool), **options),
        expected,
        normal(F16, (2, 7, 3, 576), (PAGES, PAGE_SIZE, 576)),
    )


@pytest.mark.parametrize("indices", [None, np.zeros((1, 2), np.int32)])
@pytest.mark.parametrize("shape", [(0, 4, 8), (3, 0, 8)], ids=str)
def test_an_empty_pool_holds_no_key(shape, indices):
    keys = PagedKeys(np.ones(shape, F32), np.zeros(2, np.int32))
    assert not jax_dsa.sparse_mla(np.ones((1, 2, 8), F32), keys, indices, value_dim=8, ends=3).any()


def test_a_sequence_whose_two_tables_differ_gets_nan():
    q, pool = normal(F32, (2, 1, 2, 8), (PAGES, PAGE_SIZE, 1, 8))
    other = np.where([[False], [True]], 0, TABLE)
    out = jax_dsa.sparse_attention(q, PagedKeys(pool, TABLE), PagedKeys(pool, other), ends=9)
    assert np.isfinite(out[0]).all() and np.isnan(out[1]).all()


@pytest.mark.parametrize("encode", [jnp.asarray, jax_dsa.quantize_fp8, jax_dsa.quantize_fp4])
def test_a_pool_with_grouped_heads_takes_writes(encode):
    pool, keys = map(encode, normal(F32, (3, 4, 2, 32), (2, 2, 2, 32)))
    written = jax_dsa.write_keys(pool, keys, np.array([[5, -1], [12, 0]]))
    for got, old, new in zip(*map(jax.tree.leaves, (written, pool, keys)), strict=True):
        expected = np.array(old)
        expected[1, 1], expected[0, 0] = new[0, 0], new[1, 1]
        assert_array_equal(np.asarray(got).view(np.uint8), expected.view(np.uint8))


def by_group(q, k, v, indices, **options):
    """As the manual has it: each group is a batch entry, and all read the same flattened keys."""
    (tokens, heads, channels), (keys, groups, _) = q.shape, k.shape
    rows = jnp.where(indices < 0, -1, indices.clip(max=keys) * groups + jnp.arange(groups)[:, None])
    q = q.reshape(tokens, groups, heads // groups, channels).swapaxes(0, 1)
    k, v = (x.reshape(keys * groups, 1, -1) for x in (k, v))
    results = jax_dsa.sparse_attention(q, k, v, rows.swapaxes(0, 1), return_lse=True, **options)
    return tuple(jax.lax.collapse(x.swapaxes(0, 1), 1, 3) for x in results)


def test_selections_that_differ_by_group(implementation):
    indices = ragged_indices((5, 2), 12, 20)

    def expected(q, k, v):
        counts = dense.counts_of(indices, 20)
        halves = [
            dense.attention(
                q[:, 3 * g : 3 * g + 3], k[:, [g]], v[:, [g]], None, counts=counts[:, g]
            )
            for g in range(2)
        ]
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *halves)

    attend = partial(by_group, indices=indices, implementation=implementation)
    assert_matches_dense(attend, expected, normal(F16, (5, 6, 16), (20, 2, 16), (20, 2, 16)))


@pytest.mark.large
def test_selections_by_group_and_pages_copy_no_keys(implementation):
    def attend(q, pool, table, indices):
        keys, flat = PagedKeys(pool, table), jax.lax.collapse(pool, 0, 2)
        options = {"implementation": implementation}
        return (
            by_group(q, flat, flat, indices, **options),
            jax_dsa.sparse_attention(q, keys, keys, indices[:, 0], **options),
            jax_dsa.sparse_attention(q, keys, keys, ends=100, **options),
        )

    dtype = F32 if implementation == "xla" else F16  # On CPU, XLA widens narrower operands.
    types = ((2, 8, 64), dtype), ((4096, 64, 4, 64), dtype), ((16,), "i4"), ((2, 4, 32), "i4")
    compiled = jax.jit(attend).lower(*(jax.ShapeDtypeStruct(*each) for each in types)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**24  # The pool takes 2**27 or more.


@pytest.mark.parametrize(
    ("k", "v", "error", "message"),
    [
        (
            "paged",
            "dense",
            ValueError,
            "v must be laid out as k is, PagedKeys .* got a dense array",
        ),
        ("flat", "flat", ValueError, r"k\.pool must have shape \[pages, page_size, G, D\]"),
        ("fp8", "paged", TypeError, r"k\.pool must be a float array, got Quantized"),
    ],
)
def test_bad_pages_are_named(k, v, error, message):
    q, pool = normal(F32, (2, 1, 2, 8), (PAGES, PAGE_SIZE, 1, 8))
    pools = {"paged": pool, "flat": pool[:, :, 0], "fp8": jax_dsa.quantize_fp8(pool)}
    kinds = {name: PagedKeys(x, TABLE) for name, x in pools.items()} | {"dense": unpaged(pool)}
    with pytest.raises(error, match=message):
        jax_dsa.sparse_attention(q, kinds[k], kinds[v], ends=3)
