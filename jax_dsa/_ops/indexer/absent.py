"""Absent keys: those on no page, and those outside a query's candidates."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, take
from jax_dsa._core.numerics import add_offsets, take_chosen
from jax_dsa._formats.candidates import Candidates, is_candidate, kept
from jax_dsa._formats.pages import PagedKeys, pages_of
from jax_dsa._formats.windows import inside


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
