"""Attention's keys and values as rows of one table, whether they came dense or in pages."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, take
from jax_dsa._core.dims import Dim, as_int32
from jax_dsa._formats.pages import pages_of
from jax_dsa._formats.slots import merge_batch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyTable:
    """Making one copies nothing.

    Attributes:
        keys: `[B, N, G, D]`, or with a page table `[pages, page_size, G, D]`.
        values: Likewise, or None if they are the first channels of the keys.
        page_table: `[B, max_pages]`, or None.
    """

    keys: jax.Array
    values: jax.Array | None
    page_table: jax.Array | None = None

    @property
    def positions(self) -> Dim:
        """How many each sequence has."""
        return self.keys.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def rows(self) -> tuple[jax.Array, jax.Array | None]:
        """Keys `[M, G, D]` and values."""
        return jax.tree.map(merge_batch, (self.keys, self.values))

    def rows_of(self, entries: Span, positions: jax.Array) -> jax.Array:
        """The rows that hold `positions[b, n]` of those sequences, and -1 where there is none."""
        groups, size = map(as_int32, self.keys.shape[:2])
        if self.page_table is None:
            group, offset = entries.positions[:, None], positions
        else:
            group = pages_of(positions, take(self.page_table, entries), self.keys.shape[1])
            offset = positions % jnp.maximum(size, 1)
        is_row = (group >= 0) & (group < groups) & (offset >= 0) & (offset < size)
        return jnp.where(is_row, group * size + offset, -1)

    def gradients(self, totals: dict[str, jax.Array]) -> dict[str, jax.Array]:
        """Turns the float32 sums `d_keys` and `d_values` over the rows into the op's results."""
        stored = {"d_keys": self.keys, "d_values": self.values}
        suffix = "" if self.page_table is None else "_pool"
        return {
            name + suffix: totals[name].reshape(x.shape).astype(x.dtype)
            for name, x in stored.items()
            if x is not None and name in totals
        }

    def zero_sums(self, wanted: frozenset[str]) -> dict[str, jax.Array]:
        """The sums that `gradients` takes, for those of the `wanted` results that need one."""
        return {
            name: jnp.zeros(x.shape, jnp.float32)
            for name, x in zip(("d_keys", "d_values"), self.rows, strict=True)
            if x is not None and not wanted.isdisjoint({name, f"{name}_pool"})
        }
