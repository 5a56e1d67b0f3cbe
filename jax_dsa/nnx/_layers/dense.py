"""Dense attention on the sparse kernels: each query's indices are its whole window."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jax_dsa._core.checks import DEFAULT_MEMORY_BUDGET
from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa.nnx._layers.layout import Layout

type Attend = Callable[[jax.Array, jax.Array, jax.Array, Layout], jax.Array]
"""Takes `q`, `stored`, `columns` and the layout. It is static, so equal ones must hash alike."""


def over_windows(attend: Attend, q: jax.Array, stored: jax.Array, layout: Layout) -> jax.Array:
    """Runs `attend` in as many turns as keep its columns within the memory budget."""
    batch, queries = q.shape[:2]
    index_bytes = 4 * batch * queries * _width(stored, layout)
    if is_symbolic_dim(index_bytes) or index_bytes <= DEFAULT_MEMORY_BUDGET:
        return attend(q, stored, _windows(layout.starts, layout.ends, stored, layout), layout)
    # A turn takes every n-th query, and n is a power of two, so sharded queries stay in place.
    turns = min(1 << (ceil_div(index_bytes, DEFAULT_MEMORY_BUDGET) - 1).bit_length(), queries)
    return _in_turns(attend, turns, q, stored, layout)


@jax.jit(static_argnums=(0, 1))  # Or else an eager call would compile the loop anew.
def _in_turns(
    attend: Attend, turns: int, q: jax.Array, stored: jax.Array, layout: Layout
) -> jax.Array:
    queries = q.shape[1]

    def turn(rows: tuple[jax.Array, ...]) -> jax.Array:
        q, starts, ends = rows
        return attend(q, stored, _windows(starts, ends, stored, layout), layout)

    def dealt(x: jax.Array) -> jax.Array:
        if extra := -queries % turns:
            x = jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(x.shape[0], -1, turns, *x.shape[2:]), 2, 0)

    out = jax.lax.map(jax.checkpoint(turn), (dealt(q), dealt(layout.starts), dealt(layout.ends)))
    return jax.lax.collapse(jnp.moveaxis(out, 0, 2), 1, 3)[:, :queries]


def _windows(starts: jax.Array, ends: jax.Array, stored: jax.Array, layout: Layout) -> jax.Array:
    steps = jnp.arange(_width(stored, layout), dtype=jnp.int32)[None, None]
    columns = jnp.maximum(starts, 0)[..., None] + steps
    return jnp.where(columns < ends[..., None], columns, -1)


def _width(stored: jax.Array, layout: Layout) -> Dim:
    """The columns of one row of the batch."""
    return stored.shape[1] * (1 if layout.page_table is None else layout.page_table.shape[1])
