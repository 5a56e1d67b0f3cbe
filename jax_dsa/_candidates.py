"""The blocks of keys that one layer picks for later layers to select from."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa import _checks, _windows
from jax_dsa._dims import Dim, Shape, ceil_div


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Candidates:
    """The keys that each query may select from, as a pytree. `indexer_candidates` makes one.

    Attributes:
        blocks: Integers `[..., T, C]`, in any order. Block `b` holds the `block_size` keys from
            `b * block_size` on. A negative entry holds none, and a repeated one counts once.
        block_size: A static integer.
    """

    blocks: jax.Array
    block_size: int = field(metadata={"static": True})


jax.export.register_pytree_node_serialization(
    Candidates,
    serialized_name="jax_dsa.Candidates",
    serialize_auxdata=lambda static: str(static[0]).encode(),
    deserialize_auxdata=lambda text: (int(text),),
)


def checked(candidates: Any, rows: Shape, positions: Dim) -> Candidates | None:
    """Checks the argument, and leaves distinct, ascending blocks of keys that exist, or -1."""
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
    blocks = jnp.where((blocks >= 0) & (blocks < ceil_div(positions, block_size)), blocks, -1)
    blocks = jnp.sort(blocks.view(jnp.uint32), stable=False).view(jnp.int32)  # -1 sorts last.
    earlier = jnp.pad(blocks, [(0, 0)] * len(rows) + [(1, 0)], constant_values=-1)[..., :-1]
    return replace(
        candidates, blocks=jnp.where(blocks == earlier, -1, blocks), block_size=block_size
    )
