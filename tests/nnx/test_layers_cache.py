"""Chunked prefill and decode give what one call on the whole sequence gives."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_dsa import quantize_latents
from jax_dsa.nnx import PRESETS, Indexer, SparseAttention
from tests.support.layers import (
    ATTENTION,
    COMPRESSED,
    HIDDEN,
    INDEXER,
    RANK,
    assert_close,
    build,
    call,
    normal,
)

T = 32
X = normal(2, T, HIDDEN)
PAGES = np.array([[5, 0, 3, 8], [1, 7, 2, 4]])


def attention_inputs(x):
    return (x,)


def indexer_inputs(x):
    return x, x[..., :RANK]


def in_chunks(layer, inputs, cache, width, **placing):
    """Feeds each row a random number of its tokens at a time, padded with NaN on both sides."""
    random, done, results = np.random.default_rng(width), np.zeros(2, int), [[], []]
    while (done < T).any():
        x, positions = np.full((2, width, HIDDEN), np.nan, np.float32), np.full((2, width), -1)
        for row in range(2):
            count = min(random.integers(width + 1), T - done[row])
            own = np.s_[row, (first := random.integers(width - count + 1)) : first + count]
            positions[own] = done[row] + np.arange(count)
            x[own] = X[row, positions[own]]
            done[row] += count
        result = call(layer, *inputs(x), positions, cache=cache, **placing)
        cache = result.cache
        for row in range(2):
            real = positions[row] >= 0
            results[row].append([np.asarray(part)[row, real] for part in compared(result)])
    joined = [[np.concatenate(parts) for parts in zip(*row, strict=True)] for row in results]
    return [np.stack(rows) for rows in zip(*joined, strict=True)], cache


def compared(result):
    return [result.indices, result.out] if hasattr(result, "out") else [result.indices]


def assert_same(got, expected):
    np.testing.assert_array_equal(got[0], expected[0])
    assert_close(got[1:], expected[1:])


def stale(cache):
    """A cache as an earlier, diverged sequence might leave it."""
    return jax.tree.map(
        lambda x: np.full(x.shape, 255 if x.dtype == np.uint8 else np.nan, x.dtype), cache
    )


@pytest.fixture(params=["attention", "compressed"])
def case(request):
    """A layer, what makes its inputs, and the tokens to a key."""
    if request.param == "attention":
        return build(SparseAttention, ATTENTION, INDEXER), attention_inputs, 1
    return build(Indexer, COMPRESSED), indexer_inputs, 4


@pytest.mark.parametrize("width, paged", [(1, False), (13, False), (1, True), (13, True)])
def test_chunks_equal_prefill(case, width, paged):
    layer, inputs, group = case
    cache = layer.init_cache(9, 8 // group) if paged else layer.init_cache(2, T // group + 3)
    placing = {"page_table": PAGES} if paged else {}
    results, cache = in_chunks(layer, inputs, stale(cache), width, **placing)
    assert_same(results, compared(call(layer, *inputs(X))))
    if paged:
        unused = jax.tree.map(lambda x: np.asarray(x)[6].tobytes(), (cache, stale(cache)))
        assert unused[0] == unused[1]


def test_packed_sequences_share_a_row_of_pages(case):
    layer, inputs, group = case
    cache, results = stale(layer.init_cache(9, 8 // group)), []
    for lengths in ([6, 26], [32, 32]):
        done = [len(result[0]) for result in results[-2:]] or [0, 0]
        rows = np.repeat([0, 1], np.subtract(lengths, done))
        positions = np.concatenate([np.arange(*span) for span in zip(done, lengths, strict=True)])
        starts = rows * T // group
        placing = {"cache": cache, "page_table": PAGES.reshape(1, -1), "starts": starts[None]}
        result = call(layer, *inputs(X[rows, positions][None]), positions[None], **placing)
        cache, (indices, *out) = result.cache, [np.asarray(x[0]) for x in compared(result)]
        parts = [np.where(indices < 0, -1, indices - starts[:, None]), *out]
        results += [[part[rows == row] for part in parts] for row in range(2)]
    joined = [
        np.concatenate([results[i][part] for i in (0, 2, 1, 3)]) for part in range(len(parts))
    ]
    expected = compared(call(layer, *inputs(X)))
    assert_same(joined, [x.reshape(2 * T, -1) for x in expected])


def extend(layer, inputs, cache, x, first, **placing):
    positions = first + np.arange(x.shape[1])[None]
    return call(layer, *inputs(x), positions, cache=cache, **placing)


def test_another_sequence_goes_on_from_shared_pages(case):
    layer, inputs, group = case
    other = np.concatenate([X[:1, :16], X[1:, 16:]], axis=1)
    cache = stale(layer.init_cache(9, 8 // group))
    cache = extend(layer, inputs, cache, other, 0, page_table=PAGES[:1]).cache
    result = extend(layer, inputs, cache, X[:1, 16:], 16, page_table=np.array([[5, 0, 1, 7]]))
    assert_same(compared(result), [x[:1, 16:] for x in compared(call(layer, *inputs(X)))])


@pytest.mark.parametrize("accepted", range(17, 21))
@pytest.mark.parametrize("paged", [False, True])
def test_eight_rejected_draft_tokens_leave_no_trace(case, accepted, paged):
    layer, inputs, group = case
    cache = layer.init_cache(9, 8 // group) if paged else layer.init_cache(2, T // group)
    placing = {"page_table": PAGES} if paged else {}
    whole = extend(layer, inputs, cache, X, 0, **placing)
    positions = np.arange(T)[None]
    draft = np.where(positions[..., None] < accepted, X, normal(*X.shape, seed=1))
    for x, is_fed in ((draft, positions < accepted + 8), (X, positions >= accepted)):
        fed = np.where(is_fed, positions, -1)
        cache = call(layer, *inputs(x), fed, cache=cache, **placing).cache
    assert_close(*(keys_in(each) for each in (cache, whole.cache)))


def keys_in(cache):
    return cache.get("indexer", cache)["keys"].dequantize()


@pytest.mark.parametrize(
    "sizes, placing, kept",
    [
        ({"rows": 2, "length": 8}, {}, 11),
        ({"rows": 2, "length": 8, "drafts": 14}, {}, 14),
        ({"rows": 9, "length": 2, "sequences": 3}, {"page_table": PAGES, "sequences": [2, 0]}, 8),
    ],
)
def test_keys_are_nan_after_a_rollback_past_what_the_cache_keeps(sizes, placing, kept):
    layer, positions = build(Indexer, COMPRESSED), np.arange(T)[None]
    empty = layer.init_cache(**sizes)
    assert len(empty["recent"]) == sizes.get("sequences", 2)

    def keys_after(*chunks):
        cache = empty
        for x, first, end in chunks:
            fed = np.where((first <= positions) & (positions < end), positions, -1)
            cache = call(layer, *indexer_inputs(x), fed, cache=cache, **placing).cache
        return keys_in(cache)

    expected = keys_after((X, 0, T))
    for accepted, rejected in itertools.product(range(13, 17), [kept, kept + 1]):
        got = keys_after((X, 0, accepted), (-X, accepted, accepted + rejected), (X, accepted, T))
        assert np.isnan(got).any() == (rejected > kept)
        assert_close(np.where(np.isnan(got), expected, got), expected)


def test_latents_may_be_cached_in_656_bytes():
    config = replace(ATTENTION, kv_rank=512, rope=PRESETS["deepseek-v3.2"].attention.rope)
    plain, layer = (
        build(SparseAttention, replace(config, quantization=name), None) for name in (None, "v3.2")
    )
    exact, served = (
        extend(each, attention_inputs, each.init_cache(9, 8), X, 0, page_table=PAGES, dense=True)
        for each in (plain, layer)
    )
    latents = served.cache["latents"]
    assert latents.values.shape[-1] + latents.scales.shape[-1] == 656
    expected = quantize_latents(exact.cache["latents"], "v3.2").dequantize()
    assert (latents.dequantize() != expected).mean() < 1e-3
    assert_close(served.out, call(layer, X, dense=True).out, 1e-3)
    assert 0.005 < np.linalg.norm(served.out - exact.out) / np.linalg.norm(exact.out) < 0.05


def test_given_indices_reach_no_key_that_is_hidden():
    layer = build(SparseAttention, ATTENTION, None)
    positions = np.r_[np.arange(20), np.arange(10), -1, -1][None]
    every_key = np.broadcast_to(np.arange(T), (2, T, T))
    result = call(layer, X, positions, indices=every_key)
    assert_close(result.out, call(layer, X, positions, dense=True).out)
    assert not result.out[:, -2:].any()


def test_packed_sequences_share_a_plain_row():
    layer = build(SparseAttention, ATTENTION, INDEXER)
    positions, starts = np.tile(np.arange(T), 2)[None], np.repeat([40, 3], T)[None]
    x, cache = X.reshape(1, 2 * T, HIDDEN), stale(layer.init_cache(1, 80))
    result = call(layer, x, positions, cache=cache, starts=starts)
    assert_close(result.out.reshape(X.shape), call(layer, X).out)


@pytest.mark.quick
def test_dense_attention_from_pages():
    layer = build(SparseAttention, ATTENTION, replace(INDEXER, k=T))
    placing = {"cache": stale(layer.init_cache(9, 8)), "page_table": PAGES}
    assert_close(call(layer, X, np.arange(T)[None], dense=True, **placing).out, call(layer, X).out)


def test_tokens_past_the_cache_are_not_stored():
    layer = build(SparseAttention, ATTENTION, INDEXER)
    _, cache = in_chunks(layer, attention_inputs, layer.init_cache(2, T + 3), 13)
    result = call(layer, X[:, :1], np.array([[T + 3], [2**31 - 1]]), cache=cache)
    jax.tree.map(np.testing.assert_array_equal, result.cache, cache)
    assert np.isfinite(result.out).all() and result.indices.max() < T + 3


def test_a_cache_exports_at_any_length(case):
    layer, inputs, group = case

    def step(x, positions, cache):
        result = layer(*inputs(x), positions, cache=cache)
        return compared(result), result.cache

    batch, tokens, length = jax.export.symbolic_shape("b, t, n")
    shapes = (
        jax.ShapeDtypeStruct((batch, tokens, HIDDEN), np.float32),
        jax.ShapeDtypeStruct((batch, tokens), np.int32),
        jax.eval_shape(lambda: layer.init_cache(batch, length)),
    )
    exported = jax.export.deserialize(jax.export.export(jax.jit(step))(*shapes).serialize())
    positions = np.tile(np.arange(T, dtype=np.int32), (2, 1))
    results, _ = exported.call(X, positions, layer.init_cache(2, T // group))
    assert_same(results, compared(call(layer, *inputs(X))))
