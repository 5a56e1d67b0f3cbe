"""With a cache, padding whose positions are 0 or 1, as tokenizers make them, acts as -1 does."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

from jax_dsa.nnx import Indexer, SparseAttention
from tests.support import programs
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

LAYERS = {
    "attention": build(SparseAttention, ATTENTION, INDEXER),
    "compressed": build(Indexer, COMPRESSED),
}
X = normal(2, 13, HIDDEN)
PADDED = np.int32([[*range(10), -1, -1, -1], [-1, -1, -1, -1, *range(9)]])
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)


def padded_with(pad, positions=PADDED):
    return np.where(positions < 0, np.int32(pad), positions)


def inputs(layer, x):
    return (x, x[..., :RANK]) if isinstance(layer, Indexer) else (x,)


def assert_equal(got, expected):
    jax.tree.map(lambda a, b: assert_array_equal(a, b, strict=True), got, expected)


@each_layer
@pytest.mark.parametrize("paged", [False, True])
def test_padding_on_either_side(layer, paged):
    placing = {"cache": layer.init_cache(2, 16)}
    if paged:
        placing = {"cache": layer.init_cache(9, 4), "page_table": np.arange(8).reshape(4, 2).T}
    expected = call(layer, *inputs(layer, X), PADDED, **placing)
    for pad in (0, 1):
        assert_equal(call(layer, *inputs(layer, X), padded_with(pad), **placing), expected)


@each_layer
def test_sequences_in_one_row_keep_equal_positions(layer):
    positions = np.int32([[-1, *range(5), *range(5), -1, -1]])
    placing = {
        "cache": layer.init_cache(4, 4),
        "page_table": np.int32([[3, 1, 0, 2]]),
        "starts": np.repeat([0, 8], [6, 7])[None],
    }
    expected = call(layer, *inputs(layer, X[:1]), positions, **placing)
    assert expected.indices[0, [5, 10], 0].tolist() == [0, 8]
    for pad in (0, 1):
        got = call(layer, *inputs(layer, X[:1]), padded_with(pad, positions), **placing)
        assert_equal(got, expected)


def test_a_run_ends_where_another_sequence_starts():
    """The first sequence stops at position 5, and the second goes on from 6."""
    layer, table = LAYERS["compressed"], np.int32([[0, 1]])

    def feed(cache, positions, starts):
        x = X[starts // 4, positions][None]
        placing = {"cache": cache, "page_table": table, "starts": starts[None]}
        return call(layer, *inputs(layer, x), positions[None], **placing).cache

    begun = feed(layer.init_cache(2, 4), np.arange(6), np.full(6, 4))
    together = feed(begun, np.arange(8), np.repeat([0, 4], [6, 2]))
    alone = feed(layer.init_cache(2, 4), np.arange(8), np.full(8, 4))
    assert_close(*(cache["keys"].dequantize()[1] for cache in (together, alone)))


def test_distinct_positions_may_come_in_any_order():
    layer, order = LAYERS["attention"], np.random.default_rng(0).permutation(13)
    in_order, shuffled = (
        call(layer, X[:, p], np.int32([p, p]), cache=layer.init_cache(2, 16))
        for p in (np.arange(13), order)
    )
    assert_close(shuffled.out, in_order.out[:, order])
    assert_close(shuffled.cache["latents"], in_order.cache["latents"])


def test_the_longest_run_wins_and_then_the_later_token():
    layer, cache = LAYERS["attention"], LAYERS["attention"].init_cache(2, 16)
    for positions in np.random.default_rng(0).integers(-1, 4, (20, 2, 13), np.int32):
        kept = np.full_like(positions, -1)
        for row, out in zip(positions, kept, strict=True):
            runs = np.cumsum(np.r_[True, (np.diff(row) != 1) | (row[1:] <= 0)])
            lengths = np.bincount(runs)[runs]
            for position in set(row):
                out[max(np.flatnonzero(row == position), key=lambda t: (lengths[t], t))] = position
        got = call(layer, X, positions, cache=cache)
        assert_array_equal(got.out.any(-1), kept >= 0)
        assert_equal(got, call(layer, X, kept, cache=cache))


def test_a_cache_that_is_split_along_the_context():
    @jax.jit
    @jax.shard_map(mesh=jax.make_mesh((4,), ("context",)), in_specs=P(), out_specs=P("context"))
    def run(layer, x, positions):
        return layer(x, positions, cache=layer.init_cache(2, 4), context_axis="context")

    layer = jax.device_get(LAYERS["attention"])
    assert_equal(run(layer, X, padded_with(1)), run(layer, X, PADDED))


def prefill(layer, x, positions, cache):
    return layer(*inputs(layer, x), positions, cache=cache)


@each_layer
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_needs_no_collective(layer, kind):
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
        x, ones, negative, cache = jax.device_put(
            (X, padded_with(1), PADDED, layer.init_cache(2, 16)), P("data")
        )
        layer, run = jax.device_put(layer, P()), jax.jit(prefill)
        assert_equal(run(layer, x, ones, cache), run(layer, x, negative, cache))
        assert programs.collectives(prefill, layer, x, ones, cache) == set()


def test_an_export_for_any_number_of_tokens():
    layer = LAYERS["attention"]
    cache, (tokens,) = layer.init_cache(2, 16), jax.export.symbolic_shape("t")
    exported = jax.export.export(jax.jit(lambda *arguments: prefill(layer, *arguments)))(
        jax.ShapeDtypeStruct((2, tokens, HIDDEN), np.float32),
        jax.ShapeDtypeStruct((2, tokens), np.int32),
        cache,
    )
    run = jax.jit(exported.call)
    assert_equal(run(X, padded_with(1), cache), run(X, PADDED, cache))


def test_a_decode_step_does_not_look_for_repeats():
    def sorts(tokens):
        layer = build(SparseAttention, ATTENTION, None)
        step = jax.jit(lambda x, p: layer(x, p, cache=layer.init_cache(2, 16), dense=True))
        return "stablehlo.sort" in step.lower(X[:, :tokens], PADDED[:, :tokens]).as_text()

    assert sorts(2) and not sorts(1)
