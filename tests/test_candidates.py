"""DeepSeek-V4.1's two levels: the best blocks of keys, then the best keys inside those."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import export
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import Candidates, PagedKeys
from tests import inputs, oracle
from tests.paging import assert_selects, expected_scores, paged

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
@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_both_levels_export_over_pages(implementation, format):
    def select(q, keys, weights, ends, implementation=implementation):
        options = {"ends": ends, "implementation": implementation}
        candidates = jax_dsa.indexer_candidates(q, keys, weights, 4, **options)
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
