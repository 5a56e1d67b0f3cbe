"""Scoring, and scoring with selection, on every implementation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from numpy.testing import assert_allclose, assert_array_equal

import jax_dsa
from jax_dsa import Quantized, quantize_fp8
from jax_dsa._core.gpu import compute_capability
from tests.support import inputs, oracle

pytestmark = pytest.mark.implementations("xla", "triton")
selectors = pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)
on_kernels = pytest.mark.implementations("triton", "native")

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


@pytest.fixture
def scores_of(implementation):
    """The scorer that goes with an implementation of `indexer_top_k`."""
    scorer = None if implementation == "native" else implementation
    return partial(jax_dsa.indexer_scores, implementation=scorer)


@pytest.fixture
def select(implementation):
    return partial(jax_dsa.indexer_top_k, implementation=implementation)


def random_indexer(rows, keys, heads=64, channels=128, convert=quantize_fp8):
    rng = np.random.default_rng(0)
    q, keys, weights = (
        rng.standard_normal(shape, np.float32)
        for shape in [(rows, heads, channels), (keys, channels), (rows, heads)]
    )
    return convert(q), convert(keys), weights


def assert_selects_exactly(select, operands, k, memory_budget=None, **options):
    """The operands' scores are exact, so the oracle's choice is the only right one."""
    expected = oracle.top_k(oracle.indexer_scores(*operands).astype(np.float32), k, **options)
    values, indices = select(*operands, k, memory_budget=memory_budget, **options)
    assert_array_equal(indices, expected[1])
    assert_array_equal(values, expected[0])


@pytest.mark.parametrize(
    "formats",
    [
        ("fp8", "fp8"),
        (BF16, BF16),
        (F16, F16),
        (F32, F32),
        (BF16, "fp8"),
        ("fp8", F32),
        (F16, BF16),
    ],
    ids=lambda formats: "-".join(getattr(each, "__name__", each) for each in formats),
)
def test_every_format_scores_exactly(scores_of, formats):
    operands = inputs.exact_indexer((2, 7), (2, 150), 32, 128, formats)
    window = inputs.windows(np.random.default_rng(0), (2, 7), 150)
    assert_array_equal(scores_of(*operands, **window), oracle.indexer_scores(*operands, **window))


@pytest.mark.parametrize(
    ("heads", "channels"), [(1, 32), (4, 64), (12, 128), (16, 64), (64, 128), (96, 80), (128, 128)]
)
def test_every_head_count_and_size(scores_of, heads, channels):
    operands = inputs.exact_indexer((5,), (257,), heads, channels)
    assert_array_equal(scores_of(*operands), oracle.indexer_scores(*operands))


@pytest.mark.parametrize("channels", [32, 64, 128])
def test_each_channel_is_read_from_its_own_place(scores_of, channels):
    q = np.eye(channels)[:, None].astype(jnp.float8_e4m3fn)
    keys = (np.arange(20)[:, None] + np.arange(channels)) % 8
    q, fp8_keys = (
        Quantized(x, np.ones((*x.shape[:-1], 1), np.float32)) for x in (q, keys.astype(q.dtype))
    )
    assert_array_equal(scores_of(q, fp8_keys, np.ones((channels, 1), np.float32)), keys.T)


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [(quantize_fp8, 5e-4), (lambda x: x.astype(BF16), 2e-6), (lambda x: x, 2e-6)],
    ids=["fp8", "bfloat16", "float32"],
)
def test_random_scores_are_within_the_documented_tolerance(scores_of, convert, tolerance):
    q, keys, weights = random_indexer(6, 300, convert=convert)
    magnitudes = [np.abs(oracle.as_float64(x)) for x in (q, keys, weights)]
    error = np.abs(scores_of(q, keys, weights) - oracle.indexer_scores(q, keys, weights))
    assert (error / oracle.indexer_scores(*magnitudes)).max() < tolerance


def test_float32_keeps_all_its_bits(scores_of):
    q, keys = np.zeros((1, 4, 64), np.float32), np.zeros((3, 64), np.float32)
    q[0, 0, 0], keys[:, 0] = 1, 1 + np.arange(3) * 2.0**-23
    assert_array_equal(scores_of(q, keys, np.ones((1, 4), np.float32))[0], keys[:, 0])


@pytest.mark.parametrize(
    ("rows", "keys"),
    [((3, 2), ()), ((3, 2), (1,)), ((2,), (3,)), ((2, 3, 2), (2, 1)), ((2, 3, 1), (3,))],
    ids=str,
)
def test_batch_axes_broadcast(scores_of, rows, keys):
    operands = inputs.exact_indexer(rows, (*keys, 70))
    assert_array_equal(scores_of(*operands), oracle.indexer_scores(*operands))


@selectors
@pytest.mark.parametrize("heads", [4, 64])
def test_nan_shows_inside_a_window_and_nowhere_else(scores_of, select, heads):
    q, keys, weights = inputs.exact_indexer((3,), (200,), heads, 128)
    keys.values[[0, 150], 5], keys.scales[199] = np.nan, np.nan
    window = {"starts": 1, "ends": np.array([150, 151, 200])}
    expected = oracle.indexer_scores(q, keys, weights, **window)
    assert np.isnan(expected).sum(-1).tolist() == [0, 1, 2]
    assert_array_equal(scores_of(q, keys, weights, **window), expected)
    assert_selects_exactly(select, (q, keys, weights), 4, order="score", **window)
    with pytest.raises(checkify.JaxRuntimeError, match=r"row \[1\] has a NaN"):
        select(q, keys, weights, 0, check=True, **window)


@selectors
@pytest.mark.parametrize("seed", range(6))
def test_selection_from_random_shapes_and_windows(select, seed):
    rng = np.random.default_rng(seed)
    rows, keys, k = (2, int(rng.integers(1, 12))), int(2 ** rng.uniform(3, 11)), int(2**seed * 3)
    operands = inputs.exact_indexer(rows, (2, keys), [32, 64][seed % 2], 128, seed=seed)
    options = inputs.windows(rng, rows, keys) | {"offsets": rng.integers(-9, 9, rows)}
    assert_selects_exactly(select, operands, k, order=["score", "index"][seed // 3], **options)


@selectors
@pytest.mark.parametrize("memory_budget", [1, 50_000, 200_000, 700_000])
def test_selection_does_not_depend_on_the_budget(select, memory_budget):
    operands = inputs.exact_indexer((3, 5), (3, 100))
    window = inputs.windows(np.random.default_rng(0), (3, 5), 100)
    assert_selects_exactly(select, operands, 16, memory_budget, order="index", **window)


@selectors
@pytest.mark.parametrize("keys", [257, 1000, pytest.param(225000, marks=pytest.mark.large)])
def test_unaligned_rows(select, keys):
    assert_selects_exactly(select, inputs.exact_indexer((3,), (keys,)), 64, order="index")


@selectors
@pytest.mark.large
@pytest.mark.parametrize(("heads", "k"), [(64, 2048), (32, 512)])
def test_selection_is_top_k_of_the_scores(scores_of, select, heads, k):
    rows = 1100 if jax.default_backend() == "gpu" else 9
    operands = random_indexer(rows, 10_000, heads)
    ends = jax_dsa.causal_ends(np.linspace(0, 9999, rows).astype(np.int32))
    expected = oracle.top_k(scores_of(*operands, ends=ends), k, ends=ends, order="index")
    oracle.assert_same_selection(select(*operands, k, ends=ends), expected)


@on_kernels
@pytest.mark.gpu
def test_a_query_gives_the_same_bits_in_any_batch(scores_of, select):
    q, keys, weights = random_indexer(512, 8192)

    def results(rows):
        some_q, some_weights = jax.tree.map(lambda x: np.asarray(x)[rows], (q, weights))
        return scores_of(some_q, keys, some_weights), *select(some_q, keys, some_weights, 2048)

    alone = results(np.array([0]))
    for batch in (2, 17, 512):
        for result, expected in zip(results(np.r_[: batch - 1, 0]), alone, strict=True):
            assert_array_equal(np.asarray(result)[[0, -1]], np.tile(expected, (2, 1)))


@pytest.mark.gpu
@pytest.mark.implementations("triton")
@pytest.mark.parametrize("rows", [513, 2049])
def test_scores_past_32_bits(scores_of, rows):
    q, _, weights = inputs.exact_indexer((rows,), (1,))
    keys = jax.jit(lambda: quantize_fp8(jax.random.normal(jax.random.key(0), (2**20, 64))))()
    last_q, last_weights = jax.tree.map(lambda x: x[-1:], (q, weights))
    assert_array_equal(scores_of(q, keys, weights)[-1:], scores_of(last_q, keys, last_weights))


@selectors
@pytest.mark.quick
def test_compressed_keys_stay_causal(select):
    q, keys = np.ones((8, 4, 64), np.float32), np.array([[1], [2]], np.float32).repeat(64, 1)
    ends = jax_dsa.causal_ends(np.arange(8), compression=4)
    _, indices = select(q, keys, np.ones((8, 4), np.float32), 1, ends=ends)
    assert indices[:, 0].tolist() == [-1, -1, -1, 0, 0, 0, 0, 1]


@selectors
@pytest.mark.parametrize(("rows", "keys", "k"), [(0, 5, 2), (3, 0, 2), (3, 5, 0), (3, 5, 8)])
def test_empty_and_short_shapes(scores_of, select, rows, keys, k):
    operands = inputs.exact_indexer((rows,), (keys,))
    assert scores_of(*operands).shape == (rows, keys)
    assert_selects_exactly(select, operands, k, order="index")


@selectors
@pytest.mark.large
@pytest.mark.parametrize("keys", [32768, 262144])
def test_temporary_memory_stays_within_the_budget(select, keys):
    def vectors(*shape):
        return jax.eval_shape(quantize_fp8, jax.ShapeDtypeStruct(shape, F32))

    def temporary_bytes(memory_budget):
        selecting = jax.jit(partial(select, k=512, memory_budget=memory_budget))
        weights, ends = (
            jax.ShapeDtypeStruct((8192, 64), F32),
            jax.ShapeDtypeStruct((8192,), jnp.int32),
        )
        lowered = selecting.lower(vectors(8192, 64, 128), vectors(keys, 128), weights, ends=ends)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(None) <= 512 << 20
    copies = (8192 * 64 + keys) * 128 * (jax.default_backend() == "cpu")  # XLA makes them there.
    copies += 2 * keys * 128 * (compute_capability() < 89)  # Triton has no FP8 type there.
    assert temporary_bytes(64 << 20) <= (96 << 20) + copies


def dense_scores(q, keys, weights, ends):
    dots = jnp.einsum("...thd,...nd->...thn", q, keys, precision="highest")
    scores = (weights[..., None] * jax.nn.relu(dots)).sum(-2)
    return jnp.where(jnp.arange(keys.shape[-2]) < ends[..., None], scores, -jnp.inf)


@pytest.mark.parametrize(
    ("key_axes", "memory_budget"),
    [((3, 40), None), ((1, 40), 100_000), pytest.param((3, 4099), 1, marks=pytest.mark.large)],
    ids=str,
)
def test_derivatives_match_the_dense_formula(scores_of, key_axes, memory_budget):
    operands = inputs.exact_indexer((3, 5), key_axes, formats=(F32, F32))
    tangents = inputs.exact_indexer((3, 5), key_axes, formats=(F32, F32), seed=1)
    ends = np.random.default_rng(0).integers(0, key_axes[-1], (3, 5))
    cotangent = inputs.scores("ties", (3, 5, key_axes[-1]))
    ours, dense = (
        (jax.jvp(f, operands, tangents)[1], *jax.vjp(f, *operands)[1](cotangent))
        for f in (
            partial(scores_of, ends=ends, memory_budget=memory_budget),
            partial(dense_scores, ends=ends),
        )
    )
    for actual, expected in zip(ours, dense, strict=True):
        assert_array_equal(actual, expected)


def test_quantized_operands_are_constants(scores_of):
    q, keys, weights = inputs.exact_indexer((3,), (20,), formats=(F32, "fp8"))
    d_q, d_keys = jax.grad(lambda q, keys: scores_of(q, keys, weights).sum(), (0, 1))(q, keys)
    plain = jax.grad(lambda q: scores_of(q, keys.dequantize(), weights).sum())(q)
    assert_allclose(d_q, plain)
    assert not any(np.asarray(x, np.float32).any() for x in jax.tree.leaves(d_keys))


def test_a_nan_key_outside_the_windows_leaves_gradients_finite(scores_of):
    q, keys, weights = inputs.exact_indexer((3,), (20,), formats=(F32, F32))
    keys[19] = np.nan
    total = lambda *operands: scores_of(*operands, ends=19)[:, :19].sum()  # noqa: E731
    assert all(np.isfinite(x).all() for x in jax.grad(total, (0, 1, 2))(q, keys, weights))


@selectors
def test_selected_scores_carry_no_gradient(select):
    q, keys, weights = inputs.exact_indexer((3,), (20,), formats=(F32, F32))
    assert not jax.grad(lambda q: select(q, keys, weights, 4)[0].sum())(q).any()


@selectors
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])
def test_negated_unsigned_starts_give_relative_indices(select, dtype):
    operands, starts = inputs.exact_indexer((3,), (204,)), np.array([0, 3, 200])
    scores = oracle.indexer_scores(*operands)
    _, expected = oracle.top_k(scores, 5, starts=starts, offsets=-starts, order="index")

    def relative(starts):
        return select(*operands, 5, starts=starts, offsets=-starts)[1]

    assert_array_equal(relative(starts.astype(dtype)), expected)
    assert_array_equal(jax.jit(relative)(starts.astype(dtype)), expected)
