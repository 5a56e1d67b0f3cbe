"""Attention over whole windows in plain JAX: an online softmax over tiles of queries by keys.

A tile of queries walks only the keys from its first window's start to its last one's end. A matmul
would spread a NaN through a weight of 0, so what the weights multiply is made finite first, and the
NaN is put back for the queries or keys that it belongs to.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, even_size, for_each_span, map_spans, put, rows_within, take
from jax_dsa._core.dims import Dim, as_int32, max_dim, min_dim
from jax_dsa._core.numerics import einsum
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa._formats.windows import clipped, inside
from jax_dsa._ops.attention.matmuls import add_rows, gather_rows
from jax_dsa._ops.attention.reference import head_terms, kept_from_sinks

_TILE_KEYS = 256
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

    def attend(chunk: Arrays, entries: Span) -> Arrays:
        q = _by_group(chunk["q"])

        def add_tile(carry: tuple[jax.Array, ...], key_rows: jax.Array, seen: jax.Array) -> Any:
            top, total, sums = carry
            keys, values = _tile(table, key_rows, value_dim)
            logits = jnp.where(seen, einsum("bgthd,bgnd->bgthn", q, keys) * scale, -jnp.inf)
            new_top = lax.stop_gradient(jnp.maximum(top, logits.max(-1)))
            weights, decay = jnp.exp(logits - new_top[..., None]), jnp.exp(top - new_top)
            sums = sums * decay[..., None] + einsum("bgthn,bgnv->bgthv", weights, _finite(values))
            sees_nan = (seen & _has_nan(values)[:, :, None, None]).any(-1, keepdims=True)
            return new_top, total * decay + weights.sum(-1), jnp.where(sees_nan, jnp.nan, sums)

        zeros = jnp.zeros((*q.shape[:-1], value_dim), jnp.float32)
        total = jnp.zeros(q.shape[:-1], jnp.float32)
        empty = total + jnp.finfo(jnp.float32).min, total, zeros
        top, total, sums = map(_by_group, _walk(table, entries, chunk, add_tile, empty))
        is_empty, total = total == 0, jnp.where(total == 0, 1, total)
        lse = jnp.where(is_empty, -jnp.inf, top + jnp.log(total))
        out = sums * (kept_from_sinks(lse, chunk["sinks"]) / total)[..., None]
        return {"out": out.astype(q.dtype), "lse": lse}

    return map_spans(attend, rows, _chunk_sizes(rows["q"], value_dim, memory_budget))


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
    def add_chunk(carry: tuple[Arrays, Arrays], entries: Span, queries: Span) -> Any:
        chunk = take(rows, entries, queries)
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
            d_keys = einsum("bgthn,bgthd->bngd", jnp.where(is_new, d_dots, 0), _finite(q))
            d_values = einsum("bgthn,bgthv->bngv", weights, _finite(d_out))
            if table.values is None:
                d_keys = d_keys.at[..., :value_dim].add(d_values)
            parts = {"d_keys": d_keys, "d_values": d_values}
            sums = {name: add_rows(total, key_rows, parts[name]) for name, total in sums.items()}
            return d_q + einsum("bgthn,bgnd->bgthd", d_dots, _finite(keys)), sums

        d_q, sums = _walk(
            table, entries, chunk, add_tile, (jnp.zeros(q.shape, jnp.float32), carry[1])
        )
        parts = {"d_q": _by_group(d_q).astype(q.dtype), "d_sinks": d_sinks}
        return put(carry[0], {name: parts[name] for name in carry[0]}, entries, queries), sums

    shape, sizes = rows["q"].shape[:2], _chunk_sizes(rows["q"], value_dim, memory_budget)
    if deterministic:  # Sequences that share a page would add to it in one scatter, in any order.
        sizes = min_dim(shape[0], 1), sizes[1]
    like = {"d_q": rows["q"], "d_sinks": rows["lse"]}
    results = {name: jnp.zeros_like(x) for name, x in like.items() if name in wanted}
    results, sums = for_each_span(shape, sizes, add_chunk, (results, table.zero_sums(wanted)))
    return results | table.gradients(sums)


def _walk[C](
    table: KeyTable,
    entries: Span,
    chunk: Arrays,
    add_tile: Callable[[C, jax.Array, jax.Array], C],
    carry: C,
) -> C:
    """Calls `add_tile` with each tile's rows `[b, n]`, and which are seen `[b, 1, t, 1, n]`."""
    if 0 in (*table.keys.shape[:2], table.positions):
        return carry
    starts, ends = clipped(chunk["starts"], chunk["ends"], table.positions)
    size = min_dim(table.positions, _TILE_KEYS)
    first = jnp.min(starts, 1, where=starts < ends, initial=jnp.iinfo(jnp.int32).max)
    length = jnp.max(ends - first[:, None], where=starts < ends, initial=0)

    def step(tile: jax.Array, carry: C) -> C:
        positions = first[:, None] + tile * as_int32(size) + jnp.arange(size, dtype=jnp.int32)
        key_rows = table.rows_of(entries, positions)
        seen = inside(positions[:, None], starts, ends) & (key_rows >= 0)[:, None]
        return add_tile(carry, key_rows, seen[:, None, :, None])

    return lax.fori_loop(jnp.int32(0), -(-length // as_int32(size)), step, carry)


def _tile(table: KeyTable, key_rows: jax.Array, value_dim: int) -> tuple[jax.Array, jax.Array]:
    """Keys and values `[b, G, n, D]`."""
    keys, values = jax.tree.map(lambda x: _by_group(gather_rows(x, key_rows)), table.rows)
    return keys, keys[..., :value_dim] if values is None else values


def _by_group(x: jax.Array) -> jax.Array:
    """Swaps the rows of `[b, rows, G, ...]` with the groups, which the matmuls take as a batch."""
    return x.swapaxes(1, 2)


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _has_nan(vectors: jax.Array) -> jax.Array:
    return ~jnp.isfinite(vectors).all(-1)


def _chunk_sizes(q: jax.Array, value_dim: int, budget: int) -> tuple[Dim, Dim]:
    """How many sequences, and queries of each, a tile takes. Each sequence has keys of its own."""
    entries, queries, groups, heads, channels = q.shape
    row_bytes = 16 * groups * heads * (_TILE_KEYS + channels + value_dim)
    key_bytes = 12 * groups * _TILE_KEYS * (channels + value_dim)
    size = even_size(queries, min_dim(rows_within(budget, row_bytes), _TILE_QUERIES))
    most = min_dim(
        rows_within(budget, size * row_bytes + key_bytes), _TILE_QUERIES // max_dim(size, 1)
    )
    return even_size(entries, most), size
