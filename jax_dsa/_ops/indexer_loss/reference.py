"""The dense loss and its gradients in plain JAX, one tile of queries by keys at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, add, even_size, for_each_span, map_spans, rows_within, take
from jax_dsa._core.dims import Dim, as_int32, max_dim, min_dim
from jax_dsa._core.numerics import einsum, masked_softmax
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa._formats.windows import clipped, inside
from jax_dsa._ops.attention import windows_reference
from jax_dsa._ops.indexer.reference import head_sum, tile_gradients

_TILE_KEYS = 256
_TILE_QUERIES = 256  # More would walk more keys that only some of them see.

type Tile = tuple[jax.Array, jax.Array, jax.Array]


def window_lse(*, keys: jax.Array, **call: Any) -> Arrays:
    return windows_reference.attention(
        table=KeyTable(keys, None), value_dim=0, sinks=None, deterministic=False, **call
    )


def dense_loss(
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    scale: float,
    split_over: tuple[str, ...],
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del deterministic, wanted

    def compare(chunk: Arrays, entries: Span) -> Arrays:
        walk = _walker(chunk, entries, keys, index_keys, scale, split_over)
        total, index_lse, log_ratios = _sums(walk, chunk["ends"].shape)
        return {"loss": jnp.where(total == 0, 0, log_ratios / total - jnp.log(total) + index_lse)}

    return map_spans(compare, rows, _chunk_sizes(rows, memory_budget))


def dense_loss_backward(
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    scale: float,
    split_over: tuple[str, ...],
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del deterministic

    def add_chunk(gradients: Arrays, entries: Span, queries: Span) -> Arrays:
        chunk = take(rows, entries, queries)
        walk = _walker(chunk, entries, keys, index_keys, scale, split_over)
        total, index_lse, _ = (x[..., None] for x in _sums(walk, chunk["ends"].shape))
        counts = entries.is_new[:, None, None] & queries.is_new[:, None] & (total != 0)

        def add_tile(gradients: Arrays, columns: Span, tile: Tile) -> Arrays:
            attention, scores, visible = tile
            slopes = jnp.exp(scores - index_lse) - attention / total
            parts = tile_gradients(
                chunk["index_q"],
                take(index_keys, entries, columns),
                chunk["weights"],
                slopes * chunk["d_loss"][..., None],
                visible & counts,
            )
            places = {
                "d_index_q": (parts["d_q"], entries, queries),
                "d_index_keys": (parts["d_keys"], entries, columns),
                "d_weights": (parts["d_weights"], entries, queries),
            }
            return {name: add(x, *places[name]) for name, x in gradients.items()}

        return walk(add_tile, gradients)

    primals = {f"d_{name}": x for name, x in (rows | {"index_keys": index_keys}).items()}
    gradients = {name: jnp.zeros(primals[name].shape, jnp.float32) for name in wanted}
    sizes = _chunk_sizes(rows, memory_budget)
    gradients = for_each_span(rows["ends"].shape, sizes, add_chunk, gradients)
    return {name: x.astype(primals[name].dtype) for name, x in gradients.items()}


def _walker(
    chunk: Arrays,
    entries: Span,
    keys: jax.Array,
    index_keys: jax.Array,
    scale: float,
    split_over: tuple[str, ...],
) -> Callable[..., Any]:
    """Returns a loop that runs `carry = body(carry, columns, tile)` over the keys in the windows.

    A tile is the keys' attention, their scores and whether they are visible, each `[b, t, n]`.
    """

    def tile(columns: Span) -> Tile:
        key_tile, index_tile = take((keys, index_keys), entries, columns)
        logits = einsum("btghd,bngd->btghn", chunk["q"], key_tile) * scale
        attention = lax.psum(jnp.exp(logits - chunk["lse"][..., None]).sum((2, 3)), split_over)
        scores = head_sum(einsum("bthd,bnd->bthn", chunk["index_q"], index_tile), chunk["weights"])
        visible = columns.is_new & inside(columns.positions, chunk["starts"], chunk["ends"])
        return jnp.where(visible, attention, 0), scores, visible

    def walk(body: Callable[[Any, Span, Tile], Any], carry: Any) -> Any:
        count = keys.shape[1]
        if count == 0:
            return carry
        size = min_dim(count, _TILE_KEYS)
        starts, ends = clipped(chunk["starts"], chunk["ends"], count)
        first = jnp.min(starts, where=starts < ends, initial=jnp.iinfo(jnp.int32).max)
        length = jnp.max(ends - first, where=starts < ends, initial=0)

        def step(index: jax.Array, carry: Any) -> Any:
            first_new = first + index * as_int32(size)
            columns = Span(jnp.minimum(first_new, as_int32(count - size)), size, first_new)
            return body(carry, columns, tile(columns))

        return lax.fori_loop(jnp.int32(0), -(-length // as_int32(size)), step, carry)

    return walk


def _sums(walk: Callable[..., Any], shape: tuple[Dim, ...]) -> Tile:
    """Each query's total attention, the log-sum-exp of its scores, and its attention's sum of
    `log(attention) - score`.
    """

    def add_tile(sums: Tile, _: Span, tile: Tile) -> Tile:
        (total, index_lse, log_ratios), (attention, scores, visible) = sums, tile
        both = jnp.stack([index_lse, masked_softmax(scores, visible)[1]], axis=-1)
        return (
            total + attention.sum(-1),
            masked_softmax(both, both != -jnp.inf)[1],
            log_ratios + divergence(attention, scores),
        )

    zeros = jnp.zeros(shape, jnp.float32)
    return walk(add_tile, (zeros, zeros - jnp.inf, zeros))


def _chunk_sizes(rows: Arrays, budget: int) -> tuple[Dim, Dim]:
    entries, queries, groups, heads, channels = rows["q"].shape
    row_bytes = 16 * (groups * heads + rows["index_q"].shape[2]) * (_TILE_KEYS + channels)
    most = min_dim(rows_within(budget, row_bytes), _TILE_QUERIES)
    size = even_size(queries, most)
    return even_size(entries, most // max_dim(size, 1)), size


def divergence(target: jax.Array, log_softmax: jax.Array) -> jax.Array:
    return jnp.where(target != 0, target * (jnp.log(target) - log_softmax), 0).sum(-1)
