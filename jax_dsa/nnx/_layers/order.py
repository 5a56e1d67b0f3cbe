"""Puts the sequences of a row in order, so that the keys which a token sees form one window.

Only keys and integers move. Queries stay where they are, and so on the devices that hold them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jax_dsa._core.dims import as_int32
from jax_dsa._core.row_op.sharding import left_to_xla, take_along_rows
from jax_dsa.nnx._layers.gathering import gathered


@dataclass(frozen=True)
class Order:
    """Sequences follow each other as their first tokens do, so a row in order stays as it is.

    Attributes:
        places: `[B, T]`: for each token of the ordered row, where it lies in the given one.
        ranks: The inverse.
    """

    places: jax.Array
    ranks: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """Puts `x[B, T, ...]` in order."""
        return _row_by_row(_permuted, x, self.places)

    def undo(self, x: jax.Array) -> jax.Array:
        return _row_by_row(_permuted, x, self.ranks)


def order_of(ids: jax.Array, positions: jax.Array) -> tuple[Order, jax.Array]:
    """The order, and for each token in it, how many of its sequence come before it.

    A sequence is the tokens of `[B, T]` with one of the `ids`, by position and then by place. A
    token with a negative position stands alone.
    """
    places, ranks, earlier = _row_by_row(_sorted, ids, positions)
    return Order(places, ranks), earlier


def renumbered(indices: jax.Array, numbers: jax.Array) -> jax.Array:
    """The `numbers[B, T]` of the tokens at `indices[B, T, k]`, with -1 where there is none."""
    is_token = (indices >= 0) & (indices < as_int32(numbers.shape[1]))
    found = take_along_rows(numbers[:, None], jnp.where(is_token, indices, 0))
    return jnp.where(is_token, found, -1)


def _sorted(ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    steps, zeros = jnp.arange(ids.shape[0], dtype=jnp.int32), jnp.zeros_like(positions)
    ids, positions, places = lax.sort((ids, positions, steps), num_keys=3)
    goes_on = (steps > 0) & (ids == jnp.roll(ids, 1)) & (jnp.roll(positions, 1) >= 0)
    first = lax.cummax(jnp.where(goes_on, 0, steps))
    first_place, earlier = places[first], steps - first
    lengths = zeros.at[first_place].add(1)
    ranks = (jnp.cumsum(lengths, dtype=jnp.int32) - lengths)[first_place] + earlier

    def spread(values: jax.Array, targets: jax.Array) -> jax.Array:
        return zeros.at[targets].set(values, unique_indices=True)

    return spread(places, ranks), spread(ranks, places), spread(earlier, ranks)


def _permuted(row: jax.Array, sources: jax.Array) -> jax.Array:
    return row.at[sources].get(mode="promise_in_bounds", unique_indices=True)


@partial(jax.jit, static_argnums=0)
def _row_by_row(f: Callable[..., Any], *arrays: jax.Array) -> Any:
    """`vmap` over `[B, T, ...]` or `[1, T, ...]`. Tokens that devices split are gathered first."""
    batch = jnp.broadcast_shapes(*(x.shape[:1] for x in arrays))
    rows = [gathered(jnp.broadcast_to(x, (*batch, *x.shape[1:])), 1) for x in arrays]
    explicit = [x.sharding for x in map(jax.typeof, rows) if x.sharding.mesh.explicit_axes]
    if not explicit:
        return jax.tree.map(lambda x: gathered(x, 1), jax.vmap(f)(*rows))
    split = max(explicit, key=lambda sharding: sharding.spec[0] is not None)
    sharding = split.update(spec=P(split.spec[0]))
    return left_to_xla(jax.vmap(f), sharding)(*rows)
