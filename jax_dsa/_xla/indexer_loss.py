"""The KL divergence from attention to the indexer, and its gradients.

The target is the mean of the heads' softmaxes. The slope of the loss in a key's score is the
indexer's softmax less the target.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._chunks import Span, add, chunk_sizes, even_size, for_each_span, map_chunks, take
from jax_dsa._dims import Dim
from jax_dsa._slots import Arrays, Slots, for_each_chunk, merge_batch, padded
from jax_dsa._xla import gathered
from jax_dsa._xla.gathered import masked_softmax
from jax_dsa._xla.indexer import tile_gradients
from jax_dsa._xla.windows import inside

_TILE_KEYS = 1024


def sparse_loss(
    products: ModuleType,
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    indices: jax.Array,
    scale: float,
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    del deterministic

    def compare(slots: Slots, totals: Arrays, q: Any, index_q: Any, weights: Any) -> Any:
        target = products.mean_softmax(q, merge_batch(keys), slots, scale)
        index_table = merge_batch(index_keys)[:, None]
        scores = products.scores(index_q[:, None], weights[:, None], index_table, slots)
        softmax, lse = masked_softmax(scores, slots.has_key)
        results = {
            "loss": _divergence(target, scores - lse[:, None], slots.has_key),
            "slopes": (softmax - target)[:, : indices.shape[-1]],
        }
        return {name: results[name] for name in wanted}, totals

    heads = rows["q"].shape[2] * rows["q"].shape[3] + rows["index_q"].shape[2]
    slot_bytes = products.slot_bytes(keys) + products.slot_bytes(index_keys[:, :, None])
    slot_bytes += products.SOFTMAX_BYTES * heads + 16  # And its key, score, target and slope.
    slots = padded(indices, products.SLOT_MULTIPLE)
    return for_each_chunk(
        compare,
        slots,
        rows,
        keys=keys.shape[1],
        sums={},
        row_bytes=slots.shape[-1] * slot_bytes + 4 * heads * keys.shape[-1],
        memory_budget=memory_budget,
    )


def sparse_loss_backward(
    products: ModuleType,
    *,
    index_q: jax.Array,
    index_keys: jax.Array,
    weights: jax.Array,
    indices: jax.Array,
    slopes: jax.Array,
    d_loss: jax.Array,
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **_: Any,
) -> Arrays:
    index_keys = index_keys[:, :, None]
    table = merge_batch(index_keys)

    def differentiate(slots: Slots, totals: Arrays, q: Any, weights: Any, d_scores: Any) -> Any:
        total = totals.get("d_index_keys")
        parts = products.score_gradients(
            q, weights, table, slots, d_scores, None if deterministic else total
        )
        if deterministic and total is not None:
            parts["total"] = gathered.ordered_scatter(total, slots, [(parts["d_dots"], q)])
        results = {"d_index_q": parts["d_q"][:, 0], "d_weights": parts["d_weights"][:, 0]}
        return (
            {name: x for name, x in results.items() if name in wanted},
            {name: parts["total"] for name in totals},
        )

    slots = padded(indices, products.SLOT_MULTIPLE)
    d_scores = padded(slopes * d_loss[..., None], products.SLOT_MULTIPLE)
    heads, channels = index_q.shape[2:]
    slot_bytes = 2 * (gathered if deterministic else products).slot_bytes(table) + 12
    skips_d_dots = products.FUSES_TOTAL and "d_index_keys" in wanted and not deterministic
    if not skips_d_dots:
        slot_bytes += 2 * heads * jnp.dtype(products.weight_dtype(table)).itemsize
    results = for_each_chunk(
        differentiate,
        slots,
        {"q": index_q[:, :, None], "weights": weights[:, :, None], "d_scores": d_scores},
        keys=index_keys.shape[1],
        sums={"d_index_keys": index_keys} if "d_index_keys" in wanted else {},
        row_bytes=slots.shape[-1] * slot_bytes + 8 * heads * channels,
        memory_budget=memory_budget,
    )
    return {name: x[:, :, 0] if name == "d_index_keys" else x for name, x in results.items()}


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
            return loss + _divergence(_target(logits, lse), scores - index_lse[..., None], visible)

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
    logits = gathered.einsum("btghd,bngd->btghn", chunk["q"], keys) * scale
    dots = gathered.einsum("bthd,bnd->bthn", chunk["index_q"], index_keys)
    scores = gathered.head_sum(dots, chunk["weights"])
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


def _divergence(target: jax.Array, log_softmax: jax.Array, mask: jax.Array) -> jax.Array:
    terms = target * (jnp.log(target) - log_softmax)
    return jnp.where(mask & (target != 0), terms, 0).sum(-1)
