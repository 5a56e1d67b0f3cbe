"""Numbers as little-endian bytes, by shifts: a bitcast between widths has no symbolic export."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_dsa._formats.quantized import as_bits


def as_bytes(x: jax.Array) -> jax.Array:
    """`[..., n]` to uint8 `[..., n * itemsize]`."""
    bits = as_bits(x)
    parts = [bits >> 8 * place for place in range(x.dtype.itemsize)]
    return lax.collapse(jnp.stack(parts, axis=-1), -2).astype(jnp.uint8)


def from_bytes(data: jax.Array, dtype: DTypeLike) -> jax.Array:
    width = jnp.dtype(dtype).itemsize
    places = jnp.unstack(data.reshape(*data.shape[:-1], data.shape[-1] // width, width), axis=-1)
    parts = [byte.astype(f"uint{8 * width}") << 8 * place for place, byte in enumerate(places)]
    return functools.reduce(jnp.bitwise_or, parts).view(dtype)
