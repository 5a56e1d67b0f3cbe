"""The reference's matmuls with the keys that each row's slots name. See `backward.Matmuls`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import einsum
from jax_dsa._formats.slots import Slots, Term

SLOT_MULTIPLE = 1


def slot_bytes(table: jax.Array) -> Dim:
    return 8 * table.shape[-2] * table.shape[-1]


def weight_dtype(table: jax.Array) -> Any:
    del table
    return jnp.float32


def dots(vectors: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    """Each vector's float32 product with each slot's key. It is unspecified for padding."""
    return einsum("rghd,rkgd->rghk", vectors, gather_rows(table, slots.keys))


def weighted_sum(weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    return einsum("rghk,rkgd->rghd", weights, gather_rows(table, slots.keys)).astype(table.dtype)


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
    values = keys[..., : d_out.shape[-1]] if values is None else values
    lse, kept, d_common = lse[..., None], kept[..., None], d_common[..., None]
    softmax = jnp.exp(dots(q, keys, slots) * scale - lse)
    d_dots = scale * softmax * (kept * dots(d_out, values, slots) + d_common)
    has_key = slots.has_key[:, None, None]
    return jnp.where(has_key, kept * softmax, 0), jnp.where(has_key, d_dots, 0)


def scatter(total: jax.Array, slots: Slots, terms: Sequence[Term]) -> jax.Array:
    return add_rows(total, slots.new_keys, _slot_sums(terms))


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
    return add_rows(total, jnp.where(is_last, keys, -1), sums)


def _slot_sums(terms: Sequence[Term]) -> jax.Array:
    sums, *others = (einsum("rghk,rghd->rkgd", *term) for term in terms)
    for other in others:
        sums += jnp.pad(other, [(0, 0)] * 3 + [(0, sums.shape[-1] - other.shape[-1])])
    return sums


def add_rows(total: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
    return total.at[rows].add(sums, mode="drop", wrap_negative_indices=False)


def gather_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """It gives zeros for -1."""
    if table.shape[0] == 0:
        return jnp.zeros((*rows.shape, *table.shape[1:]), table.dtype)
    return table.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
