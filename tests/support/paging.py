"""Pages and candidates in NumPy: inputs, and the answers that the rules give for them."""

import jax
import numpy as np
from numpy.testing import assert_array_equal

from jax_dsa import PagedKeys
from tests.support import oracle


def paged(keys, page_size, absent=0.0, seed=0):
    """Scatters `keys[B, N, D]` over a pool whose first and last pages are NaN and unused."""
    rng = np.random.default_rng(seed)
    batch, count, _ = keys.shape
    pages = batch * count // page_size
    table = 1 + rng.permutation(pages).reshape(batch, -1)

    def scattered(x):
        pool = np.empty((pages + 2, page_size, x.shape[2]), x.dtype)
        pool.view(np.uint8)[:] = 255
        pool[table.ravel()] = np.asarray(x).reshape(pages, page_size, -1)
        return pool

    pool = jax.tree.map(scattered, keys)
    no_page = rng.choice([-1, -(2**31), pages + 2, 2**31 - 1], table.shape)
    table = np.where(rng.random(table.shape) < absent, no_page, table)
    return PagedKeys(pool, table.astype(np.int32))


def block_of(positions, origins, size):
    """The block of each position for each row, or -1."""
    distance = positions - np.asarray(0 if origins is None else origins, np.int64)[..., None]
    return np.where((distance >= 0) & (distance < 2**31), distance // size, -1)


def expected_scores(q, keys, weights, *, starts=0, ends=2**31, candidates=None):
    """float32 scores, and which of them belong to a key that may be chosen."""
    positions = np.arange(keys.shape[-2])
    allowed = (positions >= np.asarray(starts)[..., None]) & (
        positions < np.asarray(ends)[..., None]
    )
    if isinstance(keys, PagedKeys):
        pages, page_size, _ = keys.pool.shape
        page = np.asarray(keys.page_table)[..., positions // page_size]
        allowed = allowed & ((page >= 0) & (page < pages))[..., None, :]
        keys = oracle.as_float64(keys.pool)[page.clip(0, pages - 1), positions % page_size]
    if candidates is not None:
        blocks = np.asarray(candidates.blocks)[..., None]
        block = block_of(positions, candidates.origins, candidates.block_size)[..., None, :]
        allowed = allowed & ((blocks == block) & (block >= 0)).any(-2)
    scores = np.where(allowed, oracle.indexer_scores(q, keys, weights), -np.inf)
    return scores.astype(np.float32), np.broadcast_to(allowed, scores.shape)


def assert_selects(select, operands, k, *, order, offsets=0, **visible):
    """The operands' scores are exact, so the oracle's choice is the only right one."""
    scores, allowed = expected_scores(*operands, **visible)
    values, indices = map(np.asarray, select(*operands, k, order=order, offsets=offsets, **visible))
    for row in np.ndindex(scores.shape[:-1]):
        (positions,) = np.nonzero(allowed[row])
        positions = positions + np.broadcast_to(offsets, scores.shape[:-1])[row]
        best, chosen = oracle.top_k(scores[row][allowed[row]], k, order=order)
        assert_array_equal(indices[row], np.append(positions, -1)[chosen], f"row {row}")
        assert_array_equal(values[row], best, f"row {row}")
