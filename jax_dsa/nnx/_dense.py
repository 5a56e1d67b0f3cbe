"""Dense attention on the sparse kernels: each query's indices are its whole window."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_dsa._checks import DEFAULT_MEMORY_BUDGET
from jax_dsa._dims import Dim, ceil_div, is_symbolic_dim


def over_windows(
    attend: Callable[[jax.Array, jax.Array], jax.Array],
    q: jax.Array,
    starts: jax.Array,
    ends: jax.Array,
    keys: Dim,
) -> jax.Array:
    """Runs `attend(q, indices)` in as many turns as keep the indices within the memory budget."""

    def turn(rows: tuple[jax.Array, ...]) -> jax.Array:
        q, starts, ends = rows
        columns = jnp.maximum(starts, 0)[..., None] + jnp.arange(keys, dtype=jnp.int32)[None, None]
        return attend(q, jnp.where(columns < ends[..., None], columns, -1))

    batch, queries = q.shape[:2]
    index_bytes = 4 * batch * queries * keys
    if is_symbolic_dim(index_bytes) or index_bytes <= DEFAULT_MEMORY_BUDGET:
        return turn((q, starts, ends))
    # A turn takes every n-th query, and n is a power of two, so sharded queries stay in place.
    turns = min(1 << (ceil_div(index_bytes, DEFAULT_MEMORY_BUDGET) - 1).bit_length(), queries)

    def dealt(x: jax.Array) -> jax.Array:
        if extra := -queries % turns:
            x = jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(x.shape[0], -1, turns, *x.shape[2:]), 2, 0)

    out = jax.lax.map(jax.checkpoint(turn), (dealt(q), dealt(starts), dealt(ends)))
    return jax.lax.collapse(jnp.moveaxis(out, 0, 2), 1, 3)[:, :queries]
