"""Absent keys: those on no page, and those outside a query's candidates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._candidates import Candidates, block_at_first_place, kept, place_of, reach
from jax_dsa._chunks import Span, take
from jax_dsa._dims import Dim, ceil_div
from jax_dsa._pages import PagedKeys, pages_of
from jax_dsa._xla.top_k import add_offsets, take_chosen
from jax_dsa._xla.windows import inside


def is_present(
    keys: Any, entries: Span, candidates: Candidates | None, positions: jax.Array
) -> jax.Array:
    """Whether each of `positions[n]` holds a key for each query. It broadcasts to `[b, t, n]`."""
    present = jnp.ones((1, 1, *positions.shape), bool)
    if isinstance(keys, PagedKeys):
        pages, page_size, _ = keys.pool.shape
        page = pages_of(positions[None], take(keys.page_table, entries), page_size)
        present &= ((page >= 0) & (page < pages))[:, None]
    if candidates is not None:
        present &= is_candidate(candidates, positions, keys.shape[1])
    return present


def is_candidate(candidates: Candidates, positions: jax.Array, count: Dim) -> jax.Array:
    """Whether each of `positions[n]`, out of `count`, is a candidate of each query `[b, t]`."""
    blocks, size = candidates.blocks, candidates.block_size
    if candidates.origins is None:
        return _marked(blocks, ceil_div(count, size))[..., positions // size]
    origins = candidates.origins[..., None]
    # A difference that overflows is negative, and so marks nothing.
    places = jnp.where(blocks < 0, -1, blocks - block_at_first_place(origins, size))
    marks = _marked(places, ceil_div(count, size) + 1)
    is_marked = take_chosen(marks, place_of(positions, origins, size), False)
    return is_marked & inside(positions, *reach(candidates.origins))


def _marked(places: jax.Array, count: Dim) -> jax.Array:
    """`[b, t, count]`: true at each of `places[b, t, C]` that is in bounds."""
    marks = jnp.zeros((*places.shape[:2], count), bool)
    entry, row = (jax.lax.broadcasted_iota(jnp.int32, places.shape, axis) for axis in (0, 1))
    return marks.at[entry, row, places].set(True, mode="drop", wrap_negative_indices=False)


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
    allowed = is_present(keys, entries, candidates, columns) & inside(columns, starts, ends)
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
