"""Sets of keys that share one softmax: as callers give them, and as routes take them."""

from dataclasses import dataclass, field

import jax
from jax.typing import ArrayLike

from jax_dsa._core.dims import Dim
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._formats.pages import PagedKeys


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeySet:
    """Some keys, and which of them each query attends to, as a pytree.

    `sparse_mla` takes a list of these, and puts all their keys under one softmax. The fields mean
    what its arguments of the same names do.

    Attributes:
        kv: Floats `[..., N, D]`, `QuantizedLatents`, or `PagedKeys` of either.
        indices: Integers `[..., T, k]`, or None for each query's whole window.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`.
        ends: One past the last key that each query sees, likewise. It is needed without `indices`.
    """

    kv: ArrayLike | QuantizedLatents | PagedKeys
    indices: ArrayLike | None = None
    starts: ArrayLike | None = None
    ends: ArrayLike | None = None


jax.export.register_pytree_node_serialization(
    KeySet,
    serialized_name="jax_dsa.KeySet",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FoldedSet:
    """A `KeySet` with one batch axis. Nothing is clipped or filtered yet: a route does that itself.

    Attributes:
        values: `[B, N, V]`, or with a page table `[pages, page_size, V]`. They are floats of the
            queries' dtype, or with a format the bytes of `QuantizedLatents`.
        scales: Likewise, or None without a format.
        format: That of the `QuantizedLatents`, or None.
        page_table: int32 `[B, max_pages]`, or None.
        indices: int32 positions `[B, T, k]`, or None.
        starts: int32 `[B, T]`, or None.
        ends: Likewise. It is None only if there are indices.
    """

    values: jax.Array
    scales: jax.Array | None
    format: str | None = field(metadata={"static": True})
    page_table: jax.Array | None
    indices: jax.Array | None
    starts: jax.Array | None
    ends: jax.Array | None

    @property
    def table(self) -> KeyTable:
        """The rows of `values`, as one group."""
        return KeyTable(self.values[:, :, None], None, self.page_table)

    @property
    def most_slots(self) -> Dim:
        """How many keys a query can attend to."""
        return self.table.positions if self.indices is None else self.indices.shape[-1]
