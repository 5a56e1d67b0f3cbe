"""Sparse attention and its gradients, a chunk of queries at a time.

Queries are `[B, T, G, H, D]`: `H` heads for each of `G` groups of keys `[B, N, G, D]`. With no
`values`, those are the first `value_dim` channels of the keys.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._slots import Arrays, Slots, for_each_chunk, merge_batch, padded
from jax_dsa._xla import gathered


def attention(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    sinks: jax.Array | None,
    scale: float,
    value_dim: int,
    memory_budget: int,
    **_: Any,
) -> Arrays:
    def attend(slots: Slots, totals: Arrays, q: jax.Array, sinks: jax.Array | None) -> Any:
        logits = gathered.dots(q, merge_batch(keys), slots) * scale
        weights, lse = gathered.masked_softmax(logits, slots.has_key[:, None, None])
        weights *= kept_from_sinks(lse, sinks)[..., None]
        out = gathered.weighted_sum(weights, merge_batch(keys if values is None else values), slots)
        return {"out": out[..., :value_dim], "lse": lse}, totals

    slot_bytes = 2 * gathered.slot_bytes(keys) + 12 * q.shape[2] * q.shape[3]
    return for_each_chunk(
        attend,
        indices,
        {"q": q, "sinks": sinks},
        keys=keys.shape[1],
        sums={},
        row_bytes=indices.shape[-1] * slot_bytes + _vector_bytes(q, value_dim),
        memory_budget=memory_budget,
    )


def attention_backward(
    products: ModuleType,
    *,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    scale: float,
    value_dim: int,
    deterministic: bool,
    memory_budget: int,
    wanted: frozenset[str],
    **rows: Any,
) -> Arrays:
    """The gradients, from the `products` of `gathered` or from their kernels."""
    key_table, value_table = jax.tree.map(merge_batch, (keys, values))
    scatter = gathered.ordered_scatter if deterministic else products.scatter

    def differentiate(
        slots: Slots,
        totals: Arrays,
        *,
        q: jax.Array,
        sinks: jax.Array | None,
        out: jax.Array,
        lse: jax.Array,
        d_out: jax.Array,
        d_lse: jax.Array,
    ) -> tuple[Arrays, Arrays]:
        kept, d_common, d_sinks = head_terms(sinks, out, lse, d_out, d_lse)
        weights, d_dots = products.softmax_gradients(
            q=q,
            keys=key_table,
            values=value_table,
            slots=slots,
            d_out=d_out,
            lse=lse,
            kept=kept,
            d_common=d_common,
            scale=scale,
        )
        terms = {"d_keys": [(d_dots, q)], "d_values": [(weights, d_out)]}
        if values is None:
            terms["d_keys"] += terms["d_values"]
        results = {"d_q": products.weighted_sum(d_dots, key_table, slots), "d_sinks": d_sinks}
        return (
            {name: x for name, x in results.items() if name in wanted},
            {name: scatter(total, slots, terms[name]) for name, total in totals.items()},
        )

    q, indices = rows["q"], padded(indices, products.SLOT_MULTIPLE)
    weight_bytes = q.shape[2] * q.shape[3] * jnp.dtype(products.weight_dtype(keys)).itemsize
    gather_bytes = (gathered if deterministic else products).slot_bytes(keys)
    shared: dict[str, Any] = {"d_keys": keys, "d_values": values}
    return for_each_chunk(
        differentiate,
        indices,
        rows,
        keys=keys.shape[1],
        sums={name: x for name, x in shared.items() if name in wanted},
        row_bytes=indices.shape[-1] * (2 * weight_bytes + 2 * gather_bytes + 8)
        + _vector_bytes(q, value_dim),
        memory_budget=memory_budget,
    )


def head_terms(
    sinks: jax.Array | None, out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each head: its keys' share, the gradient common to their weights, and its sink's."""
    kept = kept_from_sinks(lse, sinks)
    d_log_out = jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=-1)
    return kept, d_lse - kept * d_log_out, jnp.where(lse == -jnp.inf, 0, (kept - 1) * d_log_out)


def kept_from_sinks(lse: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """The share of the softmax that goes to keys."""
    if sinks is None:
        return jnp.ones_like(lse)
    return jax.nn.sigmoid(jnp.where(lse == -jnp.inf, 0, lse) - sinks)


def _vector_bytes(q: jax.Array, value_dim: int) -> Any:
    return 2 * q.shape[2] * q.shape[3] * (q.shape[4] + value_dim) * q.dtype.itemsize
