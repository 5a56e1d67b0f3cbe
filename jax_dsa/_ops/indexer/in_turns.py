"""Joins a scorer and a selector: they take turns on chunks of queries, in bounded memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.chunks import Span, map_chunks
from jax_dsa._core.dims import ceil_div
from jax_dsa._core.routes import Refusal, Route, Run, first_of, no_refusal
from jax_dsa._core.targets import Targets
from jax_dsa._formats.candidates import block_at_first_place, kept, place_of, reach
from jax_dsa._formats.pages import PagedKeys
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa._formats.windows import inside
from jax_dsa._ops.top_k.reference import ranks

type Results = dict[str, jax.Array]


@dataclass(frozen=True)
class Scorer:
    """One backend's scoring.

    Attributes:
        for_chunks: Takes the keys, the row operands and the memory budget.
        select_present: Runs a selector on these scores so that no absent key is returned.
        refusal: As a route's.
    """

    for_chunks: Callable[[Any, dict[str, Any], int], ChunkScorer]
    select_present: Callable[..., Results]
    refusal: Refusal = no_refusal


def keys_in_turns(name: str, targets: Targets, scorer: Scorer, selector: Route) -> Route:
    """A route of `indexer_top_k`. It counts as the selector's implementation."""
    return _joined(best_keys, name, targets, scorer, selector)


def blocks_in_turns(name: str, targets: Targets, scorer: Scorer, selector: Route) -> Route:
    """The same for `indexer_candidates`."""
    return _joined(_best_blocks, name, targets, scorer, selector)


def select_with(selector: Route, **call: Any) -> Results:
    return dict(selector.run(**call, index_dtype=np.dtype(np.int32)))


def _joined(run: Run, name: str, targets: Targets, scorer: Scorer, selector: Route) -> Route:
    refusal = first_of(scorer.refusal, selector.refusal)
    return Route(name, selector.implementation, targets, partial(run, scorer, selector), refusal)


def best_keys(
    scorer: Scorer,
    selector: Route,
    *,
    keys: Any,
    k: int,
    order: str,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Results:
    chunks = scorer.for_chunks(keys, rows, memory_budget)
    select = partial(select_with, selector, k=k)

    def select_chunk(chunk: dict[str, Any], entries: Span) -> Results:
        choice = {"offsets": chunk.pop("offsets"), "order": order, "wanted": wanted}
        choice |= {"starts": chunk["starts"], "ends": chunk["ends"]}
        scores, candidates = chunks.score(entries, **chunk), chunk["candidates"]
        if isinstance(keys, PagedKeys) or candidates:
            results = scorer.select_present(
                select, scores, keys, entries, candidates=candidates, **choice
            )
        else:
            results = select(scores=scores, **choice)
        return {name: results[name] for name in wanted}

    return map_chunks(select_chunk, rows, chunks.row_bytes + _slot_bytes(k), chunks.budget)


def _best_blocks(
    scorer: Scorer,
    selector: Route,
    *,
    keys: Any,
    k: int,
    block_size: int,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Results:
    chunks, positions = scorer.for_chunks(keys, rows, memory_budget), keys.shape[1]

    def select_chunk(chunk: dict[str, Any], entries: Span) -> Results:
        origins = chunk.pop("origins")
        scores = chunks.score(entries, **chunk)
        end = jnp.full(scores.shape[:2], positions, jnp.int32)
        end = end if chunk["ends"] is None else jnp.clip(chunk["ends"], 0, end)
        start = (
            jnp.zeros_like(end) if chunk["starts"] is None else jnp.clip(chunk["starts"], 0, end)
        )
        if origins is None:
            oldest, newest, offsets = start // block_size, (end - 1) // block_size, None
        else:
            first_in_reach, end_of_reach = reach(origins)
            end = jnp.minimum(end, end_of_reach)
            start = jnp.minimum(jnp.maximum(start, first_in_reach), end)
            oldest, newest = (place_of(x, origins, block_size) for x in (start, end - 1))
            offsets = block_at_first_place(origins, block_size)
        newest = jnp.where(start < end, newest, -1)
        best = block_maxima(scores, start, end, origins, block_size)
        places = jnp.arange(best.shape[-1], dtype=jnp.int32)
        chosen = select_with(
            selector,
            scores=jnp.where(places == newest[..., None], jnp.inf, best),
            starts=oldest,
            ends=newest + 1,
            offsets=offsets,
            k=k,
            order="index",
            wanted=frozenset({"scores", "indices"}),
        )
        blocks = kept(chosen["indices"], chosen["scores"] != -jnp.inf)
        return {name: x for name, x in [("blocks", blocks), ("origins", origins)] if name in wanted}

    maxima_bytes = (4 if rows["origins"] is None else 12) * ceil_div(positions, block_size)
    row_bytes = chunks.row_bytes + maxima_bytes + _slot_bytes(k)
    return map_chunks(select_chunk, rows, row_bytes, chunks.budget)


def block_maxima(
    scores: jax.Array, start: jax.Array, end: jax.Array, origins: jax.Array | None, size: int
) -> jax.Array:
    """The best score that each block has in the window. Ranks keep NaNs and denormals intact.

    With origins, the blocks lie at the places of `place_of`.
    """
    *rows, positions = scores.shape
    blocks = ceil_div(positions, size)
    scores = jnp.pad(scores, [(0, 0), (0, 0), (0, blocks * size - positions)])
    scores = jnp.where(
        inside(jnp.arange(blocks * size, dtype=jnp.int32), start, end), scores, -np.inf
    )
    rank = ranks(scores).reshape(*rows, blocks, size)
    rank = rank.max(-1) if origins is None else _straddling_maxima(rank, origins % size)
    return jnp.where(rank < 0, -rank | np.iinfo(np.int32).min, rank).view(jnp.float32)


def _straddling_maxima(rank: jax.Array, cuts: jax.Array) -> jax.Array:
    """Cuts each run of `rank[b, t, runs, size]` in two, and joins its tail to the next one's head.

    That spares a gather of all the scores.
    """
    lowest = ranks(jnp.float32(-np.inf))
    in_head = jnp.arange(rank.shape[-1], dtype=jnp.int32) < cuts[..., None, None]
    heads, tails = (jnp.where(part, rank, lowest).max(-1) for part in (in_head, ~in_head))
    return jnp.maximum(
        jnp.pad(heads, [(0, 0), (0, 0), (0, 1)], constant_values=lowest),
        jnp.pad(tails, [(0, 0), (0, 0), (1, 0)], constant_values=lowest),
    )


def _slot_bytes(k: int) -> int:
    """What a selector needs for one row, beside the scores."""
    return 24 * max(k, 512)
