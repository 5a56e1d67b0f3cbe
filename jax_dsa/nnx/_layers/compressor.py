"""DeepSeek-V4's compression: a learned softmax pools each group of tokens into one entry."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jax_dsa._core.dims import Dim
from jax_dsa.nnx._layers.layout import Layout
from jax_dsa.nnx._layers.parameters import Parameters, project, with_whole_rows
from jax_dsa.nnx._layers.runs import delayed


@dataclass(frozen=True, kw_only=True)
class CompressorSizes:
    """The sizes of a `Compressor`.

    Attributes:
        hidden_size: The width of a token.
        width: The channels of an entry.
        group: The tokens that one entry stands for.
        overlap: Whether an entry also pools the group before its own.
        norm_epsilon: The epsilon of the entries' norm.
    """

    hidden_size: int
    width: int
    group: int
    overlap: bool
    norm_epsilon: float


class Compressor(nnx.Module):
    """Makes normed entries, which its owner rotates, rounds and stores."""

    def __init__(self, sizes: CompressorSizes, make: Parameters) -> None:
        self.group, self.width = sizes.group, sizes.width
        pooled_groups = 2 if sizes.overlap else 1
        # One more group lets a sequence step back over rejected draft tokens.
        self.ring = (pooled_groups + 1) * self.group
        channels = pooled_groups * self.width
        self.wkv = make.linear(sizes.hidden_size, channels, ("hidden", None), wide=True)
        self.wgate = make.linear(sizes.hidden_size, channels, ("hidden", None), wide=True)
        self.ape = nnx.Param(jnp.zeros((self.group, channels), make.param_dtype))
        self.norm = make.norm(nnx.RMSNorm, self.width, sizes.norm_epsilon)

    @property
    def span(self) -> int:
        """The tokens that an entry pools."""
        return self.ring - self.group

    def init_recent(self, rows: Dim) -> jax.Array:
        """For each row or page of a cache, a ring of its last tokens' values and gates."""
        return jnp.zeros((rows, self.ring, 2 * self.wkv.out_features), jnp.float32)

    def __call__(
        self, x: jax.Array, layout: Layout, recent: jax.Array | None, page_size: Dim
    ) -> tuple[jax.Array, jax.Array | None]:
        """The entry `[B, T, width]` of each token that ends a group, and the ring after them.

        `page_size` counts the entries in a row or page of the cache that `recent` belongs to.
        """
        place = jax.nn.one_hot(layout.positions % self.group, self.group, dtype=bool)
        bias = jnp.where(place[..., None], self.ape[...][None, None], 0).sum(2)
        projected = [project(self.wkv, x), project(self.wgate, x) + bias]
        tokens = with_whole_rows(jnp.concatenate(projected, axis=-1))

        ago = jnp.arange(self.span, dtype=jnp.int32)[None, None]
        pooled = jnp.stack([delayed(tokens, count) for count in range(self.span)], axis=2)
        exists = ago <= layout.earlier[..., None]
        if recent is not None:
            positions = layout.positions[..., None] - ago
            pages = (layout.starts[..., None] + positions // self.group) // page_size
            columns = pages * self.ring + positions % self.ring
            pooled = jnp.where(exists[..., None], pooled, layout.read(recent, columns))
            exists |= positions >= 0
            recent = self._remember(recent, tokens, columns[..., 0], layout)

        values, gates = (self._channels_for_entry(part, ago) for part in jnp.split(pooled, 2, -1))
        values = jnp.where(exists[..., None], values, 0)
        gates = jnp.where(exists[..., None], gates, -jnp.inf)
        entries = jnp.sum(jax.nn.softmax(gates, axis=2) * values, axis=2)
        return self.norm(entries.astype(x.dtype)), recent

    def _remember(
        self, recent: jax.Array, tokens: jax.Array, columns: jax.Array, layout: Layout
    ) -> jax.Array:
        """Every page keeps its own last tokens, since another sequence may go on from it."""
        is_replaced = delayed(layout.earlier, -self.ring) >= self.ring
        is_replaced &= delayed(columns, -self.ring) == columns
        is_recent = (layout.positions >= 0) & ~is_replaced
        return layout.write(recent, tokens, jnp.where(is_recent, columns, -1))

    def _channels_for_entry(self, pooled: jax.Array, ago: jax.Array) -> jax.Array:
        """With overlap, a token has one half for the next group's entry, and one for its own."""
        if self.span == self.group:
            return pooled
        for_next, for_own = jnp.split(pooled, 2, axis=-1)
        return jnp.where((ago < self.group)[..., None], for_own, for_next)
