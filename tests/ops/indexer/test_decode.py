"""The Hopper decode kernels, on the shapes that they take: up to 64 heads of 128 channels."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import Candidates, PagedKeys, Quantized
from tests.support import inputs, oracle
from tests.support.paging import assert_selects, paged

FORMATS = [("fp8", "fp8"), ("fp4", "fp4"), ("fp8", "fp4")]
TARGET = "jax_dsa_decode_v1"


def select(*operands, k=None, order="index", memory_budget=None, **rows):
    """`indexer_top_k` on the default implementation, which must be these kernels."""
    if k is None:
        *operands, k = operands
    call = partial(jax_dsa.indexer_top_k, k=k, order=order, memory_budget=memory_budget)
    lowered = jax.jit(call).lower(*operands, **rows)
    assert TARGET in lowered.as_text()
    return lowered.compile()(*operands, **rows)


def random_operands(rows, keys, heads, formats):
    rng = np.random.default_rng(0)
    quantize = {
        "fp8": partial(jax_dsa.quantize_fp8, power_of_two=False),
        "fp4": jax_dsa.quantize_fp4,
    }
    q, keys = (
        jax.tree.map(np.array, jax.jit(quantize[format])(rng.standard_normal((*shape, 128), "f")))
        for format, shape in zip(formats, [(*rows, heads), keys], strict=True)
    )
    return q, keys, rng.standard_normal((*rows, heads), "f")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("formats", FORMATS, ids="-".join)
@pytest.mark.parametrize(
    ("sequences", "queries", "heads", "length", "page_size", "weight_dtype"),
    [
        (1, 1, 64, 20_032, 64, jnp.float32),
        (3, 4, 64, 1024, 256, jnp.bfloat16),
        (5, 7, 12, 1000, 8, jnp.float16),
        (300, 1, 32, 208, 16, jnp.float32),
        (4, 2, 40, 1000, None, jnp.float32),
    ],
)
def test_selects_exactly(formats, sequences, queries, heads, length, page_size, weight_dtype):
    rows = sequences, queries
    q, keys, weights = inputs.exact_indexer(rows, (sequences, length), heads, 128, formats)
    operands = q, paged(keys, page_size, 0.3) if page_size else keys, weights.astype(weight_dtype)
    window = inputs.windows(np.random.default_rng(0), rows, length)
    assert_selects(select, operands, 100, order="index", offsets=-window["starts"], **window)
    assert_selects(select, operands, 700, order="score", **window)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("order", ["index", "score"])
@pytest.mark.parametrize("spread", [1, 8, 64, 2048], ids=["block", "cluster", "filter", "parts"])
def test_absent_keys_lose_to_minus_infinity(order, spread):
    """Absent pages between the others lengthen the rows, to reach each schedule of the top-k."""

    def spread_out(position):
        return position // 16 * 16 * spread + position % 16

    def select_spread(q, keys, weights, k, *, starts, ends, offsets, order):
        table = np.full((4, 256 * spread), -1, np.int32)
        table[:, ::spread] = keys.page_table
        rows = {"starts": spread_out(starts), "ends": spread_out(ends), "offsets": -offsets}
        values, found = select(q, PagedKeys(keys.pool, table), weights, k, order=order, **rows)
        position = found + offsets[..., None]
        position = position // (16 * spread) * 16 + position % (16 * spread)
        return values, np.where(found < 0, found, position + offsets[..., None])

    rng = np.random.default_rng(0)
    scales = rng.choice([1, 2, np.inf, np.nan], (4, 4096, 1), p=[0.03, 0.06, 0.9, 0.01])
    keys = Quantized(np.ones((4, 4096, 128), jnp.float8_e4m3fn), scales.astype(np.float32))
    q = Quantized(np.ones((4, 2, 32, 128), jnp.float8_e4m3fn), np.ones((4, 2, 32, 1), np.float32))
    operands = q, paged(keys, 16, absent=0.4), -np.ones((4, 2, 32), np.float32)
    ends = np.array([[0, 5], [600, 2000], [3000, 4096], [4096, 99]])
    starts = np.array([[0], [3], [40], [500]])
    window = {"starts": starts, "ends": ends}
    for k in (20, 1500):
        assert_selects(select_spread, operands, k, order=order, offsets=-starts, **window)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("format", "page_size", "block_size"), [("fp4", 64, 8), ("fp8", None, 128)]
)
def test_candidates_for_many_queries(format, page_size, block_size):
    rng = np.random.default_rng(0)
    q, keys, weights = inputs.exact_indexer((2, 150), (2, 1024), 32, 128, (format, format))
    operands = q, paged(keys, page_size, 0.2) if page_size else keys, weights
    blocks = rng.integers(-9, 1100 // block_size, (2, 150, 37))
    blocks[:, :, 0] = 2**31 // block_size + 5
    visible = inputs.windows(rng, (2, 150), 1024) | {"candidates": Candidates(blocks, block_size)}
    assert_selects(select, operands, 40, order="index", offsets=7, **visible)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("page_size", [None, 64])
def test_chunks_read_their_own_keys(page_size):
    q, keys, weights = inputs.exact_indexer((5, 2), (5, 1024), 32, 128)
    operands = q, paged(keys, page_size) if page_size else keys, weights
    for budget in (1, 40_000):
        assert_selects(partial(select, memory_budget=budget), operands, 9, ends=999, order="index")


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("formats", "heads"), [*zip(FORMATS * 2, (64, 32, 64, 4, 12, 16), strict=True)], ids=str
)
def test_scores_have_the_bits_of_triton(formats, heads):
    """Enough keys for a block to take several segments. Some FP4 vectors do not fit FP8."""
    q, keys, weights = random_operands((2, 2), (1, 4096), heads, formats)
    rng = np.random.default_rng(1)
    if formats[1] == "fp4":
        keys.scales.view(np.uint8)[0, :300] = rng.integers(110, 130, (300, 4))
        keys.scales.view(np.uint8)[0, 300:310] = rng.choice([0, 1, 127, 253, 255], (10, 4))
    if formats[0] == "fp4":
        q.scales.view(np.uint8)[0, 1, 5, 2] += 20
    table = rng.integers(6, 66, (2, 2**15), np.int32)
    table[:, ::1000] = rng.integers(1, 66, (2, 33))
    keys = PagedKeys(paged(keys, 64).pool, table)
    ends = np.array([[2**21 - 70], [4000]])
    expected = jax_dsa.indexer_top_k(q, keys, weights, 4096, ends=ends, implementation="triton")
    assert_array_equal(*(x[1] for x in (select(q, keys, weights, 4096, ends=ends), expected)))
    assert_array_equal(select(q, keys, weights, 4096, ends=ends)[0], expected[0])


@pytest.mark.gpu
@pytest.mark.hopper
def test_pages_beyond_four_gigabytes():
    q, page, weights = inputs.exact_indexer((3, 1), (64,), 32, 128)
    table = np.array([[0], [262_144], [524_288]], np.int32)

    @jax.jit
    def make_pool():
        empty = jax.tree.map(lambda x: jnp.zeros((524_289, *x.shape), x.dtype), page)
        keys = jax.tree.map(lambda x: np.stack([x] * 3), page)
        return jax_dsa.write_keys(empty, keys, table * 64 + np.arange(64))

    keys, expected = PagedKeys(make_pool(), table), oracle.indexer_scores(q, page, weights)
    assert_array_equal(select(q, keys, weights, 64, ends=64)[0], expected)
    assert_array_equal(jax_dsa.indexer_scores(q, keys, weights, ends=64), expected)


@pytest.mark.gpu
def test_steps_replay_with_changing_lengths():
    q, keys, weights = inputs.exact_indexer((2, 1), (2, 40_000), 32, 128)
    scores, keys = oracle.indexer_scores(q, keys, weights), paged(keys, 64)
    lengths = np.random.default_rng(0).choice([0, 5, 3000, 40_000], (10, 6, 2, 1))

    @jax.jit
    def steps(q, keys, weights, lengths):
        return [jax_dsa.indexer_top_k(q, keys, weights, 512, ends=ends)[1] for ends in lengths]

    for some in lengths:
        for indices, ends in zip(steps(q, keys, weights, list(some)), some, strict=True):
            assert_array_equal(indices, oracle.top_k(scores, 512, ends=ends, order="index")[1])


@pytest.mark.parametrize("formats", FORMATS, ids="-".join)
def test_a_decode_step_is_one_call(formats):
    q, keys, weights = inputs.exact_indexer((2, 1), (2, 128), 32, 128, formats)
    candidates = Candidates(np.zeros((2, 1, 4), np.int32), 8, is_sorted=True)
    step = jax.jit(partial(jax_dsa.indexer_top_k, k=8))
    traced = step.trace(
        q, paged(keys, 64), weights, ends=np.ones((2, 1), int), candidates=candidates
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert TARGET in text and text.count("custom_call") == 1 and "stablehlo.sort" not in text
