"""Windows as masks."""

import jax
import jax.numpy as jnp


def inside(columns: jax.Array, starts: jax.Array | None, ends: jax.Array | None) -> jax.Array:
    """Whether each of `columns[..., n]` lies in the window of each row `[...]`."""
    ranks = [bound.ndim for bound in (starts, ends) if bound is not None]
    columns = jnp.array(columns, ndmin=max(ranks, default=0) + 1)
    mask = jnp.ones(columns.shape, bool)
    if starts is not None:
        mask &= columns >= starts[..., None]
    if ends is not None:
        mask &= columns < ends[..., None]
    return mask
