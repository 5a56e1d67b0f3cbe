"""Sparse attention in plain JAX, a chunk of queries at a time.

Queries are `[B, T, G, H, D]`: `H` heads for each of `G` groups of keys `[B, N, G, D]`. With no
`values`, those are the first `value_dim` channels of the keys.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.numerics import masked_softmax
from jax_dsa._formats.slots import Arrays, Slots, for_each_chunk, merge_batch
from jax_dsa._ops.attention import matmuls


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
        logits = matmuls.dots(q, merge_batch(keys), slots) * scale
        weights, lse = masked_softmax(logits, slots.has_key[:, None, None])
        weights *= kept_from_sinks(lse, sinks)[..., None]
        out = matmuls.weighted_sum(weights, merge_batch(keys if values is None else values), slots)
        return {"out": out[..., :value_dim], "lse": lse}, totals

    slot_bytes = 2 * matmuls.slot_bytes(keys) + 12 * q.shape[2] * q.shape[3]
    return for_each_chunk(
        attend,
        indices,
        {"q": q, "sinks": sinks},
        keys=keys.shape[1],
        sums={},
        row_bytes=indices.shape[-1] * slot_bytes + vector_bytes(q, value_dim),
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


def vector_bytes(q: jax.Array, value_dim: int) -> Any:
    return 2 * q.shape[2] * q.shape[3] * (q.shape[4] + value_dim) * q.dtype.itemsize
