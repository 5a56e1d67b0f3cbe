"""The blocks of keys that one layer picks for later layers to select from."""

import json
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa import _checks, _windows
from jax_dsa._dims import Dim, Shape


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidates:
    """The keys that each query may select from, as a pytree. `indexer_candidates` makes one.

    Attributes:
        blocks: Integers `[..., T, C]`. Block `b` holds the `block_size` keys from `b * block_size`
            on. A negative entry holds none, and a repeated one counts once.
        block_size: A static integer.
        is_sorted: A static promise that each row's blocks strictly ascend, with the negative ones
            last. It spares every call two sorts. If it is false, the selection is unspecified.
    """

    blocks: jax.Array
    block_size: int = field(metadata={"static": True})
    is_sorted: bool = field(default=False, metadata={"static": True})


jax.export.register_pytree_node_serialization(
    Candidates,
    serialized_name="jax_dsa.Candidates",
    serialize_auxdata=lambda static: json.dumps([int(static[0]), bool(static[1])]).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def checked(candidates: Any, rows: Shape) -> Candidates | None:
    """Checks the argument, and sorts it."""
    if candidates is None:
        return None
    if not isinstance(candidates, Candidates):
        raise TypeError(f"candidates must be Candidates or None, got {type(candidates).__name__}")
    block_size = _checks.count("candidates.block_size", candidates.block_size, least=1)
    blocks = _checks.integers("candidates.blocks", candidates.blocks, "T, C")
    if not _windows.fits_rows(blocks.shape[:-1], rows):
        raise ValueError(
            f"candidates.blocks must have one axis for each row axis, as in {rows} "
            f"(size 1 broadcasts), and then one more, got {blocks.shape}"
        )
    if not _checks.flag("candidates.is_sorted", candidates.is_sorted):
        blocks = _negative_last(blocks)
        earlier = jnp.pad(blocks, [(0, 0)] * len(rows) + [(1, 0)], constant_values=-1)[..., :-1]
        blocks = _negative_last(jnp.where(blocks == earlier, -1, blocks))
    return Candidates(blocks, block_size, is_sorted=True)


def count_columns(keys: Any, candidates: Candidates | None) -> Dim:
    """The kernels give a column of scores to each key, or else to each candidate, in order."""
    return candidates.blocks.shape[2] * candidates.block_size if candidates else keys.shape[1]


def kept(blocks: jax.Array, is_kept: jax.Array) -> jax.Array:
    """Moves the kept ones of `blocks[B, T, C]` to the front, and fills up with -1."""
    places = jnp.where(is_kept, jnp.cumsum(is_kept, -1, jnp.int32) - 1, blocks.shape[-1])
    place = jax.vmap(jax.vmap(lambda row, at: jnp.full_like(row, -1).at[at].set(row, mode="drop")))
    return place(blocks, places)


def _negative_last(blocks: jax.Array) -> jax.Array:
    return jnp.sort(blocks.view(jnp.uint32), stable=False).view(jnp.int32)
