"""Rings: the parts of a cache that keep something for only the last tokens of a sequence."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa.nnx._layers.layout import Layout
from jax_dsa.nnx._layers.runs import delayed, places


@dataclass(frozen=True)
class Rings:
    """Reads and writes `[rows, size, D]`, where position `p` takes slot `p % size` of a row.

    That row is the batch's own in a dense cache. In a paged one it is the sequence's if the call
    names the sequences, and otherwise that of the page on which the position lies.
    """

    layout: Layout
    size: int

    @property
    def resumed_at(self) -> jax.Array:
        """The first position of each sequence in this call: `[B, T]` if packed, else `[B, 1]`."""
        layout = self.layout
        first = jnp.where(layout.positions < 0, -1, layout.positions - layout.earlier)
        return first if layout.is_packed else first.max(1, keepdims=True, initial=-1)

    def columns(self, positions: jax.Array) -> jax.Array:
        """Where `positions[B, T, k]` lie in `by_column`, with -1 for negative ones."""
        slots = self._ring_of(positions) * self.size + positions % self.size
        return jnp.where(positions < 0, -1, slots)

    def by_column(self, stored: Any) -> Any:
        return self._rows.by_column(stored)

    def read(self, stored: Any, positions: jax.Array) -> Any:
        """What the slots of `positions[B, T, k]` hold. Later tokens may have taken them."""
        columns = self.columns(positions)
        return jax.tree.map(lambda part: self._rows.read(part, columns), stored)

    def write[T](self, stored: T, new: T) -> T:
        """Of the tokens `new[B, T, D]` that share a slot, only the last one is written."""
        columns = self.columns(self.layout.positions[..., None])[..., 0]
        is_replaced = delayed(self.layout.earlier, -self.size) >= self.size
        if self._follows_pages:
            is_replaced &= delayed(columns, -self.size) == columns
        return self._rows.write(stored, new, jnp.where(is_replaced, -1, columns))

    @property
    def _follows_pages(self) -> bool:
        return self.layout.page_table is not None and self.layout.sequences is None

    @property
    def _rows(self) -> Layout:
        """The layout in which the rings are the rows or the pages."""
        if self._follows_pages:
            return self.layout
        return replace(self.layout, page_table=self.layout.sequences)

    def _ring_of(self, positions: jax.Array) -> jax.Array | int:
        """An entry of the page table of `_rows`."""
        layout = self.layout
        if self._follows_pages:
            assert layout.length is not None
            starts = layout.starts[..., None] if layout.is_packed else 0
            return (starts + positions // layout.compression) // layout.length
        return places(layout.positions)[..., None] if layout.is_packed else 0
