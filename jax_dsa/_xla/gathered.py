"""Matrix products with the keys that each row's slots name.

Tables are `[M, G, D]`, vectors `[R, G, H, D]` and weights `[R, G, H, k]`. The gradients of
attention and the sparse loss are made of these; `kernels/gathered.py` has the same functions.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._dims import Dim
from jax_dsa._slots import Arrays, Slots

SLOT_MULTIPLE = 1
SOFTMAX_BYTES = 8  # The temporary memory that a softmax takes for each head and slot.
FUSES_TOTAL = False  # Whether `score_gradients` adds to a `total` without holding `d_dots`.

type Term = tuple[jax.Array, jax.Array]


def slot_bytes(table: jax.Array) -> Dim:
    """The temporary memory that a product with `table` takes for each slot."""
    return 8 * table.shape[-2] * table.shape[-1]


def weight_dtype(table: jax.Array) -> Any:
    del table
    return jnp.float32


def dots(vectors: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    """Each vector's float32 product with each slot's key. It is unspecified for padding."""
    return einsum("rghd,rkgd->rghk", vectors, _gather(table, slots))


def weighted_sum(weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    """The sums over the slots of weights times keys. Padding must weigh nothing."""
    return einsum("rghk,rkgd->rghd", weights, _gather(table, slots)).astype(table.dtype)


def mean_softmax(q: jax.Array, keys: jax.Array, slots: Slots, scale: float) -> jax.Array:
    """The mean `[R, k]` of all heads' softmaxes. It is 0 for padding."""
    weights, _ = masked_softmax(dots(q, keys, slots) * scale, slots.has_key[:, None, None])
    return jnp.where(slots.has_key, weights.mean((1, 2)), 0)


def softmax_gradients(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    slots: Slots,
    d_out: jax.Array,
    lse: jax.Array,
    kept: jax.Array,
    d_common: jax.Array,
    scale: float,
) -> tuple[jax.Array, jax.Array]:
    """The weights of the values in the output, and the gradient of `dots(q, keys)`."""
    values = keys[..., : d_out.shape[-1]] if values is None else values
    lse, kept, d_common = lse[..., None], kept[..., None], d_common[..., None]
    softmax = jnp.exp(dots(q, keys, slots) * scale - lse)
    d_dots = scale * softmax * (kept * dots(d_out, values, slots) + d_common)
    has_key = slots.has_key[:, None, None]
    return jnp.where(has_key, kept * softmax, 0), jnp.where(has_key, d_dots, 0)


def scores(q: jax.Array, weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    """The indexer's scores `[R, k]`, for one group. They are unspecified for padding."""
    return head_sum(dots(q, table, slots), weights)[:, 0]


def score_gradients(
    q: jax.Array,
    weights: jax.Array,
    table: jax.Array,
    slots: Slots,
    d_scores: jax.Array,
    total: jax.Array | None,
) -> Arrays:
    """`d_q` and `d_weights`, given the gradient of `scores`, and `total` plus that of `table`.

    With no `total`, it gives `d_dots` in its place: the gradient of `dots(q, table)`.
    """
    products, has_key = dots(q, table, slots), slots.has_key[:, None, None]
    d_scores = d_scores[:, None, None]
    d_dots = jnp.where(has_key, d_scores * weights[..., None] * jnp.heaviside(products, 0.0), 0)
    d_weights = jnp.where(has_key, d_scores * _relu(products), 0).sum(-1)
    rows = {"d_q": weighted_sum(d_dots, table, slots), "d_weights": d_weights.astype(weights.dtype)}
    if total is None:
        return rows | {"d_dots": d_dots}
    return rows | {"total": scatter(total, slots, [(d_dots, q)])}


def head_sum(products: jax.Array, weights: jax.Array) -> jax.Array:
    """The indexer's scores `[..., n]` from its products `[..., H, n]`."""
    return jnp.sum(weights[..., None] * _relu(products), axis=-2)


def scatter(total: jax.Array, slots: Slots, terms: Sequence[Term]) -> jax.Array:
    """Adds to each slot's key the sum over heads of weights times vectors, for one or two terms.

    The second term's vectors may cover only the first channels.
    """
    return _add_rows(total, slots.new_keys, _slot_sums(terms))


def ordered_scatter(total: jax.Array, slots: Slots, terms: Sequence[Term]) -> jax.Array:
    """`scatter` in a fixed order: it sorts by key and sums each run, so each key is added once."""
    count = slots.keys.size
    keys, order = lax.sort_key_val(slots.new_keys.reshape(count), jnp.arange(count))

    def is_in_run(distance: jax.Array) -> jax.Array:
        return (keys >= 0) & (jnp.arange(count) >= distance) & (jnp.roll(keys, distance) == keys)

    def double(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        distance, sums = state
        earlier = sums[jnp.maximum(jnp.arange(count) - distance, 0)]
        return 2 * distance, sums + jnp.where(is_in_run(distance)[:, None, None], earlier, 0)

    if count == 0:
        return total
    sums = _slot_sums(terms).reshape(count, *total.shape[1:])[order]
    _, sums = lax.while_loop(lambda state: is_in_run(state[0]).any(), double, (jnp.int32(1), sums))
    is_last = keys != jnp.append(keys[1:], -1)
    return _add_rows(total, jnp.where(is_last, keys, -1), sums)


def masked_softmax(logits: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The softmax and log-sum-exp over the last axis: zeros and `-inf` where all is masked."""
    logits = jnp.where(mask, logits, -jnp.inf)
    top = jax.lax.stop_gradient(logits.max(-1, keepdims=True, initial=-jnp.inf))
    powers = jnp.exp(logits - jnp.where(top == -jnp.inf, 0, top))
    total = powers.sum(-1, keepdims=True)
    total = jnp.where(total == 0, 1, total)
    return powers / total, (top + jnp.log(total))[..., 0]


def _slot_sums(terms: Sequence[Term]) -> jax.Array:
    sums, *others = (einsum("rghk,rghd->rkgd", *term) for term in terms)
    for other in others:
        sums += jnp.pad(other, [(0, 0)] * 3 + [(0, sums.shape[-1] - other.shape[-1])])
    return sums


def _add_rows(total: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
    return total.at[rows].add(sums, mode="drop", wrap_negative_indices=False)


def _gather(table: jax.Array, slots: Slots) -> jax.Array:
    if table.shape[0] == 0:
        return jnp.zeros((*slots.keys.shape, *table.shape[1:]), table.dtype)
    return table.at[slots.keys].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0, x)  # A fused maximum drops NaNs on CPU.


def einsum(formula: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(formula, a, b, precision="highest", preferred_element_type=jnp.float32)
