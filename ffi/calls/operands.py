"""What the launchers share."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def or_empty(x: jax.Array | None, dtype: DTypeLike = jnp.int32, rank: int = 1) -> jax.Array:
    """A handler has a fixed number of operands, and reads an empty one as absent."""
    return jnp.zeros((0,) * rank, dtype) if x is None else x


def in_channel_order(sums: jax.Array) -> jax.Array:
    """Kernels that add to keys leave channel 8a + 2b + c of every 16 at 4b + 2a + c."""
    by_place = sums.reshape(*sums.shape[:-1], sums.shape[-1] // 16, 4, 2, 2)
    return by_place.swapaxes(-3, -2).reshape(sums.shape)
