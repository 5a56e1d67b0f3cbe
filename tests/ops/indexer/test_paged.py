"""Scoring and selection over pages, FP4 and candidates: every way to the keys gives one answer."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jax_dsa
from jax_dsa import PagedKeys, Quantized
from tests.support import inputs, meshes, oracle, programs
from tests.support.paging import assert_selects, expected_scores, paged

pytestmark = pytest.mark.implementations("xla", "triton")
selectors = pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)


@pytest.fixture
def scores_of(implementation):
    return partial(jax_dsa.indexer_scores, implementation=implementation)


@pytest.fixture
def select(implementation):
    return partial(jax_dsa.indexer_top_k, implementation=implementation)


@pytest.mark.parametrize(
    ("formats", "queries", "heads", "channels", "page_size"),
    [
        (("fp8", "fp8"), 1, 64, 128, 64),
        (("fp4", "fp4"), 3, 32, 128, 64),
        (("fp8", "fp4"), 2, 5, 96, 24),
        (("fp4", "fp8"), 4, 8, 32, 128),
        ((jnp.bfloat16, "fp4"), 1, 16, 64, 1),
        ((jnp.float32, jnp.bfloat16), 7, 8, 64, 16),
    ],
    ids=str,
)
def test_pages_score_exactly(scores_of, formats, queries, heads, channels, page_size):
    q, keys, weights = inputs.exact_indexer((3, queries), (3, 384), heads, channels, formats)
    keys = paged(keys, page_size, absent=0.2)
    window = inputs.windows(np.random.default_rng(0), (3, queries), 384)
    assert_array_equal(
        scores_of(q, keys, weights, **window), expected_scores(q, keys, weights, **window)[0]
    )


@selectors
@pytest.mark.parametrize("order", ["index", "score"])
def test_absent_keys_are_never_returned_but_minus_infinity_is(select, order):
    rng = np.random.default_rng(0)
    values = rng.choice([1.0, 2.0, 3.0, np.inf], (6, 640, 1), p=[0.03, 0.03, 0.04, 0.9])
    keys = Quantized(np.ones((6, 640, 32), jnp.float8_e4m3fn), values.astype(np.float32))
    q = Quantized(np.ones((6, 2, 1, 32), jnp.float8_e4m3fn), np.ones((6, 2, 1, 1), np.float32))
    operands = q, paged(keys, 16, absent=0.4), -np.ones((6, 2, 1), np.float32)
    ends = np.array([[0, 5], [60, 100], [150, 200], [300, 640], [640, 640], [640, 99]])
    starts = np.array([[0], [3], [0], [40], [0], [500]])
    for k in (20, 250):
        assert_selects(select, operands, k, starts=starts, ends=ends, order=order, offsets=-starts)


@selectors
@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_decode_with_ragged_and_padded_lengths(select, format):
    q, keys, weights = inputs.exact_indexer((7, 2), (7, 512), 32, 128, (format, format))
    operands = q, paged(keys, 64), weights
    lengths = np.array([512, 0, -1048576, 1, 65, 2**31 - 2, 300])[:, None] + np.arange(2)
    assert_selects(select, operands, 100, ends=lengths, order="index")
    assert_selects(select, operands, 100, ends=np.zeros_like(lengths), order="index")


@selectors
def test_a_length_past_the_table_reads_no_page_of_the_next_row(select):
    q, keys, weights = inputs.exact_indexer((3, 1), (3, 128))
    _, indices = select(
        q, paged(keys, 64), weights, 256, ends=np.array([[129], [2**31 - 1], [128]])
    )
    assert_array_equal(indices[:, 0], [[*range(128), *[-1] * 128]] * 3)


@selectors
@pytest.mark.parametrize("formats", [("fp8", "fp8"), ("fp4", "fp4"), ("fp8", "fp4")], ids=str)
def test_prefill_reads_the_same_pages(select, formats):
    q, keys, weights = inputs.exact_indexer((2, 130), (2, 256), 8, 128, formats)
    keys = paged(keys, 64)
    keys.page_table[1, 2] = -1  # One sequence has all its pages, and the other does not.
    window = {"starts": np.array([[70], [0]]), "ends": np.arange(100, 230)[None]}
    assert_selects(select, (q, keys, weights), 40, order="index", **window)


@selectors
def test_chunks_of_sequences_read_their_own_pages(select):
    q, keys, weights = inputs.exact_indexer((5, 1), (5, 128))
    operands = q, paged(keys, 32, absent=0.2), weights
    assert_selects(partial(select, memory_budget=32_000), operands, 99, ends=128, order="index")


def test_packed_sequences(scores_of):
    operands = inputs.exact_indexer((40,), (1500,), 16)
    starts = np.repeat([0, 100, 130, 1100], 10)
    window = {"starts": starts, "ends": starts + np.tile(np.arange(-1, 390, 40), 4)}
    assert_array_equal(scores_of(*operands, **window), oracle.indexer_scores(*operands, **window))


@pytest.mark.parametrize("queries", [3, 128])
def test_fp4_is_right_for_any_block_scales(scores_of, queries):
    """Each query has one block that is not zero, so every score is exact and shows that block."""
    rng = np.random.default_rng(0)
    q_bytes = np.repeat(rng.choice([127, 120, 30, 220], (queries, 1, 1)), 4, -1)
    q_codes = rng.integers(0, 256, (queries, 1, 4, 16))
    q_codes *= (np.arange(4) == rng.integers(0, 4, (queries, 1, 1)))[..., None]
    q_bytes[1, 0] += [0, 13, -12, 0]
    key_bytes = rng.integers(20, 230, (200, 1)) + rng.integers(-1, 2, (200, 4))
    key_bytes[:96] += rng.integers(0, 15, (96, 4))
    key_bytes[:8] = rng.integers(3, 253, (8, 4))
    key_bytes[150, 2] = 255
    q = inputs.fp4(q_codes.reshape(queries, 1, 64), q_bytes)
    keys = inputs.fp4(rng.integers(0, 256, (200, 64)), key_bytes)
    weights = np.ones((queries, 1), np.float32)
    expected = oracle.indexer_scores(q, keys, weights)
    exponents = q_bytes.max(-1) + key_bytes.max(-1) - 254, q_bytes.min(-1) + key_bytes.min(-1) - 254
    in_range = (exponents[0] < 110) & (exponents[1] > -120) | np.isnan(expected)
    assert in_range.mean() > 0.5 and np.isnan(expected[:, 150]).all()
    assert_array_equal(np.asarray(scores_of(q, keys, weights))[in_range], expected[in_range])


def test_the_smallest_and_the_nan_scale(scores_of):
    q = inputs.fp4(np.eye(1, 64)[None] * 2, np.full((1, 1, 4), 127))
    keys = inputs.fp4(np.eye(1, 64).repeat(3, 0) * 6, np.repeat([[0], [127], [255]], 4, 1))
    scores = scores_of(q, keys, np.ones((1, 1), np.float32))
    assert_array_equal(scores, [[2.0**-125, 4, np.nan]])


@pytest.mark.implementations("xla")
def test_queries_and_weights_take_gradients_through_pages(scores_of):
    q, keys, weights = inputs.exact_indexer((2, 3), (2, 64), formats=(jnp.float32, "fp4"))
    pages = paged(keys, 16, absent=0.3)
    _, present = expected_scores(q, pages, weights, ends=50)

    def gradients(keys):
        def total(q, weights):
            return jnp.where(present, scores_of(q, keys, weights, ends=50), 0).sum()

        return jax.grad(total, (0, 1))(q, weights)

    jax.tree.map(assert_allclose, gradients(pages), gradients(keys.dequantize()))


def shared_pool(dtype=jnp.float32):
    """Operands and a cotangent. Pages 0 and 5 are NaN, as is all that belongs to no key."""
    q, pool, weights = inputs.exact_indexer((4, 4), (6, 4), 2, 16, (dtype, dtype))
    table = np.array([[1, 2, 3], [1, -1, 4], [6, 1, 1], [2**31 - 1, -(2**31), 2]], np.int32)
    ends = np.random.default_rng(0).integers(9, 14, (4, 4), np.int32)
    pool[[0, 5]] = np.nan
    _, present = expected_scores(q, PagedKeys(pool, table), weights, ends=ends)
    cotangent = np.where(present, inputs.scores("ties", present.shape), np.nan).astype(np.float32)
    return pool, table, q, weights, ends, cotangent


def pool_gradient(scores_of, pool, table, q, weights, ends, cotangent):
    def scores(pool):
        return scores_of(q, PagedKeys(pool, table), weights, ends=ends)

    return jax.vjp(scores, pool)[1](cotangent)[0]


def expected_pool_gradients(pool, table, q, weights, ends, cotangent):
    """The gradient that each sequence gives the pool."""
    gradients = np.zeros((len(table), *pool.shape))
    for b, t, n in np.argwhere(~np.isnan(cotangent)):
        slot, heads = (table[b, n // 4], n % 4), q[b, t].astype(np.float64)
        is_active = heads @ pool[slot].astype(np.float64) > 0
        gradients[b][slot] += cotangent[b, t, n] * (weights[b, t] * is_active) @ heads
    return gradients


@pytest.mark.parametrize(("dtype", "memory_budget"), [(jnp.float32, None), (jnp.bfloat16, 30_000)])
def test_a_plain_pool_takes_the_gradient_of_its_keys(scores_of, dtype, memory_budget):
    operands = shared_pool(dtype)
    gradient = pool_gradient(partial(scores_of, memory_budget=memory_budget), *operands)
    expected = expected_pool_gradients(*operands).sum(0).astype(dtype)
    assert expected[1:5].any((1, 2)).all()
    assert_array_equal(gradient, expected, strict=True)


def test_a_plain_pool_has_the_tangent_of_its_keys(scores_of):
    pool, table, q, weights, ends, cotangent = shared_pool()
    d_pool = np.flip(pool, (1, 2)).copy()

    def tangent(as_keys):
        def scores(pool):
            return scores_of(q, as_keys(pool), weights, ends=ends)

        return jax.jvp(scores, (pool,), (d_pool,))[1]

    dense = tangent(lambda pool: pool[table.clip(0, 5)].reshape(4, 12, 16))
    expected = np.where(np.isnan(cotangent), 0, dense)
    assert expected.any() and np.isfinite(expected).all()
    assert_array_equal(tangent(lambda pool: PagedKeys(pool, table)), expected)


def test_the_gradient_of_a_pool_under_vmap(scores_of):
    pool, *sequences = shared_pool()
    each = expected_pool_gradients(pool, *sequences)
    gradient = partial(pool_gradient, scores_of)
    assert_array_equal(jax.vmap(partial(gradient, pool))(*sequences), each)

    def mapped(pool_axis):
        in_axes = 0, PagedKeys(pool_axis, 0), 0
        return jax.vmap(scores_of, in_axes)

    assert_array_equal(pool_gradient(mapped(None), pool, *sequences), each.sum(0))
    assert_array_equal(pool_gradient(mapped(0), np.stack([pool] * 4), *sequences), each)


@pytest.mark.large
@meshes.modes
def test_the_gradient_of_a_pool_is_summed_over_devices(scores_of, mode):
    operands, rows = shared_pool(), P("batch", "rows")
    specs = P(), P("batch"), rows, rows, rows, rows
    gradient, placed = meshes.sharded(mode, partial(pool_gradient, scores_of), operands, specs, P())
    assert_array_equal(jax.jit(gradient)(*placed), expected_pool_gradients(*operands).sum(0))
    assert programs.collectives(gradient, *placed) <= {"all-reduce"}


@pytest.mark.large
@meshes.modes
def test_sharded_sequences_get_their_own_gradients_under_vmap(scores_of, mode):
    operands, specs = shared_pool(), (P(), *[P("batch")] * 5)

    def gradients(pool, *sequences):
        if mode == "shard_map":
            pool = jax.lax.pcast(pool, "batch", to="varying")
        return jax.vmap(partial(pool_gradient, scores_of, pool))(*sequences)

    gradients, placed = meshes.sharded(mode, gradients, operands, specs, P("batch"))
    assert_array_equal(jax.jit(gradients)(*placed), expected_pool_gradients(*operands))


@pytest.mark.implementations("xla")
def test_the_gradient_of_a_pool_copies_no_sequence(scores_of):
    batch, pages, floats = 64, 1024, partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    table = jax.ShapeDtypeStruct((batch, pages), jnp.int32)  # Dense keys would take 2 GiB.
    rows = floats((batch, 1, 4, 128)), floats((batch, 1, 4)), 60_000, floats((batch, 1, pages * 64))
    gradient = jax.jit(partial(pool_gradient, partial(scores_of, memory_budget=32 << 20)))
    compiled = gradient.lower(floats((pages, 64, 128)), table, *rows).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 96 << 20


@pytest.mark.implementations("xla")
def test_quantized_and_empty_pools_get_no_gradient(scores_of):
    pool, *sequences = shared_pool()
    quantized = pool_gradient(scores_of, jax_dsa.quantize_fp8(pool), *sequences)
    assert not any(np.asarray(x, np.float32).any() for x in jax.tree.leaves(quantized))
    assert pool_gradient(scores_of, pool[:0], *sequences).shape == (0, 4, 16)


@pytest.mark.implementations("xla")
@pytest.mark.parametrize(("pages", "page_size", "width"), [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_empty_pools_and_tables(select, pages, page_size, width):
    q, pool, weights = inputs.exact_indexer((2, 1), (pages, page_size))
    _, indices = select(q, PagedKeys(pool, np.zeros((2, width), np.int32)), weights, 3, ends=8)
    assert_array_equal(indices, np.full((2, 1, 3), -1))


@pytest.mark.implementations("xla")
def test_bad_pages_are_named(select):
    q, pool, weights = inputs.exact_indexer((1,), (3, 4))
    table = np.zeros(2, np.int32)
    with pytest.raises(ValueError, match="ends must give the lengths of PagedKeys"):
        select(q, PagedKeys(pool, table), weights, 1)
    with pytest.raises(TypeError, match=r"keys\.page_table must hold integers, got float32"):
        select(q, PagedKeys(pool, table.astype(np.float32)), weights, 1, ends=1)
    with pytest.raises(ValueError, match=r"keys\.pool must have shape \[pages, page_size, D\]"):
        select(q, PagedKeys(np.zeros((4, 64), np.float32), table), weights, 1, ends=1)


def test_plain_keys_take_gradients_through_a_write():
    def total(pool, keys):
        return (
            jax_dsa.write_keys(pool, keys, np.array([2, -1])) * np.arange(4.0).reshape(2, 2, 1)
        ).sum()

    d_pool, d_keys = jax.grad(total, (0, 1))(jnp.zeros((2, 2, 1)), jnp.zeros((2, 1)))
    assert d_pool.ravel().tolist() == [0, 1, 0, 3] and d_keys.ravel().tolist() == [2, 0]
