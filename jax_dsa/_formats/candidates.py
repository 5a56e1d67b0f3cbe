"""The blocks of keys that one layer picks for later layers to select from."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, Shape, ceil_div
from jax_dsa._core.numerics import take_chosen
from jax_dsa._formats.windows import fits_rows, inside, per_row


@dataclass(frozen=True)
class Candidates:
    """The keys that each query may select from, as a pytree. `indexer_candidates` makes one.

    Attributes:
        blocks: Integers `[..., T, C]`. Block `b` holds the `block_size` keys from
            `origin + b * block_size` on. A negative entry holds none. A repeated one counts once.
        block_size: A static integer, at least 1.
        is_sorted: A static promise that each row's blocks strictly ascend, with the negative ones
            last. It spares every call two sorts. If it is broken, the selection is unspecified.
        origins: The position at which each row's block 0 starts: a scalar, integers `[..., T]`, or
            None for 0. A key before its row's origin, or `2**31` or more past it, is in no block.
    """

    blocks: jax.Array
    block_size: int
    is_sorted: bool = False
    origins: jax.Array | None = None


def _flatten_with_keys(x: Candidates) -> tuple[list[tuple[Any, Any]], tuple[int, bool]]:
    """Absent origins are no child, not even None: stored exports expect the blocks alone."""
    has_origins = x.origins is not None or hasattr(x, "_origins_are_a_child")
    names = ("blocks", "origins") if has_origins else ("blocks",)
    children = [(jax.tree_util.GetAttrKey(name), getattr(x, name)) for name in names]
    return children, (x.block_size, x.is_sorted)


def _unflatten(static: tuple[int, bool], children: Iterable[Any]) -> Candidates:
    blocks, *origins = children
    x = Candidates(blocks, *static, *origins)
    if origins and x.origins is None:  # Mapping leaves to None, as for `in_axes`, keeps the tree.
        object.__setattr__(x, "_origins_are_a_child", True)
    return x


jax.tree_util.register_pytree_with_keys(Candidates, _flatten_with_keys, _unflatten)
jax.export.register_pytree_node_serialization(
    Candidates,
    serialized_name="jax_dsa.Candidates",
    serialize_auxdata=lambda static: json.dumps([int(static[0]), bool(static[1])]).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def checked_candidates(candidates: Any, rows: Shape) -> Candidates | None:
    """Checks the argument, and sorts it."""
    if candidates is None:
        return None
    if not isinstance(candidates, Candidates):
        raise TypeError(f"candidates must be Candidates or None, got {type(candidates).__name__}")
    block_size = checks.count("candidates.block_size", candidates.block_size, least=1)
    blocks = checks.integers("candidates.blocks", candidates.blocks, "T, C")
    if not fits_rows(blocks.shape[:-1], rows):
        raise ValueError(
            f"candidates.blocks must have one axis for each row axis, as in {rows} "
            f"(size 1 broadcasts), and then one more, got {blocks.shape}"
        )
    if not checks.flag("candidates.is_sorted", candidates.is_sorted):
        blocks = _sorted_without_repeats(blocks)
    origins = per_row("candidates.origins", candidates.origins, rows)
    return Candidates(blocks, block_size, is_sorted=True, origins=origins)


def reach(origins: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The window of positions that lie in a block: the `2**31` from each origin on."""
    return origins, jnp.minimum(origins, -1) - jnp.iinfo(jnp.int32).min


def place_of(positions: jax.Array, origins: jax.Array, block_size: int) -> jax.Array:
    """The block of each position, counted from the one that holds position `origin % size - 1`.

    Whatever the origin, `N` keys then take only the first `ceil(N / size) + 1` places.
    """
    return (positions - origins % block_size) // block_size + 1


def block_at_first_place(origins: jax.Array, block_size: int) -> jax.Array:
    """What turns the places of `place_of` into blocks, when it is added to them."""
    return -1 - origins // block_size


def is_candidate(candidates: Candidates, positions: jax.Array, count: Dim) -> jax.Array:
    """Whether each of `positions[n]`, out of `count`, is a candidate of each query `[b, t]`."""
    blocks, size = candidates.blocks, candidates.block_size
    if candidates.origins is None:
        return _marked(blocks, ceil_div(count, size))[..., positions // size]
    origins = candidates.origins[..., None]
    # A difference that overflows is negative, and so marks nothing.
    places = jnp.where(blocks < 0, -1, blocks - block_at_first_place(origins, size))
    marks = _marked(places, ceil_div(count, size) + 1)
    is_marked = take_chosen(marks, place_of(positions, origins, size), False)
    return is_marked & inside(positions, *reach(candidates.origins))


def count_columns(keys: Any, candidates: Candidates | None) -> Dim:
    """The kernels give a column of scores to each key, or else to each candidate, in order."""
    return candidates.blocks.shape[2] * candidates.block_size if candidates else keys.shape[1]


def kept(blocks: jax.Array, is_kept: jax.Array) -> jax.Array:
    """Moves the kept ones of `blocks[B, T, C]` to the front, and fills up with -1."""
    places = jnp.where(is_kept, jnp.cumsum(is_kept, -1, jnp.int32) - 1, blocks.shape[-1])
    place = jax.vmap(jax.vmap(lambda row, at: jnp.full_like(row, -1).at[at].set(row, mode="drop")))
    return place(blocks, places)


@partial(jax.jit, inline=True)
def _sorted_without_repeats(blocks: jax.Array) -> jax.Array:
    blocks = _negative_last(blocks)
    earlier = jnp.pad(blocks, [(0, 0)] * (blocks.ndim - 1) + [(1, 0)], constant_values=-1)[..., :-1]
    return _negative_last(jnp.where(blocks == earlier, -1, blocks))


def _negative_last(blocks: jax.Array) -> jax.Array:
    return jnp.sort(blocks.view(jnp.uint32), stable=False).view(jnp.int32)


def _marked(places: jax.Array, count: Dim) -> jax.Array:
    """`[b, t, count]`: true at each of `places[b, t, C]` that is in bounds."""
    marks = jnp.zeros((*places.shape[:2], count), bool)
    entry, row = (jax.lax.broadcasted_iota(jnp.int32, places.shape, axis) for axis in (0, 1))
    return marks.at[entry, row, places].set(True, mode="drop", wrap_negative_indices=False)
