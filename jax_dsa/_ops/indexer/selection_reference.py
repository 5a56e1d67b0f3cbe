"""The indexer's best keys and blocks in plain JAX.

A chunk of queries scores a stretch of its windows at a time, and keeps the best `k` so far. Those
go before the next stretch, so the lower position still wins a tie.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span
from jax_dsa._core.dims import Dim, as_int32, ceil_div
from jax_dsa._core.numerics import add_offsets, take_chosen
from jax_dsa._formats.candidates import block_at_first_place, place_of, reach
from jax_dsa._formats.pages import PagedKeys
from jax_dsa._formats.window_walk import Chunk, Stretch, Walk, part_size
from jax_dsa._ops.indexer.absent import is_seen, paged
from jax_dsa._ops.indexer.in_turns import block_maxima
from jax_dsa._ops.indexer.reference import KEYS_PER_SLOT, Keys, plan, score_stretch
from jax_dsa._ops.top_k.reference import OUTSIDE, best_columns, ranks


class _Entries(NamedTuple):
    """Keys or blocks `[b, t, n]`. One whose index is -1 cannot be chosen."""

    scores: jax.Array
    indices: jax.Array


def best_keys(
    *, keys: Keys, k: int, order: str, memory_budget: int, wanted: Any, **rows: Any
) -> dict[str, jax.Array]:
    del wanted  # XLA drops an unused result by itself.
    walk = plan(rows["q"], keys, memory_budget, k)

    def select(chunk: Chunk, entries: Span) -> _Entries:
        def offer(_: None, stretch: Stretch, scores: jax.Array, seen: jax.Array) -> Any:
            return None, _Entries(scores, jnp.where(seen, stretch.positions[:, None], -1))

        best = _best(walk, paged(keys, entries), chunk, k, offer, None)
        best = _by_index(best) if order == "index" else best
        return best._replace(indices=add_offsets(best.indices, chunk["offsets"]))

    return walk.map(select, rows, _unused(rows["q"], k))._asdict()


def best_blocks(
    *, keys: Keys, k: int, block_size: int, memory_budget: int, wanted: Any, **rows: Any
) -> dict[str, jax.Array]:
    del wanted
    walk, given_origins = plan(rows["q"], keys, memory_budget, k), rows["origins"]
    if given_origins is None:
        rows["origins"] = jnp.zeros(rows["q"].shape[:2], jnp.int32)
    else:
        first, last = reach(given_origins)
        rows["starts"] = first if rows["starts"] is None else jnp.maximum(rows["starts"], first)
        rows["ends"] = last if rows["ends"] is None else jnp.minimum(rows["ends"], last)

    def select(chunk: Chunk, entries: Span) -> jax.Array:
        def offer(head: jax.Array, stretch: Stretch, scores: jax.Array, seen: jax.Array) -> Any:
            return _blocks(chunk, block_size, stretch, jnp.where(seen, scores, -jnp.inf), head)

        head = _unused(chunk["q"], 1).scores
        best = _best(walk, paged(keys, entries), chunk, k, offer, head)
        return _by_index(best).indices

    blocks = walk.map(select, rows, _unused(rows["q"], k).indices)
    return {"blocks": blocks, "origins": rows["origins"]}


def _best[S](
    walk: Walk,
    keys: PagedKeys,
    chunk: Chunk,
    k: int,
    offer: Callable[[S, Stretch, jax.Array, jax.Array], tuple[S, _Entries]],
    state: S,
) -> _Entries:
    """The best `k` of what `offer(state, stretch, scores, seen)` makes of each stretch."""
    if 0 in (k, walk.positions):
        return _unused(chunk["q"], k)
    size = part_size(walk.positions, ceil_div(KEYS_PER_SLOT * k, walk.tile) * walk.tile)

    def add_stretch(carry: tuple[_Entries, S], stretch: Stretch) -> tuple[_Entries, S]:
        scores = score_stretch(keys, chunk, stretch, walk.tile, onto=stretch)
        state, new = offer(carry[1], stretch, scores, is_seen(keys, chunk, stretch))
        scores, indices = (jnp.concatenate(x, -1) for x in zip(carry[0], new, strict=True))
        chosen = best_columns(jnp.where(indices < 0, OUTSIDE, ranks(scores)), k)
        best = take_chosen(scores, chosen, -jnp.inf), take_chosen(indices, chosen, -1)
        return _Entries(*best), state

    seen = walk.seen_by(chunk)
    nothing = _unused(chunk["q"], 0 if seen.fits(size) else k)
    return seen.for_each_part(size, add_stretch, (nothing, state))[0]


def _blocks(
    chunk: Chunk, size: int, stretch: Stretch, scores: jax.Array, head: jax.Array
) -> tuple[jax.Array, _Entries]:
    """The best score so far of the block that outlasts a stretch, and the blocks that end in it.

    `head[b, t, 1]` is that first result for the stretch before.
    """
    first, width, origins = stretch.first[:, None], as_int32(stretch.most), chunk["origins"]
    start, end = chunk["starts"] - first, chunk["ends"] - first
    cuts = (origins % size - first) % size  # The origins, if `first` is called 0.
    best = block_maxima(scores, start, end, cuts, size)
    places = jnp.arange(best.shape[-1], dtype=jnp.int32)
    best = jnp.where((places == 0) & (ranks(head) > ranks(best)), head, best)

    newest, unfinished = (place_of(x, cuts, size)[..., None] for x in (end - 1, width))
    head = take_chosen(best, jnp.where(unfinished < best.shape[-1], unfinished, -1), -jnp.inf)
    ends_here = (jnp.maximum(start, 0) < end) & (end <= width)
    is_newest = ends_here[..., None] & (places == newest)
    is_offered = is_newest | ((places < unfinished) & (best != -jnp.inf) & (end > 0)[..., None])
    shift = place_of(first, origins, size) - place_of(jnp.int32(0), cuts, size)
    blocks = places + (shift + block_at_first_place(origins, size))[..., None]
    return head, _Entries(jnp.where(is_newest, jnp.inf, best), jnp.where(is_offered, blocks, -1))


def _by_index(best: _Entries) -> _Entries:
    indices, scores = lax.sort_key_val(best.indices.view(jnp.uint32), best.scores, is_stable=False)
    return _Entries(scores, indices.view(jnp.int32))  # -1 sorts last.


def _unused(q: Any, slots: Dim) -> _Entries:
    shape = (*q.shape[:2], slots)
    return _Entries(jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32))
