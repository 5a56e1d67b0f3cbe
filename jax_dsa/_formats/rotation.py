"""The turn that rotary embeddings give to pairs of channels."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dsa._core.dims import Dim, is_multiple


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rotation:
    """An angle for each pair of channels, for each token.

    Attributes:
        cos: float32 `[..., pairs]`. Its other axes are the leading ones of what it turns.
        sin: Likewise.
        is_interleaved: Whether a pair is two neighbours, or else channels `i` and `i + pairs`.
    """

    cos: jax.Array
    sin: jax.Array
    is_interleaved: bool = field(metadata={"static": True})

    @property
    def channels(self) -> int:
        return 2 * self.cos.shape[-1]

    @property
    def inverse(self) -> "Rotation":
        return replace(self, sin=-self.sin)

    def __call__(self, x: jax.Array, first: Dim | None = None) -> jax.Array:
        """Turns the channels from `first` on, or else the last ones, computing in float32."""
        first = x.shape[-1] - self.channels if first is None else first
        if is_multiple(x.shape[-1], 2 * self._stride):
            return self._in_one_pass(x, first)
        before, turning, after = jnp.split(x, [first, first + self.channels], axis=-1)
        return jnp.concatenate([before, self._in_one_pass(turning, 0), after], axis=-1)

    @property
    def _stride(self) -> int:
        """The distance between the two channels of a pair."""
        return 1 if self.is_interleaved else self.channels // 2

    def _in_one_pass(self, x: jax.Array, first: Dim) -> jax.Array:
        """It neither slices nor joins `x`, so that XLA makes one pass over it."""
        *rows, width = x.shape
        padding = [(0, 0)] * len(rows) + [(first, width - first - self.channels)]

        def by_channel(table: jax.Array, signs: tuple[int, int]) -> jax.Array:
            table = lax.expand_dims(table, range(table.ndim - 1, len(rows)))
            table = table.reshape(
                *table.shape[:-1], self.channels // 2 // self._stride, 1, self._stride
            )
            table *= np.array(signs, np.float32).reshape(*[1] * len(rows), 1, 2, 1)
            return jnp.pad(lax.collapse(table, -3), padding)

        cos, sin = by_channel(self.cos, (1, 1)), by_channel(self.sin, (-1, 1))
        pairs = x.reshape(*rows, width // (2 * self._stride), 2, self._stride)
        partners = jnp.flip(pairs, -2).reshape(x.shape)
        turned = x.astype(jnp.float32) * cos + partners.astype(jnp.float32) * sin
        is_turning = jnp.pad(np.ones((*[1] * len(rows), self.channels), bool), padding)
        return jnp.where(is_turning, turned.astype(x.dtype), x)
