"""The selection rules, on every implementation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from numpy.testing import assert_array_equal

import jax_dsa
from tests.support import inputs, oracle

pytestmark = pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)

INF, NAN = np.inf, np.nan


@pytest.fixture
def top_k(implementation):
    return partial(jax_dsa.top_k, implementation=implementation)


def floats(x):
    return np.array(x, np.float32)


def assert_matches_oracle(top_k, scores, k, **options):
    oracle.assert_same_selection(top_k(scores, k, **options), oracle.top_k(scores, k, **options))


@pytest.mark.parametrize("dtype", inputs.FLOATS)
@pytest.mark.parametrize("order", ["score", "index"])
def test_every_distribution(top_k, dtype, order):
    scores = np.stack([inputs.scores(name, (5000,), dtype) for name in inputs.DISTRIBUTIONS])
    assert_matches_oracle(top_k, scores, 100, order=order)


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "columns", "k", "order"),
    [(50, 7000, 300, "score"), (6, 30000, 2048, "index"), (20, 40000, 700, "index")],
)
def test_rows_of_mixed_kinds(implementation, rows, columns, k, order):
    select = jax.jit(partial(jax_dsa.top_k, k=k, order=order, implementation=implementation))
    for seed in range(5):
        scores = inputs.scores("mixed", (rows, columns), seed=seed)
        oracle.assert_same_selection(select(scores), oracle.top_k(scores, k, order=order))


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_windows_and_offsets(top_k, seed):
    rng = np.random.default_rng(seed)
    rows = tuple(rng.integers(1, 4, rng.integers(0, 3)))
    columns, k = int(2 ** rng.uniform(0, 13)), int(2 ** rng.uniform(0, 8))
    distribution = rng.choice(list(inputs.DISTRIBUTIONS))
    scores = inputs.scores(distribution, (*rows, columns), inputs.FLOATS[seed % 3], seed)
    options = inputs.windows(rng, rows, columns) | {"offsets": rng.integers(-9, 9, rows)}
    assert_matches_oracle(top_k, scores, k, order=["score", "index"][seed % 2], **options)


@pytest.mark.large
@pytest.mark.parametrize(("columns", "k"), [(4095, 4096), (8192, 4096), (40001, 3000), (70000, 1)])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_large_k_and_long_rows(top_k, columns, k, dtype):
    scores = np.stack([inputs.scores(name, (columns,), dtype) for name in inputs.DISTRIBUTIONS])
    assert_matches_oracle(top_k, scores, k)
    assert_matches_oracle(
        top_k, scores, k, **inputs.windows(np.random.default_rng(0), len(scores), columns)
    )


@pytest.mark.parametrize(
    ("scores", "k", "options", "expected"),
    [
        ([5, -INF, -INF, 9], 3, {"starts": 1, "ends": 3}, [1, 2, -1]),
        ([5, -INF, -INF, 9], 3, {"starts": 2, "ends": 2}, [-1, -1, -1]),
        ([5, -INF, -INF, 9], 3, {"starts": 3, "ends": 1}, [-1, -1, -1]),
        ([1, 1, 1, 1, 5, 1], 3, {}, [0, 1, 4]),
        ([9, 9, 9, 1, 2, 2, 2, 9], 2, {"starts": 3, "ends": 7}, [4, 5]),
        ([9, 9, 9, 1, 2, 2, 2, 9], 2, {"starts": 3, "ends": 7, "offsets": -3}, [1, 2]),
        ([-0.0, 0.0, -0.0, 0.0, -1], 2, {}, [0, 1]),
        ([1e-45, 0, 3e-45, -1e-45], 2, {}, [0, 2]),
        ([INF, -NAN, 1, NAN], 2, {}, [1, 3]),
        ([NAN, 1, 2, NAN], 1, {"starts": 1, "ends": 3}, [2]),
        ([1, 2], 3, {"offsets": 10}, [10, 11, -1]),
    ],
)
@pytest.mark.quick
def test_small_cases(top_k, scores, k, options, expected):
    assert top_k(floats(scores), k, order="index", **options)[1].tolist() == expected


def test_a_tie_goes_to_the_lower_index_in_any_batch(top_k):
    row = np.zeros(700, np.float32)
    row[[3, 500]], row[[244, 640]] = 2, 1
    batch = inputs.scores("normal", (5, 700))
    batch[3] = row
    assert top_k(row, 3)[1].tolist() == top_k(batch, 3)[1][3].tolist() == [3, 500, 244]


@pytest.mark.large
def test_ties_come_out_the_same_on_every_call(top_k):
    scores = jnp.tile(jnp.arange(65536, dtype=jnp.float32) % 4, (64, 1))
    expected = np.arange(3, 2048, 4)
    assert_array_equal(top_k(scores[0], 512)[1], expected)
    for _ in range(20 if jax.default_backend() == "gpu" else 2):
        assert_array_equal(top_k(scores, 512)[1], np.tile(expected, (64, 1)))


@pytest.mark.large
@pytest.mark.parametrize("k", [512, 2048])
@pytest.mark.parametrize(
    "ends",
    [[40000] * 16 + [-1048576, 400], [131072, 9000, 9000, -4], [131072] * 20 + [400] * 10 + [-1]],
    ids=len,
)
def test_padded_rows_with_poisoned_outputs(top_k, ends, k):
    scores, ends = inputs.scores("normal", (len(ends), max(ends))), np.array(ends, np.int32)
    poison = (jnp.full((len(ends), k), 7.0), jnp.full((len(ends), k), 7, jnp.int32))
    into_poison = jax.jit(
        lambda x, ends, _: top_k(x, k, ends=ends), donate_argnums=2, keep_unused=True
    )
    selected = into_poison(scores, ends, poison)
    assert all(x.is_deleted() for x in poison)
    oracle.assert_same_selection(selected, oracle.top_k(scores, k, ends=ends))


def test_negative_lengths_are_empty(top_k):
    scores, ends = np.tile(floats(range(8)), (5, 1)), np.array([-4, -1, 0, 1, -(2**31)], np.int32)
    assert top_k(scores, 2, ends=ends)[1].tolist() == [[-1, -1]] * 3 + [[0, -1], [-1, -1]]


@pytest.mark.parametrize(
    ("starts", "ends", "expected"),
    [
        (np.int64(-(2**40)), np.int64(2**32 + 1), [3, 2]),
        (np.int64(2**32), np.int64(4), [-1, -1]),
        (jnp.uint32(1), np.uint32(2**32 - 1), [3, 2]),
        (np.int8(-100), np.uint8(3), [2, 1]),
        (-(2**70), 2**70, [3, 2]),
    ],
)
def test_windows_of_any_integer_type_clip_and_never_wrap(top_k, starts, ends, expected):
    assert top_k(floats(range(4)), 2, starts=starts, ends=ends)[1].tolist() == expected


unsigned_types = pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64])


def assert_negated_starts_give_relative_indices(top_k, dtype):
    def select(starts, offsets):
        return top_k(np.tile(floats(range(256)), (4, 1)), 2, starts=starts, offsets=offsets)[1]

    on_host = np.array([0, 3, 200, 255], dtype)
    for starts in (on_host, jnp.asarray(on_host)):
        for indices in (
            select(starts, -starts),
            jax.jit(select)(starts, -starts),
            jax.jit(lambda starts: select(starts, -starts))(starts),
        ):
            assert indices.tolist() == [[255, 254], [252, 251], [55, 54], [0, -1]]


@unsigned_types
def test_negated_unsigned_starts_give_relative_indices(top_k, dtype):
    assert_negated_starts_give_relative_indices(top_k, dtype)


@pytest.mark.large
@unsigned_types
@pytest.mark.parametrize("index_dtype", [jnp.int32, jnp.int64])
def test_negated_unsigned_starts_with_x64(top_k, x64, dtype, index_dtype):
    assert_negated_starts_give_relative_indices(partial(top_k, index_dtype=index_dtype), dtype)


@pytest.mark.parametrize(
    ("starts", "offsets", "expected"),
    [
        (None, np.uint8([250, 255]), [253, 258]),
        (np.uint8([1, 2]), np.uint8([250, 255]), [253, 258]),
        (np.uint16([0, 2]), np.uint16([40_000, 65_535]), [40_003, 65_538]),
        (np.int32([1, 2]), np.uint8([255, 254]), [258, 257]),
        (np.uint8([1, 2]), np.uint8(255), [258, 258]),
        (np.uint8([1, 2]), np.uint8([255, 255]), [2, 258]),
        (None, np.uint32([10, 1]) - np.uint32(3), [10, 1]),
    ],
)
def test_other_unsigned_offsets(top_k, starts, offsets, expected):
    _, indices = top_k(floats([range(4)] * 2), 1, starts=starts, offsets=offsets)
    assert indices[:, 0].tolist() == expected


@pytest.mark.large
def test_large_uint32_offsets_stay_positive_in_int64_indices(top_k, x64):
    window = {"starts": np.uint32(1), "offsets": np.uint32(2**32 - 2)}
    assert top_k(floats(range(4)), 1, index_dtype=jnp.int64, **window)[1].tolist() == [2**32 + 1]


@pytest.mark.large  # The interpreter's callback does not see a scoped x64.
def test_int64_indices_and_traced_int64_windows(top_k, x64):
    select = jax.jit(partial(top_k, k=3, index_dtype=jnp.int64))
    _, indices = select(floats([1, 2]), ends=np.int64(2**32), offsets=np.int64(2**40))
    assert indices.dtype == jnp.int64
    assert indices.tolist() == [2**40 + 1, 2**40, -1]


@pytest.mark.large
@pytest.mark.parametrize("columns", [4097, 16384, 16385, 65536])
@pytest.mark.parametrize("rows", [1, 33])
def test_neighbouring_floats_do_not_overflow_a_bin(top_k, rows, columns):
    ramp = (1 + np.arange(columns) * 2.0**-23).astype(np.float32)
    for places in (np.arange(columns), np.random.default_rng(0).permutation(columns)):
        _, indices = top_k(np.tile(ramp[places], (rows, 1)), 2048, order="index")
        assert_array_equal(indices, np.tile(np.flatnonzero(places >= columns - 2048), (rows, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(64, 262144), (64, 1048576), (1, 2**24 + 3)], ids=str)
def test_very_long_rows(top_k, shape):
    scores = inputs.scores("normal", shape)
    kth = np.partition(scores, -2048)[:, -2048, None]
    for row, threshold, indices in zip(
        scores, kth, np.asarray(top_k(scores, 2048)[1]), strict=True
    ):
        reaching = np.flatnonzero(row >= threshold)
        assert_array_equal(indices, reaching[oracle.top_k(row[reaching], 2048)[1]])


def test_a_row_of_nans_fills_every_slot(top_k):
    scores = inputs.scores("normal", (2, 4096))
    scores[0] = NAN
    scores[0, [7, 9]] = 1, 2
    _, indices = top_k(scores, 2048, order="index")
    assert_array_equal(indices[0], np.setdiff1d(np.arange(2050), [7, 9]))
    assert_array_equal(indices[1], oracle.top_k(scores[1], 2048, order="index")[1])


@pytest.mark.gpu
@pytest.mark.implementations("triton", "native")
@pytest.mark.parametrize("rows", [513, 2049])
def test_offsets_past_32_bits(top_k, rows):
    diagonal = jax.jit(lambda: top_k(jnp.eye(rows, 2**20, dtype=jnp.float32), 1)[1])
    assert_array_equal(diagonal()[:, 0], np.arange(rows))


@pytest.mark.large
@pytest.mark.parametrize("rows", [65535, 65536, 70000])
def test_more_rows_than_a_grid_axis_holds(top_k, rows):
    scores = np.eye(8, dtype=np.float32)[np.arange(rows) % 8]
    assert_array_equal(top_k(scores, 1)[1][:, 0], np.arange(rows) % 8)
    assert_array_equal(jax.vmap(partial(top_k, k=1))(scores)[1][:, 0], np.arange(rows) % 8)


@pytest.mark.large
def test_replays_keep_no_state(top_k):
    ramp, on_gpu = jnp.arange(131072, dtype=jnp.float32), jax.default_backend() == "gpu"
    scores, ends = jnp.stack([ramp, -ramp, ramp]), jnp.array([131072, 131072, 0])
    expected = np.stack([np.arange(129024, 131072), np.arange(2048), np.full(2048, -1)])
    graphs = {"xla_gpu_graph_min_graph_size": 1} if on_gpu else None

    def select(turn):
        return top_k(scores[turn % 3], 2048, ends=ends[turn % 3], order="index")[1]

    turns, compiled = np.arange(200 if on_gpu else 6), jax.jit(select, compiler_options=graphs)
    assert_array_equal([compiled(turn) for turn in turns], expected[turns % 3])
    assert_array_equal(jax.lax.map(select, turns), expected[turns % 3])


@pytest.mark.large
def test_short_rows_leave_nothing_behind_for_long_ones(top_k):
    rows = 512 if jax.default_backend() == "gpu" else 16
    scores = jnp.tile(jnp.arange(65536, dtype=jnp.float32), (rows, 1))
    is_long = np.random.default_rng(0).random(rows) < 0.5
    short = np.where(np.arange(2048) < 5, np.arange(2048), -1)
    for long in (is_long, ~is_long):
        _, indices = top_k(scores, 2048, ends=np.where(long, 65536, 5), order="index")
        assert_array_equal(indices, np.where(long[:, None], np.arange(63488, 65536), short))


@pytest.mark.parametrize(("shape", "k"), [((3, 5), 0), ((3, 0), 2), ((0, 5), 2), ((2, 0, 5), 9)])
def test_empty_shapes(top_k, shape, k):
    assert_matches_oracle(top_k, np.ones(shape, np.float32), k)


@pytest.mark.parametrize("axis", [0, 1, -3])
def test_any_axis(top_k, axis):
    scores, ends = inputs.scores("normal", (5, 5, 2)), np.array([[1], [2], [3], [4], [5]])
    expected = oracle.top_k(np.moveaxis(scores, axis, -1), 3, ends=ends)
    oracle.assert_same_selection(
        top_k(scores, 3, axis=axis, ends=ends), [np.moveaxis(x, -1, axis) for x in expected]
    )


def test_each_result_alone(top_k):
    scores = inputs.scores("ties", (2, 300))
    for order in ("score", "index"):
        alone = [jax.jit(lambda x, i=i, o=order: top_k(x, 9, order=o)[i])(scores) for i in (0, 1)]
        oracle.assert_same_selection(alone, oracle.top_k(scores, 9, order=order))


def test_scores_differentiate_in_both_modes(top_k):
    scores = floats([[3, 1, 2, 9], [5, 6, 7, 8]])

    def values(scores):
        return top_k(scores, 2, ends=np.array([3, 1]), offsets=-1)[0]

    _, tangents = jax.jvp(values, (scores,), (floats([[1, 2, 3, 4], [5, 6, 7, 8]]),))
    assert tangents.tolist() == [[1, 3], [5, 0]]
    (gradient,) = jax.vjp(values, scores)[1](floats([[10, 20], [30, 40]]))
    assert gradient.tolist() == [[10, 0, 20, 0], [30, 0, 0, 0]]


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ({"starts": [[0, 3], [0, 0]], "ends": 2}, r"row \[0, 1\] has a window that ends before"),
        ({}, r"row \[1, 0\] has a NaN"),
    ],
)
def test_check_names_the_row(top_k, window, message):
    scores = np.ones((2, 2, 4), np.float32)
    scores[1, 0, 3] = NAN
    checked = partial(top_k, k=2, check=True, **window)
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        checked(scores)
    error, _ = checkify.checkify(jax.jit(checked))(scores)
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        error.throw()


def test_check_allows_padding_and_nans_outside_the_window(top_k):
    _, indices = top_k(floats([[1, NAN], [NAN, NAN]]), 1, starts=0, ends=[1, -1], check=True)
    assert indices.tolist() == [[0], [-1]]
