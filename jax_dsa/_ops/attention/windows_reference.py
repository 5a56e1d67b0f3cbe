"""Attention over whole windows in plain JAX: an online softmax over tiles of queries by keys.

A matmul would spread a NaN through a weight of 0, so what the weights multiply is made finite
first, and the NaN is put back for the queries or keys that it belongs to.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, put
from jax_dsa._core.dims import min_dim
from jax_dsa._core.numerics import einsum, finite
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa._formats.window_walk import Chunk, Stretch, Walk, chunk_sizes, part_size
from jax_dsa._formats.windows import inside
from jax_dsa._ops.attention.matmuls import add_rows, gather_rows
from jax_dsa._ops.attention.reference import head_terms, kept_from_sinks

_TILE_QUERIES = 256  # More would walk more keys that only some of them see.


def attention(
    *,
    table: KeyTable,
    scale: float,
    value_dim: int,
    memory_budget: int,
    deterministic: bool,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del deterministic, wanted
    walk = _plan(table, rows["q"], value_dim, memory_budget)

    def attend(chunk: Chunk, entries: Span) -> Arrays:
        q = _by_group(chunk["q"])

        def add_tile(carry: tuple[jax.Array, ...], key_rows: jax.Array, seen: jax.Array) -> Any:
            top, total, sums = carry
            keys, values = _tile(table, key_rows, value_dim)
            logits = jnp.where(seen, einsum("bgthd,bgnd->bgthn", q, keys) * scale, -jnp.inf)
            new_top = lax.stop_gradient(jnp.maximum(top, logits.max(-1)))
            weights, decay = jnp.exp(logits - new_top[..., None]), jnp.exp(top - new_top)
            sums = sums * decay[..., None] + einsum("bgthn,bgnv->bgthv", weights, finite(values))
            sees_nan = (seen & _has_nan(values)[:, :, None, None]).any(-1, keepdims=True)
            return new_top, total * decay + weights.sum(-1), jnp.where(sees_nan, jnp.nan, sums)

        zeros = jnp.zeros((*q.shape[:-1], value_dim), jnp.float32)
        total = jnp.zeros(q.shape[:-1], jnp.float32)
        empty = total + jnp.finfo(jnp.float32).min, total, zeros
        walked = _for_each_tile(walk, table, entries, chunk, add_tile, empty)
        top, total, sums = map(_by_group, walked)
        is_empty, total = total == 0, jnp.where(total == 0, 1, total)
        lse = jnp.where(is_empty, -jnp.inf, top + jnp.log(total))
        out = sums * (kept_from_sinks(lse, chunk["sinks"]) / total)[..., None]
        return {"out": out.astype(q.dtype), "lse": lse}

    *heads, _ = rows["q"].shape
    out = jax.ShapeDtypeStruct((*heads, value_dim), rows["q"].dtype)
    return walk.map(attend, rows, {"out": out, "lse": jax.ShapeDtypeStruct(heads, jnp.float32)})


def backward(
    *,
    table: KeyTable,
    scale: float,
    value_dim: int,
    memory_budget: int,
    deterministic: bool,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    walk = _plan(table, rows["q"], value_dim, memory_budget)
    if deterministic:  # Sequences that share a page would add to it in one scatter, in any order.
        walk = replace(walk, sizes=(min_dim(walk.sizes[0], 1), walk.sizes[1]))

    def add_chunk(carry: tuple[Arrays, Arrays], chunk: Chunk, entries: Span, queries: Span) -> Any:
        terms = (chunk[name] for name in ("sinks", "out", "lse", "d_out", "d_lse"))
        kept, d_common, d_sinks = head_terms(*terms)
        kept = jnp.where(_has_nan(chunk["d_out"]), jnp.nan, kept)
        lse, kept, d_common = (_by_group(x)[..., None] for x in (chunk["lse"], kept, d_common))
        q, d_out = _by_group(chunk["q"]), _by_group(chunk["d_out"])
        is_new = (entries.is_new[:, None] & queries.is_new)[:, None, :, None, None]

        def add_tile(carry: tuple[jax.Array, Arrays], key_rows: jax.Array, seen: jax.Array) -> Any:
            d_q, sums = carry
            keys, values = _tile(table, key_rows, value_dim)
            softmax = jnp.exp(einsum("bgthd,bgnd->bgthn", q, keys) * scale - lse)
            d_weights = einsum("bgthv,bgnv->bgthn", d_out, values)
            d_dots = jnp.where(seen, scale * softmax * (kept * d_weights + d_common), 0)
            weights = jnp.where(seen & is_new, kept * softmax, 0)
            d_keys = einsum("bgthn,bgthd->bngd", jnp.where(is_new, d_dots, 0), finite(q))
            d_values = einsum("bgthn,bgthv->bngv", weights, finite(d_out))
            if table.values is None:
                d_keys = d_keys.at[..., :value_dim].add(d_values)
            parts = {"d_keys": d_keys, "d_values": d_values}
            sums = {name: add_rows(total, key_rows, parts[name]) for name, total in sums.items()}
            return d_q + einsum("bgthn,bgnd->bgthd", d_dots, finite(keys)), sums

        d_q, sums = _for_each_tile(
            walk, table, entries, chunk, add_tile, (jnp.zeros(q.shape, jnp.float32), carry[1])
        )
        parts = {"d_q": _by_group(d_q).astype(q.dtype), "d_sinks": d_sinks}
        return put(carry[0], {name: parts[name] for name in carry[0]}, entries, queries), sums

    like = {"d_q": rows["q"], "d_sinks": rows["lse"]}
    results = {name: jnp.zeros_like(x) for name, x in like.items() if name in wanted}
    results, sums = walk.for_each_chunk(add_chunk, rows, (results, table.zero_sums(wanted)))
    return results | table.gradients(sums)


def _for_each_tile[C](
    walk: Walk,
    table: KeyTable,
    entries: Span,
    chunk: Chunk,
    add_tile: Callable[[C, jax.Array, jax.Array], C],
    carry: C,
) -> C:
    """Calls `add_tile` with each tile's rows `[b, n]`, and which are seen `[b, 1, t, 1, n]`."""
    if 0 in (*table.keys.shape[:2], table.positions):
        return carry

    def step(carry: C, tile: Stretch) -> C:
        key_rows = table.rows_of(entries, tile.positions)
        seen = inside(tile.positions[:, None], chunk["starts"], chunk["ends"])
        return add_tile(carry, key_rows, (seen & (key_rows >= 0)[:, None])[:, None, :, None])

    return walk.seen_by(chunk).for_each_part(walk.tile, step, carry)


def _tile(table: KeyTable, key_rows: jax.Array, value_dim: int) -> tuple[jax.Array, jax.Array]:
    """Keys and values `[b, G, n, D]`."""
    keys, values = jax.tree.map(lambda x: _by_group(gather_rows(x, key_rows)), table.rows)
    return keys, keys[..., :value_dim] if values is None else values


def _by_group(x: jax.Array) -> jax.Array:
    """Swaps the rows of `[b, rows, G, ...]` with the groups, which the matmuls take as a batch."""
    return x.swapaxes(1, 2)


def _has_nan(vectors: jax.Array) -> jax.Array:
    return ~jnp.isfinite(vectors).all(-1)


def _plan(table: KeyTable, q: jax.Array, value_dim: int, budget: int) -> Walk:
    entries, queries, groups, heads, channels = q.shape
    tile = part_size(table.positions)
    row_bytes = 16 * groups * heads * (tile + channels + value_dim)
    key_bytes = 12 * groups * tile * (channels + value_dim)
    sizes = chunk_sizes((entries, queries), _TILE_QUERIES, row_bytes, key_bytes, budget)
    return Walk(table.positions, heads, sizes)
