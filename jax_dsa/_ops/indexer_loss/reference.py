"""The dense loss and its gradients in plain JAX, one tile of queries by keys at a time."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, add, chunk_sizes, even_size, for_each_span, map_chunks, take
from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import einsum, masked_softmax
from jax_dsa._formats.slots import Arrays
from jax_dsa._formats.windows import inside
from jax_dsa._ops.indexer.reference import head_sum, tile_gradients

_TILE_KEYS = 1024


def dense_loss(
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    scale: float,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    """Walks the keys twice: for each softmax's log-sum-exp, and then for the divergence."""
    del wanted
    tiles = [keys.shape[1]], [even_size(keys.shape[1], _TILE_KEYS)]

    def compare(chunk: Arrays, entries: Span) -> Arrays:
        def tile(columns: Span) -> tuple[jax.Array, jax.Array, jax.Array]:
            return _dense_tile(chunk, *take((keys, index_keys), entries, columns), columns, scale)

        def add_lse(totals: tuple[jax.Array, jax.Array], columns: Span) -> Any:
            logits, scores, visible = tile(columns)
            return _with_lse(totals[0], logits, visible[:, :, None, None]), _with_lse(
                totals[1], scores, visible
            )

        def add_divergence(loss: jax.Array, columns: Span) -> jax.Array:
            logits, scores, visible = tile(columns)
            return loss + divergence(_target(logits, lse), scores - index_lse[..., None], visible)

        shape = chunk["q"].shape
        empty = tuple(jnp.full(shape[:rank], -jnp.inf, jnp.float32) for rank in (4, 2))
        lse, index_lse = for_each_span(*tiles, add_lse, empty)
        loss = for_each_span(*tiles, add_divergence, jnp.zeros(shape[:2], jnp.float32))
        return {"loss": loss, "lse": lse, "index_lse": index_lse}

    return map_chunks(compare, rows, _dense_row_bytes(rows, keys), memory_budget)


def dense_loss_backward(
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    scale: float,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    def add_tile(totals: Arrays, entries: Span, queries: Span, columns: Span) -> Arrays:
        chunk = take(rows, entries, queries)
        key_tile, index_tile = take((keys, index_keys), entries, columns)
        logits, scores, visible = _dense_tile(chunk, key_tile, index_tile, columns, scale)
        slopes = jnp.exp(scores - chunk["index_lse"][..., None]) - _target(logits, chunk["lse"])
        parts = tile_gradients(
            chunk["index_q"],
            index_tile,
            chunk["weights"],
            slopes * chunk["d_loss"][..., None],
            visible & entries.is_new[:, None, None] & queries.is_new[:, None],
        )
        places = {
            "d_index_q": (parts["d_q"], entries, queries),
            "d_index_keys": (parts["d_keys"], entries, columns),
            "d_weights": (parts["d_weights"], entries, queries),
        }
        return {name: add(total, *places[name]) for name, total in totals.items()}

    primals = {f"d_{name}": x for name, x in (rows | {"index_keys": index_keys}).items()}
    shape = (*rows["q"].shape[:2], keys.shape[1])
    sizes = chunk_sizes(shape[0], shape[1], _dense_row_bytes(rows, keys), memory_budget)
    totals = {name: jnp.zeros(primals[name].shape, jnp.float32) for name in wanted}
    totals = for_each_span(shape, (*sizes, even_size(shape[2], _TILE_KEYS)), add_tile, totals)
    return {name: total.astype(primals[name].dtype) for name, total in totals.items()}


def _dense_tile(
    chunk: Arrays, keys: jax.Array, index_keys: jax.Array, columns: Span, scale: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Attention's logits `[B, T, G, H, n]`, the indexer's scores `[B, T, n]`, and which count."""
    logits = einsum("btghd,bngd->btghn", chunk["q"], keys) * scale
    dots = einsum("bthd,bnd->bthn", chunk["index_q"], index_keys)
    scores = head_sum(dots, chunk["weights"])
    visible = columns.is_new & inside(columns.positions, chunk["starts"], chunk["ends"])
    return logits, scores, jnp.broadcast_to(visible, scores.shape)


def _dense_row_bytes(rows: Arrays, keys: jax.Array) -> Dim:
    heads = rows["q"].shape[2] * rows["q"].shape[3] + rows["index_q"].shape[2]
    return 16 * heads * (even_size(keys.shape[1], _TILE_KEYS) + keys.shape[-1])


def _with_lse(lse: jax.Array, logits: jax.Array, mask: jax.Array) -> jax.Array:
    both = jnp.stack([lse, masked_softmax(logits, mask)[1]], axis=-1)
    return masked_softmax(both, both != -jnp.inf)[1]


def _target(logits: jax.Array, lse: jax.Array) -> jax.Array:
    return jnp.exp(logits - lse[..., None]).mean((-3, -2))


def divergence(target: jax.Array, log_softmax: jax.Array, mask: jax.Array) -> jax.Array:
    terms = target * (jnp.log(target) - log_softmax)
    return jnp.where(mask & (target != 0), terms, 0).sum(-1)
