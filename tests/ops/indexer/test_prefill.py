"""The CUDA indexer gives the bits of the Triton scorer, and the oracle's choice among them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import Candidates, Quantized, quantize_fp4, quantize_fp8
from jax_dsa._core.gpu import multiprocessors
from tests.support import inputs, oracle, paging, programs

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]
models = pytest.mark.parametrize(("heads", "k"), [(64, 2048), (32, 2048), (32, 512), (12, 512)])

FUSED = {"jax_dsa_indexer_top_k_v1", "jax_dsa_indexer_top_k_v2"}
KEYS = 6001
triton_scores = jax.jit(partial(jax_dsa.indexer_scores, implementation="triton"))
native_scores = jax.jit(partial(jax_dsa.indexer_scores, implementation="native"))


def full_rows(heads):
    """Two entries of queries that just about fill the GPU, with a ragged last task."""
    return 2, multiprocessors() // 2 * (4 if heads > 32 else 8) - 1


def random_operands(rows, keys, heads, formats=(quantize_fp8, quantize_fp8)):
    rng = np.random.default_rng(0)
    q, keys = (
        jax.tree.map(np.array, jax.jit(quantize)(rng.standard_normal(shape, np.float32)))
        for quantize, shape in zip(
            formats, [(*rows, heads, 128), (rows[0], keys, 128)], strict=True
        )
    )
    return q, keys, rng.standard_normal((*rows, heads), np.float32)


def operands_that_score(distribution, rows, count, heads):
    """All keys are one vector, so their scales set the distribution, and its sign by query."""
    q, keys, weights = inputs.exact_indexer(rows, (2, 1), heads, 128)
    scales = np.ascontiguousarray(inputs.scores(distribution, (2, count)))[..., None]
    return q, Quantized(keys.values.repeat(count, 1), scales), weights


def fused(k, operands, **options):
    static = {name: options.pop(name) for name in ("order", "memory_budget") if name in options}
    select = jax.jit(lambda *x, **rest: jax_dsa.indexer_top_k(*x, k, **static, **rest))
    lowered = select.lower(*operands, **options)
    assert FUSED & programs.kernel_targets(lowered.as_text())
    return lowered.compile()(*operands, **options)


def assert_same_bits(actual, expected):
    assert_array_equal(np.asarray(actual).view(np.int32), np.asarray(expected).view(np.int32))


@models
def test_scores_have_the_bits_of_triton(heads, k):
    rows = full_rows(heads)
    operands = random_operands(rows, KEYS, heads)
    operands[1].values[0, 70, 3], operands[1].scales[1, -1] = np.nan, np.nan
    operands[2][0, 20:40] *= np.float32(2**-126)  # Halving these weights would round them.
    window = inputs.windows(np.random.default_rng(1), rows, KEYS)
    assert_same_bits(native_scores(*operands, **window), triton_scores(*operands, **window))


@pytest.mark.parametrize("heads", [4, 20, 64])
@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (7, 63), (9, 129), (33, 1000)])
def test_scores_are_exact(heads, rows, keys):
    operands = inputs.exact_indexer((2, rows), (2, keys), heads, 128)
    window = inputs.windows(np.random.default_rng(0), (2, rows), keys)
    assert_array_equal(
        native_scores(*operands, **window), oracle.indexer_scores(*operands, **window)
    )


@models
@pytest.mark.parametrize("distribution", inputs.DISTRIBUTIONS)
def test_fused_selection_from_any_scores(heads, k, distribution):
    rows = full_rows(heads)
    operands = operands_that_score(distribution, rows, KEYS, heads)
    window = inputs.windows(np.random.default_rng(0), rows, KEYS)
    expected = oracle.top_k(native_scores(*operands, **window), k, order="index", **window)
    oracle.assert_same_selection(fused(k, operands, **window), expected)


@pytest.mark.parametrize(
    ("heads", "k", "order"), [(64, 1, "index"), (64, 1000, "score"), (32, 129, "score")]
)
def test_fused_selection_with_offsets_in_both_orders(heads, k, order):
    rows, rng = full_rows(heads), np.random.default_rng(0)
    operands, window = random_operands(rows, KEYS, heads), inputs.windows(rng, rows, KEYS)
    options = window | {"order": order, "offsets": rng.integers(-9, 9, rows, np.int32)}
    expected = oracle.top_k(native_scores(*operands, **window), k, **options)
    oracle.assert_same_selection(fused(k, operands, **options), expected)


@pytest.mark.parametrize(("heads", "k", "page_size"), [(64, 2048, 64), (32, 512, 256)])
def test_pages_score_as_dense_keys_and_absent_ones_are_never_chosen(heads, k, page_size):
    rows, count = full_rows(heads), 19 * 256
    q, keys, weights = random_operands(rows, count, heads)
    pages = paging.paged(keys, page_size, absent=0.2)
    window = inputs.windows(np.random.default_rng(0), rows, count)
    table = pages.page_table.repeat(page_size, 1)[:, None]
    present = (table >= 0) & (table < len(pages.pool.values))
    scores = np.where(present, native_scores(q, keys, weights, **window), -np.float32("inf"))
    assert_same_bits(native_scores(q, pages, weights, **window), scores)

    values, indices = oracle.top_k(scores, k, order="score", **window)
    expected = values, np.where(values == -np.inf, -1, indices)
    oracle.assert_same_selection(fused(k, (q, pages, weights), order="score", **window), expected)


@pytest.mark.parametrize("is_paged", [False, True])
def test_few_queries_are_scored_in_chunks(is_paged):
    q, keys, weights = inputs.exact_indexer((3, 21), (3, 640), 32, 128)
    keys = paging.paged(keys, 64, absent=0.2) if is_paged else keys
    window = inputs.windows(np.random.default_rng(0), (3, 21), 640)
    select = partial(jax_dsa.indexer_top_k, memory_budget=300_000)
    targets = programs.gpu_targets(partial(select, k=99, **window), q, keys, weights)
    assert {"jax_dsa_indexer_scores_v1", "jax_dsa_top_k_v1"} <= targets
    paging.assert_selects(select, (q, keys, weights), 99, order="index", **window)


def assert_agrees_with_triton(k, operands, **options):
    """`options` may hold a memory budget, which only the fused call gets."""
    dynamic = {name: x for name, x in options.items() if name != "memory_budget"}
    select = jax.jit(partial(jax_dsa.indexer_top_k, k=k, implementation="triton"))
    oracle.assert_same_selection(fused(k, operands, **options), select(*operands, **dynamic))


def with_misfits(q, keys):
    """A few queries, and one key of the second entry, get scales that FP8 cannot span."""
    if q.values.dtype == np.uint8:
        q.scales.view(np.uint8)[0, ::7, 3, 1] = 90
    keys.scales.view(np.uint8)[1, 700, 2] = 90
    return q, keys


def random_candidates(rows, keys, count, size):
    """Rows of any length, whose blocks may lie past the keys. Neighbours share about half."""
    rng = np.random.default_rng(2)
    merit = rng.random(keys // size + 3) + rng.random((*rows, keys // size + 3))
    blocks = np.sort(np.argsort(merit)[..., :count]).astype(np.int32)
    lengths = rng.integers(0, 3 * count, (*rows, 1))
    return Candidates(np.where(np.arange(count) < lengths, blocks, -1), size, is_sorted=True)


@pytest.mark.parametrize(
    ("heads", "k", "quantize_q", "page_size"),
    [
        (64, 2048, quantize_fp4, None),
        (32, 512, quantize_fp4, 16),
        (32, 64, quantize_fp8, None),
        (12, 700, quantize_fp4, 128),
    ],
)
def test_fp4_keys_give_the_choice_of_triton_with_or_without_misfits(
    heads, k, quantize_q, page_size
):
    rows, count = full_rows(heads), 47 * 128 if page_size else KEYS
    q, keys, weights = random_operands(rows, count, heads, (quantize_q, quantize_fp4))
    q, keys = with_misfits(q, keys)
    keys = paging.paged(keys, page_size, absent=0.01) if page_size else keys
    rng = np.random.default_rng(0)
    options = inputs.windows(rng, rows, count) | {"offsets": rng.integers(-9, 9, rows, np.int32)}
    assert_agrees_with_triton(k, (q, keys, weights), **options)


@pytest.mark.parametrize(
    ("heads", "k", "quantize", "page_size", "block_size", "budget"),
    [
        (32, 512, quantize_fp8, None, 8, None),
        (32, 512, quantize_fp4, None, 8, 4 << 20),
        (64, 2048, quantize_fp8, 16, 32, 4 << 20),
        (12, 100, quantize_fp4, 64, 16, None),
    ],
)
def test_neighbours_share_their_candidates(heads, k, quantize, page_size, block_size, budget):
    rows, count = full_rows(heads), 47 * 128 if page_size else KEYS
    q, keys, weights = random_operands(rows, count, heads, (quantize, quantize))
    q, keys = with_misfits(q, keys) if quantize is quantize_fp4 else (q, keys)
    keys = paging.paged(keys, page_size, absent=0.01) if page_size else keys
    options = inputs.windows(np.random.default_rng(0), rows, count)
    options["candidates"] = random_candidates(rows, count, 2600 // block_size, block_size)
    assert_agrees_with_triton(k, (q, keys, weights), memory_budget=budget, **options)


@pytest.mark.parametrize(
    ("heads", "k", "quantize", "page_size", "block_size", "count", "listed"),
    [
        (32, 512, quantize_fp4, None, 8, KEYS, 1500),
        (32, 2048, quantize_fp8, 64, 16, 47 * 128, 4400),
        (12, 100, quantize_fp8, 16, 8, 47 * 128, 1500),
        (16, 700, quantize_fp8, None, 512, 36_000, 24_000),
    ],
)
def test_short_walks_are_masked_and_long_ones_shared(
    heads, k, quantize, page_size, block_size, count, listed
):
    """The windows grow past the longest walk that gets a mask, in all but one case."""
    rows = full_rows(heads)
    q, keys, weights = random_operands(rows, count, heads, (quantize, quantize))
    q, keys = with_misfits(q, keys) if quantize is quantize_fp4 else (q, keys)
    keys = paging.paged(keys, page_size, absent=0.05) if page_size else keys
    ends = np.linspace([0, count], [count, 0], rows[1], dtype=np.int32).T
    starts = np.random.default_rng(0).integers(130, 300, rows, np.int32)
    candidates = random_candidates(rows, count, listed // block_size, block_size)
    assert_agrees_with_triton(
        k, (q, keys, weights), starts=starts, ends=ends, candidates=candidates
    )


def test_ties_last_through_a_long_row():
    rows, count = full_rows(16), 140_000
    q, keys, weights = inputs.exact_indexer(rows, (2, 1), 16, 128)
    keys = jax.tree.map(lambda x: x.repeat(count, 1), keys)
    starts = np.random.default_rng(0).integers(0, 5000, rows, np.int32)
    _, indices = fused(2048, (q, keys, weights), starts=starts)
    assert_array_equal(indices, starts[..., None] + np.arange(2048))


@pytest.mark.parametrize("in_candidates", [False, True])
def test_long_rows(in_candidates):
    """A list's places wrap around at 2**16 keys, and a union takes a pass for each 2**18."""
    rows, count = full_rows(16), 300_000
    options = inputs.windows(np.random.default_rng(0), rows, count)
    if in_candidates:
        options["candidates"] = random_candidates(rows, count, 400, 256)
    assert_agrees_with_triton(2048, random_operands(rows, count, 16), **options)


def assert_picks_as_triton(k, operands, **window):
    pick = partial(jax_dsa.indexer_candidates, k=k)
    assert "jax_dsa_indexer_candidates_v1" in programs.gpu_targets(
        partial(pick, **window), *operands
    )
    expected = jax.jit(partial(pick, implementation="triton"))(*operands, **window)
    assert_array_equal(jax.jit(pick)(*operands, **window).blocks, expected.blocks)


@pytest.mark.parametrize(
    ("heads", "k", "quantize", "page_size", "count"),
    [
        (32, 2048, quantize_fp4, 16, 375 * 128),
        (32, 100, quantize_fp4, None, KEYS),
        (64, 1, quantize_fp8, None, KEYS),
        (64, 300, quantize_fp4, 128, 47 * 128),
        (12, 200, quantize_fp8, 64, 47 * 128),
        (12, 2048, quantize_fp8, None, 600_001),
    ],
)
def test_candidates_are_picked_in_the_kernel(heads, k, quantize, page_size, count):
    rows = full_rows(heads)
    q, keys, weights = random_operands(rows, count, heads, (quantize, quantize))
    q, keys = with_misfits(q, keys) if quantize is quantize_fp4 else (q, keys)
    keys = paging.paged(keys, page_size, absent=0.02) if page_size else keys
    window = inputs.windows(np.random.default_rng(0), rows, count)
    assert_picks_as_triton(k, (q, keys, weights), **window)


@pytest.mark.parametrize("distribution", inputs.DISTRIBUTIONS)
def test_candidates_are_picked_from_any_scores(distribution):
    rows, count = full_rows(32), 30_001
    operands = operands_that_score(distribution, rows, count, 32)
    assert_picks_as_triton(500, operands, **inputs.windows(np.random.default_rng(0), rows, count))


def test_scores_past_32_bits():
    q, _, weights = inputs.exact_indexer((2049,), (1,), 32, 128)
    keys = jax.jit(lambda: quantize_fp8(jax.random.normal(jax.random.key(0), (2**20, 128))))()
    last_q, last_weights = jax.tree.map(lambda x: x[-1:], (q, weights))
    last_row = jax.jit(lambda *operands: native_scores(*operands)[-1:])(q, keys, weights)
    assert jnp.array_equal(last_row, native_scores(last_q, keys, last_weights))
