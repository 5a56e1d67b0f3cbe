"""The state of V4's indexer in its default cache, whose shape stored caches have fixed.

That shape has no channel for the length of the sequence. So the length lies in the lowest bits of
a slot's means, and a mark in those of its log-sum-exps. A slot with no mark was written by an
earlier release, and holds the values and gates of one token alone.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import Dim, ceil_div
from jax_dsa.nnx._layers.pooling import Pooled, side_by_side
from jax_dsa.nnx._layers.rings import Rings

GROUPS = 3  # A ring has a slot for each token of so many groups.
_MARK = np.uint32(0x9E37_79B9)


def empty(rows: Dim, group: int, width: int) -> jax.Array:
    return jnp.zeros((rows, GROUPS * group, 4 * width), jnp.float32)


def slots(pooled: Pooled, lengths: jax.Array) -> jax.Array:
    parts = _hiding(pooled.mean, lengths[..., None].astype(jnp.uint32)), _hiding(pooled.lse, _MARK)
    return jnp.concatenate(parts, axis=-1).view(jnp.float32)


def read(rings: Rings, state: jax.Array) -> jax.Array:
    """The slot that each sequence goes on from, with its length as one more channel."""
    group, resumed_at = rings.layout.compression, rings.resumed_at
    positions = resumed_at[..., None] - 1 - jnp.arange(2 * group - 1, dtype=jnp.int32)[None, None]
    recent = Pooled(*jnp.split(rings.read(state, positions), 2, -1))
    is_marked = (_hidden(recent.lse) == _MARK)[..., None]
    tokens = recent._replace(mean=jnp.where(is_marked, jnp.nan, recent.mean))
    lengths = _hidden(recent.mean[:, :, 0])
    marked = [recent.mean[:, :, 0], recent.lse[:, :, 0], lengths[..., None].astype(jnp.float32)]
    unmarked = [*_pool_tokens(tokens, positions, group), resumed_at[..., None].astype(jnp.float32)]
    choices = zip(marked, unmarked, strict=True)
    return jnp.concatenate([jnp.where(is_marked[:, :, 0], *pair) for pair in choices], axis=-1)


def _pool_tokens(tokens: Pooled, positions: jax.Array, group: int) -> Pooled:
    """Works out a slot from the single tokens `[B, T, k, C]` up to it, of which it is the first."""

    def pool(part: Pooled, counts: jax.Array) -> Pooled:
        gates = jnp.where(counts[..., None], part.lse, -jnp.inf)
        mean = jax.nn.softmax(gates, axis=2) * jnp.where(counts[..., None], part.mean, 0)
        return Pooled(mean.sum(2), jax.nn.logsumexp(gates, axis=2))

    groups_ago = jnp.where(positions < 0, 2, positions[..., :1] // group - positions // group)
    for_next, for_own = tokens.halves()
    is_own = (groups_ago == 0)[..., None]
    for_entry = jax.tree.map(lambda own, other: jnp.where(is_own, own, other), for_own, for_next)
    return side_by_side(pool(for_next, groups_ago == 0), pool(for_entry, groups_ago < 2))


def _hiding(x: jax.Array, number: jax.Array | np.uint32) -> jax.Array:
    """The bits of `x[..., C]`, with the lowest ones replaced by those of `number`."""
    masks, shifts = _bit_fields(x)
    return x.view(jnp.uint32) & ~masks | number >> shifts & masks


def _hidden(x: jax.Array) -> jax.Array:
    masks, shifts = _bit_fields(x)
    return ((x.view(jnp.uint32) & masks) << shifts).sum(-1, dtype=jnp.uint32)


def _bit_fields(x: jax.Array) -> tuple[np.ndarray, np.ndarray]:
    """Spreads 32 bits over the channels. From 32 channels on, each gives up one bit at most."""
    bits = ceil_div(32, x.shape[-1])
    shifts = bits * np.arange(x.shape[-1], dtype=np.uint32).reshape(*[1] * (x.ndim - 1), -1)
    return np.where(shifts < 32, np.uint32(2**bits - 1), np.uint32(0)), shifts % 32
