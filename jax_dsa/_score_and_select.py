"""Joins a scorer and a selector: they take turns on chunks of queries, in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._candidates import kept
from jax_dsa._chunks import Span, map_chunks
from jax_dsa._dims import ceil_div
from jax_dsa._pages import PagedKeys
from jax_dsa._row_op import Implementation, triton
from jax_dsa._xla import absent, top_k
from jax_dsa._xla import indexer as reference
from jax_dsa._xla.windows import inside

type Results = dict[str, jax.Array]


@dataclass(frozen=True)
class Stages:
    """The parts of one implementation on one platform.

    Attributes:
        scorer: Given the keys, the row operands and the budget, returns a `reference.ChunkScorer`.
        select: A `top_k` implementation.
        select_present: Runs `select` on the scorer's output so that no absent key is returned.
    """

    scorer: Callable[..., reference.ChunkScorer]
    select: Callable[..., Results]
    select_present: Callable[..., Results]


def joined(
    run: Callable[..., Results], scorer: Implementation, selector: Implementation
) -> Implementation:
    """`run` on these stages, under the selector's name. On a CPU, the reference always scores."""

    def load(platform: str) -> Callable[..., Results]:
        select = partial(selector.load(platform), index_dtype=np.dtype(np.int32))
        if scorer.name == "xla" or platform == "cpu":
            return partial(run, Stages(reference.chunk_scorer, select, absent.select_present))
        return partial(run, Stages(scorer.load(platform), select, select_present_on_gpu))

    return Implementation(selector.name, load)


def select_present_on_gpu(*arguments: Any, **keywords: Any) -> Results:
    """Loaded late, so that the native kernels need no Triton where no key can be absent."""
    return triton("absent.select_present").load("cuda")(*arguments, **keywords)


def best_keys(
    stages: Stages,
    *,
    keys: Any,
    k: int,
    order: str,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Results:
    scorer = stages.scorer(keys, rows, memory_budget)
    select = partial(stages.select, k=k)

    def select_chunk(chunk: dict[str, Any], entries: Span) -> Results:
        choice = {"offsets": chunk.pop("offsets"), "order": order, "wanted": wanted}
        choice |= {"starts": chunk["starts"], "ends": chunk["ends"]}
        scores, candidates = scorer.score(entries, **chunk), chunk["candidates"]
        if isinstance(keys, PagedKeys) or candidates:
            results = stages.select_present(
                select, scores, keys, entries, candidates=candidates, **choice
            )
        else:
            results = select(scores=scores, **choice)
        return {name: results[name] for name in wanted}

    return map_chunks(select_chunk, rows, scorer.row_bytes + _slot_bytes(k), scorer.budget)


def best_blocks(
    stages: Stages,
    *,
    keys: Any,
    k: int,
    block_size: int,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Results:
    del wanted  # There is one result.
    scorer, positions = stages.scorer(keys, rows, memory_budget), keys.shape[1]
    blocks = ceil_div(positions, block_size)

    def select_chunk(chunk: dict[str, Any], entries: Span) -> Results:
        scores = scorer.score(entries, **chunk)
        end = jnp.full(scores.shape[:2], positions, jnp.int32)
        end = end if chunk["ends"] is None else jnp.clip(chunk["ends"], 0, end)
        start = (
            jnp.zeros_like(end) if chunk["starts"] is None else jnp.clip(chunk["starts"], 0, end)
        )
        newest = jnp.where(start < end, (end - 1) // block_size, -1)
        best = _block_maxima(scores, start, end, block_size)
        best = jnp.where(jnp.arange(blocks, dtype=jnp.int32) == newest[..., None], jnp.inf, best)
        results = stages.select(
            scores=best,
            starts=start // block_size,
            ends=newest + 1,
            offsets=None,
            k=k,
            order="index",
            wanted=frozenset({"scores", "indices"}),
        )
        return {"blocks": kept(results["indices"], results["scores"] != -jnp.inf)}

    row_bytes = scorer.row_bytes + 4 * blocks + _slot_bytes(k)
    return map_chunks(select_chunk, rows, row_bytes, scorer.budget)


def _block_maxima(scores: jax.Array, start: jax.Array, end: jax.Array, size: int) -> jax.Array:
    """The best score that each block has in the window. Ranks keep NaNs and denormals intact."""
    *rows, positions = scores.shape
    blocks = ceil_div(positions, size)
    scores = jnp.pad(scores, [(0, 0), (0, 0), (0, blocks * size - positions)])
    scores = jnp.where(
        inside(jnp.arange(blocks * size, dtype=jnp.int32), start, end), scores, -np.inf
    )
    rank = top_k.ranks(scores).reshape(*rows, blocks, size).max(-1)
    return jnp.where(rank < 0, -rank | np.iinfo(np.int32).min, rank).view(jnp.float32)


def _slot_bytes(k: int) -> int:
    """What a selector needs for one row, beside the scores."""
    return 24 * max(k, 512)
