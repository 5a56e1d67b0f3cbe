"""Absent keys: those on no page, and those outside a query's candidates."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, take
from jax_dsa._core.numerics import add_offsets, take_chosen
from jax_dsa._formats.candidates import Candidates, is_candidate, kept
from jax_dsa._formats.pages import PagedKeys, pages_of
from jax_dsa._formats.window_walk import Stretch
from jax_dsa._formats.windows import inside


def paged(keys: Any, entries: Span) -> PagedKeys:
    """The keys of those sequences. A dense sequence counts as one large page."""
    if isinstance(keys, PagedKeys):
        return PagedKeys(keys.pool, take(keys.page_table, entries))
    return PagedKeys(keys, entries.positions[:, None])


def is_seen(keys: PagedKeys, chunk: Mapping[str, Any], stretch: Stretch) -> jax.Array:
    """`[b, t, n]`: whether each position holds a key for each query, inside its window."""
    pages, page_size, _ = keys.pool.shape
    page = pages_of(stretch.positions, keys.page_table, page_size)
    seen = inside(stretch.positions[:, None], chunk["starts"], chunk["ends"])
    seen &= ((page >= 0) & (page < pages))[:, None]
    if candidates := chunk["candidates"]:
        columns = jnp.arange(stretch.most, dtype=jnp.int32)
        seen &= is_candidate(_counted_from(stretch.first, candidates), columns, stretch.most)
    return seen


def _counted_from(first: jax.Array, candidates: Candidates) -> Candidates:
    """The same keys, if each sequence's position `first[b]` is called 0."""
    first = jnp.broadcast_to(first[:, None], candidates.blocks.shape[:2])
    origins = 0 if candidates.origins is None else candidates.origins
    return replace(
        candidates, origins=jnp.maximum(origins, first + jnp.iinfo(jnp.int32).min) - first
    )


def select_present(
    select: Callable[..., dict[str, jax.Array]],
    scores: jax.Array,
    keys: Any,
    entries: Span,
    *,
    candidates: Candidates | None,
    starts: jax.Array | None,
    ends: jax.Array | None,
    offsets: jax.Array | None,
    order: str,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Moves the keys that may be chosen to the front of each row, and selects among those."""
    if scores.shape[2] == 0:
        return select(
            scores=scores, starts=None, ends=None, offsets=None, order=order, wanted=wanted
        )
    columns = jnp.arange(scores.shape[2], dtype=jnp.int32)
    rows = {"starts": starts, "ends": ends, "candidates": candidates}
    allowed = is_seen(paged(keys, entries), rows, Stretch.whole(entries.size, scores.shape[2]))
    allowed = jnp.broadcast_to(allowed, scores.shape)
    sources = kept(jnp.broadcast_to(columns, scores.shape), allowed)
    results = select(
        scores=take_chosen(scores, sources, 0),
        starts=None,
        ends=allowed.sum(-1, jnp.int32),
        offsets=None,
        order=order,
        wanted=wanted | {"indices"},
    )
    return results | {"indices": add_offsets(take_chosen(sources, results["indices"], -1), offsets)}
