"""Hopper's kernels for grouped heads, over unions and windows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_dsa
from jax_dsa.ffi.calls import grouped
from tests.ops.attention.test_attention import (
    BF16,
    F16,
    F32,
    assert_matches_dense,
    assert_poison_is_confined,
    normal,
    with_gradients,
)
from tests.ops.attention.test_shared_keys import selection
from tests.ops.attention.test_windows import windows
from tests.support import dense

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

attend = partial(jax_dsa.sparse_attention, implementation="native")


@pytest.fixture(autouse=True)
def small_calls_too(monkeypatch):
    monkeypatch.setattr(grouped, "_LEAST_WAVES", 0)


def assert_counts(counts, dtype, heads, groups, channels, **options):
    *batch, queries, keys = counts.shape
    shapes = (*batch, queries, heads, channels), *[(*batch, keys, groups, channels)] * 2
    assert_matches_dense(
        lambda q, k, v, sinks: attend(q, k, v, sinks=sinks, return_lse=True, **options),
        partial(dense.attention, counts=counts),
        (*normal(dtype, *shapes), normal(F32, heads)[0] if heads % 3 else None),
    )


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "k", "heads", "groups", "channels", "options"),
    [
        ("similar", 150, 900, 300, 8, 2, 128, {"memory_budget": 30_000}),
        ("similar", 300, 200, 33, 2, 2, 64, {"deterministic": True}),
        ("one repeat", 37, 400, 100, 24, 2, 256, {"deterministic": True}),
        ("ragged", 90, 400, 70, 9, 3, 64, {}),
        ("disjoint", 17, 700, 9, 64, 1, 128, {}),
    ],
)
def test_any_selection(kind, queries, keys, k, heads, groups, channels, options):
    indices = selection(kind, (2, queries), k, keys)
    counts, dtype = dense.counts_of(indices, keys), F16 if channels == 64 else BF16
    assert_counts(counts, dtype, heads, groups, channels, indices=indices, **options)


@pytest.mark.parametrize(
    ("kind", "heads", "groups", "channels"),
    [("causal", 8, 2, 128), ("sliding", 1, 1, 64), ("packed", 12, 1, 256), ("random", 9, 3, 64)],
)
def test_any_window(kind, heads, groups, channels):
    window = windows(kind, (2, 270), 400)
    assert_counts(dense.counts_in(**window, keys=400), BF16, heads, groups, channels, **window)


def assert_like_the_reference(call, operands, d_out):
    def run(implementation):
        return jax.jit(with_gradients(partial(call, implementation=implementation)))(
            operands, d_out
        )

    dense.assert_close(run("native"), jax.tree.map(np.float64, run("xla")), d_out.dtype)


@pytest.mark.parametrize(("keys", "k"), [(1_000_000, 64), (200_000, 4096)])
def test_unions_among_many_keys(keys, k):
    """The second union is so large that the plan makes its masks a few at a time."""
    stride = keys // k
    indices = np.arange(k) * stride + np.random.default_rng(0).integers(0, stride, (70, k))
    *operands, d_out = normal(F16, (70, 4, 64), *[(keys, 1, 64)] * 2, (70, 4, 64))
    assert_like_the_reference(partial(jax_dsa.sparse_attention, indices=indices), operands, d_out)


def test_windows_over_pages_of_which_some_are_absent():
    table = np.random.default_rng(0).integers(-2, 34, (2, 40))
    *operands, d_out = normal(BF16, (2, 50, 8, 128), *[(32, 10, 2, 128)] * 2, (2, 50, 8, 128))

    def call(q, *pools, **options):
        keys = (jax_dsa.PagedKeys(pool, table) for pool in pools)
        return jax_dsa.sparse_attention(q, *keys, **windows("causal", (2, 50), 390), **options)

    assert_like_the_reference(call, operands, d_out)


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted):
    operands = normal(BF16, (40, 4, 64), *[(90, 2, 64)] * 2)

    def gradient(implementation):
        call = partial(
            jax_dsa.sparse_attention, ends=jnp.arange(50, 90), implementation=implementation
        )
        return jax.jit(jax.grad(lambda *x: call(*x).astype(F32).var(), wanted))(*operands)

    dense.assert_close(gradient("native"), np.float64(gradient("xla")), BF16)


@pytest.mark.parametrize("form", ["windows", "unions", "exact sums"])
@pytest.mark.parametrize(
    ("poisoned", "poison"), [("q", np.nan), ("k", -np.inf), ("v", np.nan), ("d_out", np.inf)]
)
def test_nothing_leaks_between_neighbours(form, poisoned, poison):
    """Query 5 alone has keys 16 to 19, and nobody has those after them."""
    is_alone = np.arange(40) == 5
    starts = np.where(is_alone, 16, np.arange(40) % 13)
    chosen = {"indices": starts[:, None] + np.arange(4), "deterministic": form == "exact sums"}
    window = {"starts": starts, "ends": starts + 4}
    run = partial(attend, **(window if form == "windows" else chosen))
    q, k, v, d_out = normal(F16, (40, 4, 64), (24, 1, 64), (24, 1, 64), (40, 4, 64))
    q[5] = 1  # So an infinite key gives a logit of -inf, and a finite output.
    dirty = assert_poison_is_confined(run, q, k, v, d_out, is_alone, poisoned, poison)
    assert not np.isfinite(dirty[1 if poisoned == "k" else 2]).all()


@pytest.mark.parametrize("keys", [300, 2**20 + 5])
def test_one_export_serves_all_sizes(keys):
    """Past 2^20 keys there is no plan, and the kernels walk each query's indices."""

    def run(q, k, indices, implementation="native"):
        call = partial(jax_dsa.sparse_attention, indices=indices, implementation=implementation)
        return with_gradients(call)((q, k, k), q)

    indices = selection("similar", (1, 50), 20, 300).astype(np.int32) * (keys // 300)
    operands = *normal(F16, (1, 50, 2, 64), (1, keys, 1, 64)), indices
    shapes = jax.export.symbolic_args_specs(operands, ("b, t, ...", "b, n, ...", "b, t, _"))
    exporting = jax.export.export(jax.jit(run), disabled_checks=jax_dsa.EXPORT_DISABLED_CHECKS)
    expected = jax.jit(partial(run, implementation="xla"))(*operands)
    dense.assert_close(exporting(*shapes).call(*operands), jax.tree.map(np.float64, expected), F16)
