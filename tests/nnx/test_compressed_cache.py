"""From any cache, and through rejected drafts, `CompressedAttention` gives what one pass gives."""

import jax
import numpy as np
import pytest

from tests.nnx.compressed_models import HIDDEN, WINDOW, model, outs, run
from tests.nnx.test_layers_cache import stale
from tests.support.layers import assert_close, normal

T = 270
X = normal(2, T, HIDDEN)
PAGES, PAGE, SEQUENCES = np.int32([[5, 0, 3], [1, 6, 2]]), 128, np.int32([2, 0])


def caches_for(layers, kind, **keywords):
    """Whatever an earlier, diverged sequence left in them must not matter."""
    if kind == "dense":
        return [stale(layer.init_cache(2, T + 9, **keywords)) for layer in layers]
    return [stale(layer.init_cache(7, PAGE, sequences=3, **keywords)) for layer in layers]


def feed(layers, caches, kind, x, positions, pages=PAGES, sequences=SEQUENCES):
    """The outputs `[layer, B, T, hidden]` and the new caches. Packing joins the rows into one."""
    placing = {} if kind == "dense" else {"page_table": pages, "sequences": sequences}
    if kind == "packed":
        rows = np.repeat([0, 1], x.shape[1])[None]
        placing = {"page_table": pages.reshape(1, -1), "sequences": sequences[rows]}
        placing["starts"] = rows * pages.shape[1] * PAGE
        x, positions = x.reshape(1, -1, HIDDEN), positions.reshape(1, -1)
    results = run(layers, x, positions, caches, **placing)
    return np.reshape(outs(results), (len(layers), 2, -1, HIDDEN)), [r.cache for r in results]


def expected_of(tiny, numbers):
    return np.stack([[steps[n].output for n in numbers] for steps in map(tiny.oracle, X)], axis=1)


@pytest.mark.parametrize(
    "name, numbers, kind, width",
    [
        ("v4", [0, 1, 2], "dense", 1),
        ("v4", [1, 2], "paged", 9),
        ("v4", [0, 1, 2], "packed", 40),
        ("v4.1", [0, 1], "dense", 40),
        ("v4.1", [2, 3, 4], "paged", 13),
        ("v4.1", [0, 2, 4], "packed", 4),
    ],
)
def test_chunks_with_rejected_drafts_equal_one_pass(name, numbers, kind, width):
    """Each row gets a random number of tokens, of which up to 8 are wrong, amid NaN padding."""
    tiny, random = model(name), np.random.default_rng(width)
    layers, done = [tiny.layers[n] for n in numbers], np.zeros(2, int)
    caches, got = caches_for(layers, kind), np.full((len(layers), *X.shape), np.nan)
    while (done < T).any():
        x, positions = np.full((2, width, HIDDEN), np.nan, np.float32), np.full((2, width), -1)
        for row in range(2):
            true = min(random.integers(width + 1), T - done[row])
            count = true + min(width - true, random.choice([0, 3, 8]))
            first = random.integers(width - count + 1)
            positions[row, first : first + count] = done[row] + np.arange(count)
            x[row, first : first + count] = random.normal(size=(count, HIDDEN))
            x[row, first : first + true] = X[row, done[row] : done[row] + true]
            done[row] += true
        out, caches = feed(layers, caches, kind, x, positions)
        rows, places = np.nonzero((positions >= 0) & (positions < done[:, None]))
        got[:, rows, positions[rows, places]] = out[:, rows, places]
        assert not out[:, positions < 0].any()
    assert_close(got, expected_of(tiny, numbers))


def extend(layers, caches, x, first, end, **placing):
    """Feeds the tokens from `first` to `end`, nine at a time."""
    parts = []
    for start in range(first, end, 9):
        positions = np.tile(start + np.arange(9), (2, 1))
        chunk = x.take(positions[0], axis=1, mode="clip")
        positions = np.where(positions < end, positions, -1)
        out, caches = feed(layers, caches, "paged", chunk, positions, **placing)
        parts.append(out)
    return np.concatenate(parts, axis=2)[:, :, : end - first], caches


@pytest.mark.parametrize("drafts", [8, 20])
def test_a_rollback_is_exact_within_the_drafts_and_never_plausible_past_them(drafts):
    tiny = model("v4")
    layers, expected = tiny.layers[1:], expected_of(tiny, [1, 2])
    for accepted in range(118, 122):
        _, begun = extend(layers, caches_for(layers, "paged", drafts=drafts), X, 0, accepted)
        for rejected in (drafts, drafts + 1, drafts + 2, 3 * drafts):
            _, caches = extend(layers, begun, -X, accepted, accepted + rejected)
            got, _ = extend(layers, caches, X, accepted, 140)
            want = expected[:, :, accepted:140]
            assert_close(np.where(np.isnan(got), want, got), want)
            assert np.isnan(got).any() == (rejected > drafts)
            assert np.isnan(got[:, :, 0]).all() or rejected < drafts + 2


def test_a_shared_prefix_resumes_from_a_copy_of_the_state():
    tiny = model("v4")
    layers = tiny.layers[1:]
    _, caches = extend(layers, caches_for(layers, "paged"), X, 0, PAGE)
    snapshots = [jax.tree.map(lambda x: x[SEQUENCES[0]], cache["state"]) for cache in caches]
    _, caches = extend(layers, caches, -X, PAGE, PAGE + 30)

    placing = {"pages": np.int32([[5, 4, -1], [-1] * 3]), "sequences": np.int32([1, 3])}
    without, _ = extend(layers, caches, X, PAGE, PAGE + 30, **placing)
    assert np.isnan(without[:, 0, : WINDOW - 1]).all()
    for cache, snapshot in zip(caches, snapshots, strict=True):
        cache["state"] = jax.tree.map(lambda x, own: x.at[1].set(own), cache["state"], snapshot)
    got, _ = extend(layers, caches, X, PAGE, PAGE + 30, **placing)
    assert_close(got[:, 0], expected_of(tiny, [1, 2])[:, 0, PAGE : PAGE + 30])
    assert not got[:, 1].any(), "a sequence that the cache does not have is padding"


def test_a_sequence_whose_tokens_lie_apart_gives_nan():
    layers, positions = model("v4").layers[1:], np.int32([[0, 1, 2, -1, 3, 4, 5, 6, 7]] * 2)
    got, _ = feed(layers, caches_for(layers, "paged"), "paged", X[:, :9], positions)
    assert np.isnan(got[:, positions >= 0]).all()
