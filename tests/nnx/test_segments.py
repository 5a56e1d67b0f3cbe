"""`segment_ids`: sequences whose tokens lie in any order."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jax_dsa import indexer_loss
from jax_dsa.nnx import Indexer, Router, RouterConfig, SparseAttention
from jax_dsa.nnx._layers.order import order_of
from tests.compatibility.compiling import quick_jit
from tests.nnx import compressed_models
from tests.nnx.compressed_models import model, outs, run, through
from tests.support.layers import (
    ATTENTION,
    COMPRESSED,
    HIDDEN,
    PLAIN,
    RANK,
    assert_close,
    attention,
    build,
    normal,
)

# Ids of any size and sign, in no order. In the second row, only they show where a sequence ends.
IDS = np.int32([[0] * 2 + [2**31 - 1] * 19 + [0] + [-5] * 9 + [3], [7] * 12 + [2] * 17 + [0] * 3])
POSITIONS = np.int32([np.r_[0, 1, 0:19, 0, 0:9, 0], np.r_[0:32]])
ORDERS = {
    "in order": np.arange(32),
    "zigzag": np.arange(32).reshape(8, 4)[[0, 7, 1, 6, 2, 5, 3, 4]].ravel(),
    "random": np.random.default_rng(0).permutation(32),
}
SHUFFLE = ORDERS["random"]
SEQUENCES = [np.s_[0, 2:21], np.s_[0, 22:31], np.s_[0, 31:], np.s_[1, :12]]  # Those from 0 on.
X = np.where(IDS[..., None] == 0, np.nan, normal(2, 32, HIDDEN))
LAYER = build(SparseAttention, ATTENTION, PLAIN)


def moved(order, *arrays):
    return [x[:, order] for x in arrays]


def back(order, tree):
    return jax.tree.map(lambda x: np.asarray(x)[:, np.argsort(order)], tree)


def test_the_order_is_that_of_a_plain_loop():
    random = np.random.default_rng(0)
    ids = random.integers(-2, 3, (50, 13), np.int32) * np.int32(2**30 - 1)
    positions = random.integers(-2, 6, (50, 13), np.int32)  # With repeats and gaps.
    order, earlier = order_of(ids, positions)
    for row in range(50):
        sequences = {}
        for place in np.argsort(positions[row], kind="stable"):
            key = ids[row, place] if positions[row, place] >= 0 else ("padding", place)
            sequences.setdefault(key, []).append(place)
        in_turn = sorted(sequences.values())
        assert_array_equal(order.places[row], np.concatenate(in_turn))
        assert_array_equal(order.ranks[row], np.argsort(np.concatenate(in_turn)))
        assert_array_equal(earlier[row], np.concatenate([range(len(s)) for s in in_turn]))


@partial(quick_jit, static_argnames="dense")
def train(layer, x, positions, ids, dense):
    def loss(layer):
        result = layer(x, positions, segment_ids=ids, dense=dense, with_loss=True)
        return (result.out**2).sum() + result.indexer_loss.sum(), result

    return jax.grad(loss, has_aux=True)(layer)


@pytest.mark.parametrize("dense", [pytest.param(False, marks=pytest.mark.quick), True])
def test_sparse_attention_in_any_order(dense):
    gradients = []
    for order in ORDERS.values():
        found, result = train(LAYER, *moved(order, X, POSITIONS, IDS), dense)
        result = back(order, result)
        indices = np.where(result.indices < 0, -1, order[result.indices])
        for span in SEQUENCES:
            out, chosen, loss = attention(LAYER, X[span], dense)
            assert_close(result.out[span], out)
            np.testing.assert_allclose(result.indexer_loss[span], loss, atol=1e-5)
            first = span[1].start or 0
            assert_array_equal(indices[span], np.where(chosen < 0, -1, chosen + first))
        assert indices[1, 12].tolist() == [12, -1, -1, -1, -1, -1]
        assert not result.out[IDS == 0].any() and not result.indexer_loss[IDS == 0].any()
        gradients.append(found)
    assert_close(gradients[1:], gradients[:1] * 2)


def test_without_positions_a_sequence_goes_on_along_the_row():
    ids = np.uint32([[2**31, 2**31 + 1, 0] * 10 + [2**31] * 2])
    x = normal(1, 32, HIDDEN)
    out = quick_jit(lambda layer: layer(x, segment_ids=ids).out)(LAYER)
    for own in (ids == 2**31, ids == 2**31 + 1):
        assert_close(out[own], attention(LAYER, x[own])[0])


def test_given_indices_count_along_the_row_and_name_only_keys_that_a_token_sees():
    x, positions, ids = moved(SHUFFLE, X, POSITIONS, IDS)
    _, sparse = train(LAYER, x, positions, ids, False)
    _, dense = train(LAYER, x, positions, ids, True)
    follow = quick_jit(lambda indices: LAYER(x, positions, segment_ids=ids, indices=indices).out)
    assert_close(
        follow(np.pad(sparse.indices, [(0, 0), (0, 0), (0, 28)], constant_values=32)), sparse.out
    )
    assert_close(follow(np.tile(np.arange(-1, 33, dtype=np.int32), (2, 32, 1))), dense.out)


@pytest.mark.parametrize("name, numbers", [("v4", [0, 1]), ("v4.1", [0, 1, 2, 3, 4])])
def test_compressed_attention_in_any_order(name, numbers):
    tiny, x = model(name), X[..., : compressed_models.HIDDEN]
    layers, losses = [tiny.layers[n] for n in numbers], []
    for order in ORDERS.values():
        tokens, positions, ids = moved(order, x, POSITIONS, IDS)
        results = run(layers, tokens, positions, segment_ids=ids, with_loss=True)
        for span in (SEQUENCES[0], SEQUENCES[1], SEQUENCES[3]):
            expected = [tiny.oracle(x[span])[n].output for n in numbers]
            assert_close([out[span] for out in back(order, outs(results))], expected)
        losses.append(back(order, (outs(results), [result.indexer_loss for result in results])))
    assert_close(losses[1:], losses[:1] * 2)


def test_an_indexer_gives_keys_and_windows_along_the_row():
    select = quick_jit(lambda x, p, ids: LAYER.indexer(x, x[..., :RANK], p, segment_ids=ids))
    plain = select(X, POSITIONS, IDS)
    for span in SEQUENCES:
        assert_array_equal(plain.starts[span], span[1].start or 0)
        assert_array_equal(plain.ends[span], 1 + np.arange(32)[span[1]])
    order = ORDERS["zigzag"]
    got = back(order, select(*moved(order, X, POSITIONS, IDS)))
    assert_close((got.q, got.keys), (plain.q, plain.keys))
    assert_array_equal(np.where(got.indices < 0, -1, order[got.indices]), plain.indices)
    assert (got.ends - got.starts).clip(0)[1, :6].tolist() == [1, 2, 3, 4, 0, 0]


def test_an_indexer_warms_up_on_a_row_that_is_sorted_as_the_manual_says():
    q, k = normal(2, 32, 2, 8), normal(2, 32, 1, 8)

    @quick_jit
    def loss(x, q, k, positions, ids):
        own = LAYER.indexer(x, x[..., :RANK], positions, segment_ids=ids)
        return indexer_loss(own.q, own.keys, own.weights, q, k, starts=own.starts, ends=own.ends)

    order = SHUFFLE[np.lexsort(moved(SHUFFLE, POSITIONS, IDS))]
    rows, expected = np.arange(2)[:, None], loss(X, q, k, POSITIONS, IDS)
    assert expected.any()
    assert_close(loss(*(x[rows, order] for x in (X, q, k, POSITIONS, IDS))), expected[rows, order])


def test_a_group_that_lacks_a_token_makes_no_key():
    layer, x = build(Indexer, COMPRESSED), normal(1, 11, HIDDEN)
    positions, ids = np.r_[0:5, 6:12][None], np.ones((1, 11), int)
    ends = quick_jit(lambda: layer(x, x[..., :RANK], positions, segment_ids=ids).ends)()
    assert ends.tolist() == [[0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 2]]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_cache_takes_tokens_in_any_order_and_refuses_sequences_that_collide(is_compressed):
    layer = model("v4").layers[1] if is_compressed else LAYER
    x, ids = normal(2, 33, layer.config.hidden_size), np.int32([[4] * 29 + [0] * 3, IDS[1]])

    @quick_jit
    def prefill_and_decode(tokens, positions, ids):
        first = layer(tokens, positions, segment_ids=ids, cache=layer.init_cache(2, 32))
        last = layer(x[:, 29:30], [[29]], segment_ids=[[4], [0]], cache=first.cache)
        return first, last.out

    first, last = prefill_and_decode(*moved(SHUFFLE, x, POSITIONS[1:], ids))
    expected = model("v4").oracle(x[0])[1].output if is_compressed else attention(layer, x[0])[0]
    assert_close(np.r_[back(SHUFFLE, first.out)[0, :29], last[0]], expected[:30])
    assert np.isnan(first.out[1]).all() and not last[1].any()
    assert not any(part[1].any() for part in jax.tree.leaves(first.cache))


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_cache_still_tells_a_tokenizers_padding_by_its_positions(is_compressed):
    layer = model("v4").layers[1] if is_compressed else LAYER
    x, ids = normal(2, 13, layer.config.hidden_size), np.ones((2, 13), np.int32)
    prefill = quick_jit(lambda p: layer(x, p, segment_ids=ids, cache=layer.init_cache(2, 16)))
    padded = prefill(np.int32([np.r_[0:10, 1, 1, 1], np.r_[0, 0, 0, 0:10]]))
    expected = prefill(np.int32([np.r_[0:10, -1, -1, -1], np.r_[-1, -1, -1, 0:10]]))
    assert np.isfinite(padded.out).all()
    jax.tree.map(assert_array_equal, padded, expected)


def test_an_indexer_shows_that_sequences_collide():
    indexer, x = LAYER.indexer, np.nan_to_num(X)
    ids, cache = np.int32([[1] * 32, IDS[1]]), indexer.init_cache(2, 32)
    got = quick_jit(
        lambda: indexer(x, x[..., :RANK], POSITIONS[1:], segment_ids=ids, cache=cache)
    )()
    assert np.isfinite(got.weights[0]).all() and np.isnan(got.weights[1]).all()
    assert (got.indices[1] == -1).all()


def test_packed_pages_take_tokens_in_any_order():
    tiny, x = model("v4"), X[:1, :, : compressed_models.HIDDEN]
    sequences = (np.arange(32) > 21).astype(np.int32)[None] + (np.arange(32) > 30)
    tokens, positions, ids, sequences = moved(SHUFFLE, x, POSITIONS[:1], IDS[:1], sequences)
    paging = {"page_table": np.int32([[2, 0, 1]]), "sequences": sequences, "starts": 20 * sequences}
    caches = [tiny.layers[1].init_cache(3, 20, sequences=3)]
    (result,) = run(tiny.layers[1:2], tokens, positions, caches, segment_ids=ids, **paging)
    for span in SEQUENCES[:2]:
        assert_close(back(SHUFFLE, result.out)[span], tiny.oracle(x[span])[1].output)


def test_a_router_gives_padding_no_expert():
    router = build(Router, RouterConfig(hidden_size=HIDDEN, experts=8, k=2))

    @quick_jit
    def route(x, ids):
        routed = router(x, segment_ids=ids, return_scores=True)
        return routed, jax.grad(lambda layer: layer(x, segment_ids=ids)[0][..., 0].sum())(router)

    (got, gradients), (expected, _) = route(X, IDS), route(np.nan_to_num(X), np.ones_like(IDS))
    for part, own, filler in zip(got, expected, (0, -1, 0), strict=True):
        assert_array_equal(part, np.where(IDS[..., None] == 0, filler, own))
    assert np.isfinite(gradients.kernel[...]).all()
    with pytest.raises(ValueError, match=r"segment_ids must have shape \(2, 32\), got \(32,\)"):
        router(X, segment_ids=IDS[0])


def test_one_export_serves_all_sizes():
    layers, x = model("v4").layers[1:2], X[..., : compressed_models.HIDDEN]
    narrow = build(
        SparseAttention, *(replace(c, hidden_size=x.shape[2]) for c in (ATTENTION, PLAIN))
    )

    def both(x, positions, ids):
        sparse = narrow(x, positions, segment_ids=ids)
        return sparse.out, sparse.indices, outs(through(layers, x, positions, segment_ids=ids))

    arguments = moved(SHUFFLE, x, POSITIONS, IDS)
    shapes = jax.export.symbolic_args_specs(arguments, ["b, t, _", "b, t", "b, t"])
    out, _, (compressed,) = quick_jit(jax.export.export(jax.jit(both))(*shapes).call)(*arguments)
    span = SEQUENCES[0]
    expected = attention(narrow, x[span])[0], model("v4").oracle(x[span])[1].output
    assert_close([each[span] for each in back(SHUFFLE, [out, compressed])], expected)


@pytest.mark.parametrize(
    "ids, error, message",
    [
        (IDS[0], ValueError, r"segment_ids must have shape \(2, 32\) or \(1, 32\), got \(32,\)"),
        (IDS > 0, TypeError, "segment_ids must hold integers, got bool"),
        (np.int64(IDS) << 32, ValueError, "segment_ids must fit int32 unless jax_enable_x64"),
    ],
)
def test_bad_segment_ids(ids, error, message):
    with pytest.raises(error, match=message):
        LAYER(X, segment_ids=ids)


def test_no_tokens_and_strict_modes():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for tokens in (0, 1, 5):
            ids = np.ones((1, tokens), np.int64)
            result = jax.eval_shape(lambda x, ids: LAYER(x, segment_ids=ids), X[:, :tokens], ids)
            assert (result.indices.shape, result.indices.dtype) == ((2, tokens, 6), np.int32)
