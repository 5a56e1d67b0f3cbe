"""Attention over key sets in plain JAX: one online softmax that walks each set in turn.

A chunk of queries gathers a tile of keys for each query, and decodes only those. It stops at the
end of its longest window.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, map_chunks
from jax_dsa._core.dims import Dim, as_int32, min_dim
from jax_dsa._core.numerics import einsum
from jax_dsa._formats.key_sets import FoldedSet
from jax_dsa._formats.latent_formats import FORMATS, decode
from jax_dsa._formats.slots import Arrays, merge_batch
from jax_dsa._formats.windows import clipped, inside
from jax_dsa._ops.attention.matmuls import gather_rows
from jax_dsa._ops.attention.reference import kept_from_sinks

_TILE_SLOTS = 128

# Takes what is carried, a tile of keys `[b, t, n, D]`, and which of them exist `[b, t, 1, 1, n]`.
type AddTile[C] = Callable[[C, jax.Array, jax.Array], C]


def attention(
    *,
    q: jax.Array,
    sinks: jax.Array | None,
    sets: Sequence[FoldedSet],
    scale: float,
    value_dim: int,
    memory_budget: int,
    **_: Any,
) -> Arrays:
    def attend(walk: Callable[..., Any], q: jax.Array, sinks: jax.Array | None) -> Arrays:
        def add_tile(carry: tuple[jax.Array, ...], keys: jax.Array, has_key: jax.Array) -> Any:
            top, total, sums = carry
            logits = jnp.where(has_key, _dots(q, keys) * scale, -jnp.inf)
            new_top = lax.stop_gradient(jnp.maximum(top, logits.max(-1)))
            weights, decay = jnp.exp(logits - new_top[..., None]), jnp.exp(top - new_top)
            sums = sums * decay[..., None] + _weighted_sum(weights, keys[..., :value_dim])
            return new_top, total * decay + weights.sum(-1), sums

        total = jnp.zeros(q.shape[:-1], jnp.float32)
        sums = jnp.zeros((*total.shape, value_dim), jnp.float32)
        top, total, sums = walk(add_tile, (total + jnp.finfo(jnp.float32).min, total, sums))
        divisor = jnp.where(total == 0, 1, total)
        lse = jnp.where(total == 0, -jnp.inf, top + jnp.log(divisor))
        out = sums * (kept_from_sinks(lse, sinks) / divisor)[..., None]
        return {"out": out.astype(q.dtype), "lse": lse}

    return _map_queries(attend, sets, memory_budget, q=q, sinks=sinks)


def query_gradient(
    sets: Sequence[FoldedSet], *, scale: float, memory_budget: int, **rows: jax.Array
) -> jax.Array:
    """What the keys of `sets` add to the gradient of the queries, given the softmax's `lse`."""

    def differentiate(
        walk: Callable[..., jax.Array],
        q: jax.Array,
        d_out: jax.Array,
        lse: jax.Array,
        kept: jax.Array,
        d_common: jax.Array,
    ) -> jax.Array:
        def add_tile(d_q: jax.Array, keys: jax.Array, has_key: jax.Array) -> jax.Array:
            softmax = jnp.exp(_dots(q, keys) * scale - lse[..., None])
            d_weights = kept[..., None] * _dots(d_out, keys[..., : d_out.shape[-1]])
            d_logits = jnp.where(has_key, softmax * (d_weights + d_common[..., None]), 0)
            return d_q + _weighted_sum(scale * d_logits, keys)

        return walk(add_tile, jnp.zeros(q.shape, jnp.float32)).astype(q.dtype)

    return _map_queries(differentiate, sets, memory_budget, **rows)


def rows_named(
    keys: FoldedSet, entries: Span, positions: jax.Array, starts: Any, ends: Any
) -> jax.Array:
    """The rows of `keys.table` at `positions[b, t, n]`, and -1 where a query sees no key."""
    rows = keys.table.rows_of(entries, lax.collapse(positions, 1)).reshape(positions.shape)
    return jnp.where(inside(positions, starts, ends), rows, -1)


def _map_queries[R](
    f: Callable[..., R], sets: Sequence[FoldedSet], memory_budget: int, **rows: Any
) -> R:
    """Calls `f(walk, **chunk)`, where `walk(add_tile, carry)` visits all of the chunk's keys."""

    def run(chunk: Any, entries: Span) -> R:
        def walk[C](add_tile: AddTile[C], carry: C) -> C:
            for keys, chosen in zip(sets, chunk["chosen"], strict=True):
                carry = _walk(keys, entries, add_tile, carry, *chosen)
            return carry

        return f(walk, **chunk["rows"])

    heads, channels = rows["q"].shape[3:]
    row_bytes = 16 * (_TILE_SLOTS * (channels + heads) + heads * channels)
    row_bytes += sum(4 * each.most_slots for each in sets if each.indices is not None)
    chosen = [(each.indices, each.starts, each.ends) for each in sets]
    return map_chunks(run, {"rows": rows, "chosen": chosen}, row_bytes, memory_budget)


def _walk[C](
    keys: FoldedSet,
    entries: Span,
    add_tile: AddTile[C],
    carry: C,
    indices: jax.Array | None,
    starts: Any,
    ends: Any,
) -> C:
    if 0 in (*keys.values.shape[:2], keys.table.positions, keys.most_slots):
        return carry
    size: Dim = min_dim(keys.most_slots, _TILE_SLOTS)
    length = as_int32(keys.most_slots)
    if indices is None:
        starts, ends = clipped(starts, ends, keys.table.positions)
        length = jnp.max(ends - starts, initial=0)

    def step(tile: jax.Array, carry: C) -> C:
        slots = tile * as_int32(size) + jnp.arange(size, dtype=jnp.int32)
        if indices is None:
            positions = starts[..., None] + slots
        else:
            positions = jnp.take(indices, slots, axis=-1, mode="fill", fill_value=-1)
        rows = rows_named(keys, entries, positions, starts, ends)
        return add_tile(carry, _gathered(keys, rows), rows[:, :, None, None] >= 0)

    return lax.fori_loop(jnp.int32(0), -(-length // as_int32(size)), step, carry)


def _gathered(keys: FoldedSet, rows: jax.Array) -> jax.Array:
    """The keys at `rows`, and zeros for -1."""
    values, scales = jax.tree.map(
        lambda x: gather_rows(merge_batch(x), rows), (keys.values, keys.scales)
    )
    return values if keys.format is None else decode(values, scales, FORMATS[keys.format])


def _dots(vectors: jax.Array, keys: jax.Array) -> jax.Array:
    return einsum("btghd,btnd->btghn", vectors, keys)


def _weighted_sum(weights: jax.Array, keys: jax.Array) -> jax.Array:
    return einsum("btghn,btnd->btghd", weights, keys)
