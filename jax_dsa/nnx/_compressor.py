"""DeepSeek-V4's compressed keys: a learned softmax over a group of tokens and the one before it."""

import jax
import jax.numpy as jnp
from flax import nnx

from jax_dsa._dims import Dim
from jax_dsa.nnx._config import IndexerConfig
from jax_dsa.nnx._layout import Layout
from jax_dsa.nnx._parameters import Parameters, project, with_whole_rows
from jax_dsa.nnx._runs import delayed


class Compressor(nnx.Module):
    def __init__(self, config: IndexerConfig, make: Parameters) -> None:
        self.group, self.width = config.compression, config.head_dim
        # A key pools two groups. The third lets a sequence step back over rejected draft tokens.
        self.ring = 3 * self.group
        self.wkv = make.linear(config.hidden_size, 2 * self.width, ("hidden", None), wide=True)
        self.wgate = make.linear(config.hidden_size, 2 * self.width, ("hidden", None), wide=True)
        self.ape = nnx.Param(jnp.zeros((self.group, 2 * self.width), make.param_dtype))
        self.norm = make.norm(nnx.RMSNorm, self.width, config.norm_epsilon)

    def init_recent(self, rows: Dim) -> jax.Array:
        """For each row or page of a cache, a ring of its last tokens' values and gates."""
        return jnp.zeros((rows, self.ring, 4 * self.width), jnp.float32)

    def __call__(
        self, x: jax.Array, layout: Layout, recent: jax.Array | None, page_size: Dim
    ) -> tuple[jax.Array, jax.Array | None]:
        """The key `[B, T, D]` of each token that ends a group, and the ring after these tokens."""
        span = 2 * self.group
        place = jax.nn.one_hot(layout.positions % self.group, self.group, dtype=bool)
        bias = jnp.where(place[..., None], self.ape[...][None, None], 0).sum(2)
        projected = [project(self.wkv, x), project(self.wgate, x) + bias]
        tokens = with_whole_rows(jnp.concatenate(projected, axis=-1))

        ago = jnp.arange(span, dtype=jnp.int32)[None, None]
        pooled = jnp.stack([delayed(tokens, count) for count in range(span)], axis=2)
        exists = ago <= layout.earlier[..., None]
        if recent is not None:
            positions = layout.positions[..., None] - ago
            pages = (layout.starts[..., None] + positions // self.group) // page_size
            columns = pages * self.ring + positions % self.ring
            pooled = jnp.where(exists[..., None], pooled, layout.read(recent, columns))
            exists |= positions >= 0
            # Every page keeps its own last tokens, since another sequence may go on from it.
            own = columns[..., 0]
            is_replaced = delayed(layout.earlier, -self.ring) >= self.ring
            is_replaced &= delayed(own, -self.ring) == own
            is_recent = (layout.positions >= 0) & ~is_replaced
            recent = layout.write(recent, tokens, jnp.where(is_recent, own, -1))

        # A token has one half of its channels for the next group's key, and one for its own.
        halves = jnp.split(pooled, 4, axis=-1)
        is_own, exists = (ago < self.group)[..., None], exists[..., None]
        values = jnp.where(exists, jnp.where(is_own, halves[1], halves[0]), 0)
        gates = jnp.where(exists, jnp.where(is_own, halves[3], halves[2]), -jnp.inf)
        keys = jnp.sum(jax.nn.softmax(gates, axis=2) * values, axis=2)
        return self.norm(keys.astype(x.dtype)), recent
