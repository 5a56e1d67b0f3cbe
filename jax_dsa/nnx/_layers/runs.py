"""Runs: stretches of a row in which each token follows the one before it in a sequence."""

import jax
import jax.numpy as jnp
from jax import lax

_NEVER = 2**31 - 1


def earlier_in_run(positions: jax.Array, starts: jax.Array | None = None) -> jax.Array:
    """How many tokens of its run come before each of `positions[B, T]`."""
    continues = (positions > 0) & (positions - 1 == delayed(positions, 1))
    if starts is not None:
        continues &= starts == delayed(starts, 1)
    order = places(positions)
    return order - lax.cummax(jnp.where(continues, 0, order), axis=1)


def without_repeats(positions: jax.Array, starts: jax.Array | None, group: int) -> jax.Array:
    """Makes padding of all but one of the tokens that claim the same place in a cache's row.

    Tokenizers pad positions with 0 or 1, so the real token is the one in the longest run. The later
    token wins a tie, as padding on the left needs. `group` tokens share a column.
    """
    if positions.shape[1] == 1:
        return positions
    earlier, order = earlier_in_run(positions, starts), places(positions)
    is_last = delayed(earlier, -1) == 0
    later = lax.cummin(jnp.where(is_last, order, _NEVER), axis=1, reverse=True) - order
    columns = positions // group + (0 if starts is None else starts)
    within_column = jnp.where(positions < 0, -1, positions % group)

    # Sorted, the tokens that claim one place lie together, with the winner last.
    zeros = jnp.zeros_like(columns)  # A sort's operands need one shape and sharding.
    ranking = [key + zeros for key in (columns, within_column, earlier + later, order)]
    columns, within_column, _, order = lax.sort(ranking, dimension=1, num_keys=4)
    loses = (columns == delayed(columns, -1)) & (within_column == delayed(within_column, -1))
    loses &= places(positions) < positions.shape[1] - 1
    _, loses = lax.sort((order, loses), dimension=1)
    return jnp.where(loses, -1, positions)


def delayed(x: jax.Array, tokens: int) -> jax.Array:
    """`x[B, T, ...]` as it was that many tokens before, or 0. Negative `tokens` look ahead."""
    ahead = max(-tokens, 0)
    padded = jnp.pad(x, [(0, 0), (max(tokens, 0), ahead)] + [(0, 0)] * (x.ndim - 2))
    return lax.slice_in_dim(padded, ahead, ahead + x.shape[1], axis=1)


def places(positions: jax.Array) -> jax.Array:
    """`[1, T]`: each token's place in its row."""
    return jnp.arange(positions.shape[1], dtype=jnp.int32)[None]
