"""Every schedule and every slow path of the CUDA top-k, also as a chip without clusters runs it.

docs/internals/native-kernels.md gives the commands that run these under compute-sanitizer.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_dsa import ffi
from jax_dsa.ffi.calls import top_k as native
from tests.support import inputs, oracle

pytestmark = pytest.mark.gpu

# A row for each distribution, so that one compiled call sees them all.
KINDS = list(inputs.DISTRIBUTIONS)


@pytest.fixture(params=["this chip", "no clusters"])
def top_k(request, monkeypatch):
    if request.param == "this chip":
        ffi.load("top_k", "cuda")
    else:
        targets = ffi.load_variant("top_k", "cuda", "JAX_DSA_MAX_CLUSTER_SIZE=1")
        monkeypatch.setattr(native, "TARGET", targets[native.TARGET])

    def call(scores, k, *, order, starts=None, ends=None, offsets=None):
        operands = {"scores": scores, "starts": starts, "ends": ends, "offsets": offsets}
        results = jax.jit(
            lambda operands: native.top_k(
                **operands,
                k=k,
                order=order,
                index_dtype=jnp.int32,
                wanted=frozenset({"scores", "indices"}),
            )
        )(jax.tree.map(lambda x: x[None], operands))
        return np.asarray(results["scores"])[0], np.asarray(results["indices"])[0]

    return call


def assert_exact(top_k, scores, k, **options):
    expected = oracle.top_k(scores, k, **options)
    oracle.assert_same_selection(top_k(scores, k, **options), expected)


def every_kind(columns, dtype):
    return np.stack([inputs.scores(kind, (columns,), dtype) for kind in KINDS])


@pytest.mark.parametrize(
    ("columns", "k", "dtype", "order"),
    [
        (2048, 1024, jnp.float32, "score"),
        (2047, 33, jnp.bfloat16, "index"),
        (8192, 4096, jnp.bfloat16, "score"),
        (8191, 512, jnp.float16, "index"),
        (16384, 2048, jnp.float32, "index"),
        (16385, 4096, jnp.float32, "score"),
        (50001, 1, jnp.float16, "score"),
        (65536, 2048, jnp.float32, "index"),
        (131072, 512, jnp.bfloat16, "index"),
        (140001, 4096, jnp.float32, "score"),
    ],
)
def test_either_side_of_each_change_of_schedule(top_k, columns, k, dtype, order):
    scores = np.tile(every_kind(columns, dtype), (2, 1))[1:]  # An odd number of rows.
    windows = inputs.windows(np.random.default_rng(columns), len(scores), columns)
    windows["starts"][-len(KINDS) :], windows["ends"][-len(KINDS) :] = 0, columns
    offsets = np.arange(len(scores), dtype=np.int32)
    assert_exact(top_k, scores, k, order=order, offsets=offsets, **windows)


@pytest.mark.parametrize(("dtype", "order"), [(jnp.float32, "score"), (jnp.bfloat16, "index")])
def test_the_largest_cluster_that_holds_its_rows(top_k, dtype, order):
    for few_rows in np.array_split(every_kind(131072, dtype), 2):
        assert_exact(top_k, few_rows, 2048, order=order)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("rows", "columns"), [(4, 9001), (7, 32768), (16, 65536), (4, 250_001)])
def test_threads_that_hold_fewer_or_more_scores(top_k, rows, columns, dtype):
    scores = np.resize(every_kind(columns, dtype), (-(-len(KINDS) // rows), rows, columns))
    for number, some in enumerate(scores):
        assert_exact(top_k, some, 2048, order="index")
        windows = inputs.windows(np.random.default_rng(number), rows, columns)
        assert_exact(top_k, some, 100, order="score", **windows)


@pytest.mark.parametrize("window", [{}, {"starts": [3]}, {"ends": [5000]}, {"ends": [0]}], ids=str)
def test_a_row_that_is_split_over_clusters(top_k, window):
    scores = inputs.scores("normal", (1, 2**20))
    scores[:, ::2] = -np.inf
    window = {name: np.int32(x) for name, x in window.items()}
    assert_exact(top_k, scores, 4096, order="index", **window)


def test_more_rows_than_multiprocessors(top_k):
    scores = np.tile(every_kind(17001, jnp.float32), (13, 1))
    windows = inputs.windows(np.random.default_rng(0), *scores.shape)
    assert_exact(top_k, scores, 700, order="index", **windows)


@pytest.mark.parametrize("end", [2**22 + 1, 5000, 100, 0])
def test_a_row_that_is_split_over_two_launches(top_k, end):
    scores = inputs.scores("normal", (1, 2**22 + 1))
    scores[:, ::2] = -np.inf  # They must win over the unused slots of short parts.
    assert_exact(top_k, scores, 4096, order="score", ends=np.array([end], np.int32))


def sampled_columns(columns, threads=512):
    """Where the kernel's first sample of an aligned row looks."""
    thread = np.arange(threads, dtype=np.uint64)
    jitter = (thread * thread + 1) * 0x9E3779B9 % 2**32
    fraction = (thread * 2**32 + jitter) // threads
    return (4 * (fraction * (columns // 4) >> 32))[:, None] + np.arange(4, dtype=np.uint64)


@pytest.mark.parametrize("rows", [4, pytest.param(200, marks=pytest.mark.large)])
def test_rows_that_mislead_the_sample(top_k, rows):
    """Too high a cut is tried again, once or twice. Too low a cut overfills the list."""
    columns, k = 200_000, 4096
    scores = np.stack([inputs.scores(kind, (columns,)) for kind in ["normal"] * 3 + ["ascending"]])
    sampled = sampled_columns(columns)
    scores[0, sampled] += 0.5
    scores[1, sampled] += 100
    scores[2:, sampled] = -100
    expected = oracle.top_k(scores, k, order="index")
    actual = top_k(np.tile(scores, (rows // 4, 1)), k, order="index")
    oracle.assert_same_selection(actual, [np.tile(x, (rows // 4, 1)) for x in expected])
