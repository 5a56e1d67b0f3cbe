"""The reference's matmuls for the sparse loss. See `sparse.Matmuls`."""

import jax
import jax.numpy as jnp

from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import masked_softmax, relu
from jax_dsa._formats.slots import Arrays, Slots
from jax_dsa._ops.attention.matmuls import dots, scatter, weighted_sum
from jax_dsa._ops.attention.matmuls import slot_bytes as slot_bytes
from jax_dsa._ops.indexer.reference import head_sum

SLOT_MULTIPLE = 1


def weight_bytes(has_lse: bool) -> int:
    del has_lse
    return 8


def d_dots_bytes(table: jax.Array, is_returned: bool) -> Dim:
    del table, is_returned
    return 4


def attention(
    q: jax.Array, keys: jax.Array, slots: Slots, lse: jax.Array | None, scale: float
) -> jax.Array:
    logits = dots(q, keys, slots) * scale
    if lse is None:
        return masked_softmax(logits, slots.has_key[:, None, None])[0].sum((1, 2))
    return jnp.exp(logits - lse[..., None]).sum((1, 2))


def scores(q: jax.Array, weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    return head_sum(dots(q, table, slots), weights)[:, 0]


def score_gradients(
    q: jax.Array,
    weights: jax.Array,
    table: jax.Array,
    slots: Slots,
    d_scores: jax.Array,
    *,
    total: jax.Array | None,
    return_d_dots: bool,
) -> Arrays:
    products, has_key = dots(q, table, slots), slots.has_key[:, None, None]
    d_scores = d_scores[:, None, None]
    d_dots = jnp.where(has_key, d_scores * weights[..., None] * jnp.heaviside(products, 0.0), 0)
    d_weights = jnp.where(has_key, d_scores * relu(products), 0).sum(-1)
    results = {
        "d_q": weighted_sum(d_dots, table, slots),
        "d_weights": d_weights.astype(weights.dtype),
    }
    if total is not None:
        results["total"] = scatter(total, slots, [(d_dots, q)])
    return results | {"d_dots": d_dots} if return_d_dots else results
