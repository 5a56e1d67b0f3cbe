"""What the launchers share."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def or_empty(x: jax.Array | None, dtype: DTypeLike = jnp.int32, rank: int = 1) -> jax.Array:
    """A handler has a fixed number of operands, and reads an empty one as absent."""
    return jnp.zeros((0,) * rank, dtype) if x is None else x
