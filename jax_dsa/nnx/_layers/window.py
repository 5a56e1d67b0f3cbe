"""The sliding window of recent tokens: its ring in a cache, and the keys that attention reads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._core.row_op.sharding import with_rows_of
from jax_dsa._formats.key_sets import KeySet
from jax_dsa.nnx._layers.caches import Cache, filled_cache, size_of
from jax_dsa.nnx._layers.layout import Layout, write_rows
from jax_dsa.nnx._layers.rings import Rings
from jax_dsa.nnx._layers.rounding import Latents
from jax_dsa.nnx._layers.runs import places


def empty_window(rows: Dim, size: int, key: Latents) -> Cache:
    """Beside each key lies the length of the sequence up to it, which shows whose slot it is."""
    return filled_cache(rows, size, {"window": key, "lengths": jnp.zeros(1, jnp.float32)})


def window_in_call(keys: jax.Array, layout: Layout, window: int) -> KeySet:
    """With no cache, a window lies among the call's own `keys[B, T, D]`."""
    return _ending_at(keys, places(layout.positions), layout.earlier, layout, window)


def window_in_cache(
    keys: Latents, layout: Layout, window: int, state: Cache
) -> tuple[KeySet, Cache, jax.Array]:
    """The windows, the ring after `keys[B, T, D]`, and which tokens need a key that it had lost."""
    ring, (_, size), (batch, tokens) = state["window"], size_of(state["window"]), size_of(keys)
    keys = jax.tree.map(lambda x, like: x.astype(like.dtype), keys, ring)
    rings = Rings(layout, size)
    history = rings.resumed_at[..., None] - window + _steps(window)
    # Unless the reads come first, XLA may keep a copy of the state for them.
    is_lost, lengths = lax.optimization_barrier(
        (_is_lost(rings, state["lengths"], history, window), state["lengths"])
    )
    lengths = rings.write(
        lengths, jnp.broadcast_to(layout.positions[..., None] + 1, (batch, tokens, 1))
    )

    if not is_symbolic_dim(tokens) and tokens + window - 1 <= size:
        ring = rings.write(ring, keys)  # So few tokens displace no key that one of them sees.
        seen = KeySet(rings.by_column(ring), rings.columns(_seen(layout, window)))
    else:
        if layout.is_packed:
            seen = _after_every_ring(keys, ring, rings, window)
        else:
            seen = _after_history(keys, rings.read(ring, history), layout, window)
        seen, ring = lax.optimization_barrier((seen, ring))
        ring = rings.write(ring, keys)
    return seen, {"window": ring, "lengths": lengths}, is_lost


def _is_lost(rings: Rings, lengths: jax.Array, history: jax.Array, window: int) -> jax.Array:
    layout = rings.layout
    is_kept = rings.read(lengths, history)[..., 0] == (history + 1).astype(jnp.float32)
    newest_gone = jnp.where(is_kept | (history < 0), -window, history).max(-1)
    is_apart = layout.positions - layout.earlier != rings.resumed_at
    return (layout.positions >= 0) & (is_apart | (newest_gone > layout.positions - window))


def _after_history(keys: Latents, history: Latents, layout: Layout, window: int) -> KeySet:
    """Puts the `history[B, 1, window, D]` of each row just before its first real token."""
    order = places(layout.positions)
    first = jnp.where(layout.positions < 0, 0, order - layout.earlier).max(1, initial=0)
    columns = jnp.broadcast_to(first[:, None] + _steps(window)[0], (size_of(keys)[0], window))

    def joined(own: jax.Array, earlier: jax.Array) -> jax.Array:
        return write_rows(jnp.pad(own, [(0, 0), (window, 0), (0, 0)]), earlier[:, 0], columns)

    keys = jax.tree.map(joined, keys, history)
    return _ending_at(keys, window + order, layout.positions, layout, window)


def _after_every_ring(keys: Latents, ring: Latents, rings: Rings, window: int) -> KeySet:
    """A packed row may go on from any number of sequences, so its keys follow all of theirs."""
    layout, (rows, size) = rings.layout, size_of(ring)
    assert layout.sequences is not None

    def joined(own: jax.Array, stored: jax.Array) -> jax.Array:
        stored = lax.broadcast(lax.collapse(stored, 0, 2), own.shape[:1])
        return jnp.concatenate([with_rows_of(own, stored), own], axis=1)

    positions = _seen(layout, window)
    ago = layout.positions[..., None] - positions
    in_call = rows * size + places(layout.positions)[..., None] - ago
    in_ring = layout.sequences[..., None] * size + positions % size
    indices = jnp.where(ago <= layout.earlier[..., None], in_call, in_ring)
    return KeySet(jax.tree.map(joined, keys, ring), jnp.where(positions < 0, -1, indices))


def _ending_at(
    keys: Any, columns: jax.Array, earlier: jax.Array, layout: Layout, window: int
) -> KeySet:
    """Each token sees the key in its own column, and those of up to `earlier` tokens before it."""
    starts = columns - jnp.clip(earlier, 0, window - 1)
    return KeySet(keys, starts=starts, ends=jnp.where(layout.positions < 0, 0, columns + 1))


def _seen(layout: Layout, window: int) -> jax.Array:
    """`[B, T, window]`: the positions in each token's window, which are negative for none."""
    return jnp.maximum(layout.positions, -1)[..., None] - (window - 1) + _steps(window)


def _steps(count: int) -> jax.Array:
    return jnp.arange(count, dtype=jnp.int32)[None, None]
