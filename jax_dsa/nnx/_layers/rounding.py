"""Rounds latents as a cache in a quantized format would."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._formats.latent_formats import FORMATS
from jax_dsa._formats.latents import QuantizedLatents, quantize_latents, rounded
from jax_dsa._formats.pages import stored

type Latents = jax.Array | QuantizedLatents


@dataclass(frozen=True)
class Rounding:
    """The rule of a `format`, or of none, for vectors whose last `rotary` channels turn."""

    format: str | None
    rotary: int

    def as_floats(self, x: jax.Array) -> jax.Array:
        """The rounded values, with the gradient of `x`."""
        if self.format is None:
            return x
        rule = FORMATS[self.format]
        # Zeros fill up a short last block, and change no scale.
        end = x.shape[-1] - (self.rotary if rule.rotary else 0)
        filler = -end % rule.block
        in_blocks, rest = jnp.split(x, [end], axis=-1)
        in_blocks = jnp.pad(in_blocks, [(0, 0)] * (x.ndim - 1) + [(0, filler)])
        values = rounded(jnp.concatenate([in_blocks, rest], axis=-1), self.format, self.rotary)
        in_blocks, _, rest = jnp.split(values, [end, end + filler], axis=-1)
        return straight_through(x, jnp.concatenate([in_blocks, rest], axis=-1))

    def for_cache(self, x: jax.Array) -> Latents:
        """A format has bytes only at its model's widths. At others, a cache holds floats."""
        if self.format is not None:
            rule = FORMATS[self.format]
            if x.shape[-1] == rule.channels and rule.rotary in (0, self.rotary):
                return quantize_latents(x, self.format)
        return self.as_floats(x)


def straight_through(x: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, with the gradient of `x`. It never passes through a narrow format."""
    return values.astype(x.dtype) + (x - lax.stop_gradient(x))


def in_dtype_of(keys: Any, q: jax.Array) -> jax.Array:
    """Attention takes queries of the dtype of plain keys, and of any dtype with quantized ones."""
    return q if isinstance(stored(keys), QuantizedLatents) else q.astype(stored(keys).dtype)
