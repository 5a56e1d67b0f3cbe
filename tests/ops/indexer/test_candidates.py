"""DeepSeek-V4.1's two levels: the best blocks of keys, then the best keys inside those."""

import dataclasses
import pickle
from functools import partial

import jax
import numpy as np
import pytest
from jax import export
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import Candidates, PagedKeys
from tests.support import inputs, oracle, programs
from tests.support.paging import assert_selects, block_of, expected_scores, paged

pytestmark = pytest.mark.implementations("xla", "triton", "native", native_on_cpu=True)
layouts = pytest.mark.parametrize(("format", "page_size"), [("fp8", None), ("fp4", 64)])


def operands_of(format, page_size, rows=(2, 5), keys=384):
    q, keys, weights = inputs.exact_indexer(rows, (rows[0], keys), 32, 128, (format, format))
    return q, paged(keys, page_size, absent=0.2) if page_size else keys, weights


def expected_blocks(operands, k, size, *, starts, ends):
    scores, _ = expected_scores(*operands, starts=starts, ends=ends)
    best = scores.reshape(*scores.shape[:-1], -1, size).max(-1)
    ends = np.minimum(ends, scores.shape[-1])
    newest = np.where(np.maximum(starts, 0) < ends, (ends - 1) // size, -1)
    best[np.arange(best.shape[-1]) == newest[..., None]] = np.inf
    values, blocks = oracle.top_k(best, k)
    return np.sort(np.where(values > -np.inf, blocks, -1).astype(np.uint32)).astype(np.int32)


@layouts
@pytest.mark.parametrize("k", [3, 60])
def test_the_first_level_keeps_the_best_blocks_and_the_newest(implementation, format, page_size, k):
    operands = operands_of(format, page_size)
    window = inputs.windows(np.random.default_rng(0), (2, 5), 384)
    candidates = jax_dsa.indexer_candidates(*operands, k, implementation=implementation, **window)
    assert_array_equal(candidates.blocks, expected_blocks(operands, k, 8, **window))


@layouts
@pytest.mark.parametrize(("block_size", "order"), [(8, "index"), (3, "score")])
def test_the_second_level_sees_only_candidates(
    implementation, format, page_size, block_size, order
):
    rng, operands = np.random.default_rng(0), operands_of(format, page_size)
    blocks = rng.integers(-9, 420 // block_size, (2, 5, 12), np.int32)
    blocks[..., 0], blocks[..., 1] = blocks[..., 2], 2**31 - 1
    visible = inputs.windows(rng, (2, 5), 384) | {"candidates": Candidates(blocks, block_size)}
    select = partial(jax_dsa.indexer_top_k, implementation=implementation)
    assert_selects(select, operands, 20, order=order, offsets=7, **visible)
    scorer = None if implementation == "native" else implementation
    scores = jax_dsa.indexer_scores(*operands, implementation=scorer, **visible)
    assert_array_equal(scores, expected_scores(*operands, **visible)[0])


@pytest.mark.large
@pytest.mark.parametrize(("format", "has_origins"), [("fp8", False), ("fp4", False), ("fp8", True)])
def test_both_levels_export_over_pages(implementation, format, has_origins):
    def select(q, keys, weights, ends, implementation=implementation):
        options = {"ends": ends, "implementation": implementation}
        origins = ends % 7 - 3 if has_origins else None
        candidates = jax_dsa.indexer_candidates(q, keys, weights, 4, origins=origins, **options)
        return jax_dsa.indexer_top_k(q, keys, -weights, 9, candidates=candidates, **options)

    def call_of(rows, keys):
        return *operands_of(format, 64, rows, keys), np.full(rows, keys - 5, np.int32)

    specs = "b, t, ...", PagedKeys("p, ...", "b, w"), "b, t, _", "b, t"
    shapes = export.symbolic_args_specs(call_of((2, 2), 128), specs)
    checks = jax_dsa.EXPORT_DISABLED_CHECKS
    artifact = export.export(jax.jit(select), disabled_checks=checks)(*shapes)
    loaded, reference = (
        export.deserialize(artifact.serialize()),
        partial(select, implementation="xla"),
    )
    for call in [call_of((1, 1), 64), call_of((3, 10), 320)]:
        jax.tree.map(assert_array_equal, loaded.call(*call), jax.jit(reference)(*call))


# Negative, inside a window, past the keys, and where the keys straddle 2**31 past the origin.
ORIGINS = np.array([[0, 13, -5, -1003, 150], [383, 2**31 - 1, -(2**31), 201 - 2**31, 2**30]])


def expected_blocks_from(origins, operands, k, size, *, starts, ends):
    scores, _ = expected_scores(*operands, starts=starts, ends=ends)
    positions, blocks = np.arange(scores.shape[-1]), np.full((*origins.shape, k), -1)
    for row in np.ndindex(origins.shape):
        block = block_of(positions, origins[row], size)
        seen = np.unique(block[(positions >= starts[row]) & (positions < ends[row]) & (block >= 0)])
        best = np.array([scores[row][block == each].max() for each in seen], np.float32)
        best[-1:] = np.inf
        values, chosen = oracle.top_k(best, k, order="index")
        chosen = seen[chosen[values != -np.inf]]
        blocks[row][: len(chosen)] = chosen
    return blocks


@pytest.mark.parametrize(
    ("format", "page_size", "size", "k"),
    [("fp8", None, 8, 5), ("fp4", 64, 3, 140), ("fp8", 64, 1, 9)],
)
def test_blocks_count_from_any_origin(implementation, format, page_size, size, k):
    operands = operands_of(format, page_size)
    window = inputs.windows(np.random.default_rng(1), (2, 5), 384)
    window["starts"][:, 2:4], window["ends"][:, [0, 3]] = 0, 400
    candidates = jax_dsa.indexer_candidates(
        *operands, k, block_size=size, origins=ORIGINS, implementation=implementation, **window
    )
    assert_array_equal(
        candidates.blocks, expected_blocks_from(ORIGINS, operands, k, size, **window)
    )
    assert_array_equal(candidates.origins, ORIGINS.astype(np.int32), strict=True)


@layouts
@pytest.mark.parametrize(("size", "order"), [(8, "index"), (3, "score"), (1, "index")])
def test_the_second_level_follows_the_origins(implementation, format, page_size, size, order):
    rng, operands = np.random.default_rng(0), operands_of(format, page_size)
    blocks = rng.integers(-9, 420 // size, (2, 5, 24)) - np.minimum(ORIGINS, 0)[..., None] // size
    blocks[..., :4] = 0, 1, 2**31 - 1, 2**32 // 8
    window = inputs.windows(rng, (2, 5), 384)
    window["starts"][:, 2:4], window["ends"][0, 2] = 0, 2
    candidates = Candidates(blocks.clip(max=2**31 - 1), size, origins=ORIGINS)
    select = partial(jax_dsa.indexer_top_k, implementation=implementation)
    assert_selects(select, operands, 20, order=order, offsets=7, candidates=candidates, **window)
    if page_size is None:
        assert_selects(select, operands, 20, order=order, candidates=candidates)
    scorer = None if implementation == "native" else implementation
    visible = window | {"candidates": candidates}
    scores = jax_dsa.indexer_scores(*operands, implementation=scorer, **visible)
    assert_array_equal(scores, expected_scores(*operands, **visible)[0])


@pytest.mark.parametrize("block_size", [4, 8])
def test_a_packed_sequence_gets_the_same_keys_wherever_it_lies(implementation, block_size):
    q, keys, weights = inputs.exact_indexer((3,), (51,), 32, 128)
    lengths = np.array([9, 30, 51])

    def select(keys, starts, origins):
        options = {"starts": starts, "ends": starts + lengths, "implementation": implementation}
        options["memory_budget"] = 30_000  # So that the rows go in chunks.
        candidates = jax_dsa.indexer_candidates(
            q, keys, weights, 2, block_size=block_size, origins=origins, **options
        )
        return candidates.blocks, jax_dsa.indexer_top_k(
            q, keys, -weights, 6, candidates=candidates, offsets=-starts, **options
        )

    packed = jax.tree.map(lambda x: np.concatenate([x[-13:], x]), keys)
    alone = select(keys, 0, None)
    jax.tree.map(assert_array_equal, select(packed, 13, 13), alone)
    assert not np.array_equal(select(packed, 13, None)[1][1], alone[1][1])


def test_origins_under_vmap(implementation):
    operands, origins = operands_of("fp8", None, keys=64), np.array([3, -6])

    def select(operands, origins):
        options = {"implementation": implementation}
        candidates = jax_dsa.indexer_candidates(*operands, 2, origins=origins, **options)
        return candidates, jax_dsa.indexer_top_k(*operands, 9, candidates=candidates, **options)

    expected = select(operands, origins[:, None])
    assert expected[0].origins.tolist() == [[3] * 5, [-6] * 5]
    jax.tree.map(assert_array_equal, jax.vmap(select)(operands, origins), expected)


@pytest.mark.parametrize("origins", [None, np.array([3], np.int32)])
def test_candidates_are_a_pytree_with_or_without_origins(origins):
    candidates = Candidates(np.array([[0, 2]], np.int32), 4, True, origins)
    leaves, tree = jax.tree.flatten_with_path(candidates)
    paths = [".blocks"] if origins is None else [".blocks", ".origins"]
    assert [jax.tree_util.keystr(path) for path, _ in leaves] == paths
    assert len(tree.children()) == len(paths) and tree.node_data() == (Candidates, (4, True))
    assert jax.tree.structure(dataclasses.replace(candidates, origins=None)).num_nodes == 2
    assert jax.tree.structure(pickle.loads(pickle.dumps(candidates))) == tree

    nones = jax.tree.map(lambda _: None, candidates)
    assert jax.tree.structure(nones, is_leaf=lambda x: x is None) == tree

    increment = jax.jit(partial(jax.tree.map, lambda x: x + 1))
    loaded = export.deserialize(export.export(increment)(candidates).serialize())
    expected = Candidates([[1, 3]], 4, True, None if origins is None else [4])
    assert jax.tree.map(lambda x: x.tolist(), loaded.call(candidates)) == expected


def test_a_pickle_that_has_no_origins_counts_from_zero():
    stored = Candidates(np.array([[1]]), 2)
    del vars(stored)["origins"]
    loaded = pickle.loads(pickle.dumps(stored))
    _, indices = jax_dsa.indexer_top_k(*inputs.exact_indexer((1,), (6,)), 3, candidates=loaded)
    assert loaded.origins is None and indices.tolist() == [[2, 3, -1]]


def test_on_a_gpu_origins_go_to_the_triton_scorer():
    pytest.importorskip("jax_triton")

    def select(operands, ends):
        candidates = Candidates(np.zeros((2, 1, 4), np.int32), 8, origins=ends - 9)
        return jax_dsa.indexer_top_k(*operands, 16, ends=ends, candidates=candidates)

    targets = programs.gpu_targets(select, operands_of("fp8", 64, (2, 1)), np.ones((2, 1), int))
    assert programs.TRITON_TARGET in targets and "jax_dsa_decode_v1" not in targets


def test_wrong_origins_are_named():
    operands = inputs.exact_indexer((2, 3), (6,))
    with pytest.raises(ValueError, match=r"origins must .*\(2, 3\).*got \(2,\)"):
        jax_dsa.indexer_candidates(*operands, 1, origins=np.zeros(2, int))
    with pytest.raises(TypeError, match=r"candidates\.origins must hold integers, got float32"):
        candidates = Candidates(np.zeros((2, 3, 1), int), 2, origins=0.5)
        jax_dsa.indexer_top_k(*operands, 1, candidates=candidates)
