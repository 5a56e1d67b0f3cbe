"""A cache of keys in pages: the view that the indexer reads, writes, slots and raw bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, Shape
from jax_dsa._core.row_op.sharding import left_to_xla, take_along_rows, vary_alike
from jax_dsa._formats import byte_layouts
from jax_dsa._formats.latents import QuantizedLatents, checked_latents
from jax_dsa._formats.quantized import Quantized, checked_vectors, is_fp4

_INT32_MAX = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKeys:
    """The keys of a batch of sequences in a shared pool: a view for one call, as a pytree.

    Position `n` of a sequence is `pool[page_table[..., n // page_size], n % page_size]`. It holds
    no key if that entry is negative or past the pool. A pool of plain floats is differentiable.

    Attributes:
        pool: `[pages, page_size, D]`: float32, bfloat16 or float16, `Quantized` for the indexer, or
            `QuantizedLatents` for `sparse_mla`. For `sparse_attention`, it is
            `[pages, page_size, G, D]`.
        page_table: Integers `[..., max_pages]`.
    """

    pool: Quantized | QuantizedLatents | jax.Array
    page_table: jax.Array

    @property
    def shape(self) -> Shape:
        """The shape `[..., max_pages * page_size, D]` of the keys that this stands for."""
        (*batch, max_pages), (_, page_size, *vector) = self.page_table.shape, self.pool.shape
        return (*batch, max_pages * page_size, *vector)


jax.export.register_pytree_node_serialization(
    PagedKeys,
    serialized_name="jax_dsa.PagedKeys",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def write_keys[Pool: (Quantized, QuantizedLatents, jax.Array)](
    pool: Pool, keys: Pool, slots: ArrayLike, *, implementation: str | None = None
) -> Pool:
    """Returns `pool` with `keys` written to `slots`, in place if `jax.jit` donates the pool.

    Plain floats are differentiable.

    Args:
        pool: `[pages, page_size, D]`, or `[pages, page_size, G, D]` for grouped heads: `Quantized`,
            `QuantizedLatents`, or float32, bfloat16 or float16.
        keys: `[..., D]` or `[..., G, D]`, in the pool's format.
        slots: Integers `[...]`, each `page * page_size + offset`. Those that are negative or past
            the pool are dropped. The others must differ from each other.
        implementation: `"xla"` or None.

    Returns:
        The new pool, of the same shape and format.

    Raises:
        TypeError: A dtype is wrong, or `keys` and `pool` differ in format.
        ValueError: A shape is wrong, or `implementation` is another name.
    """
    pool = _shaped_as_pool("pool", _in_any_format("pool", pool), "D", "G, D")
    checks.plain_jax(implementation)
    return _written(pool, _in_any_format("keys", keys), checks.integers("slots", slots))


@partial(jax.jit, inline=True)
def _written(pool: Any, keys: Any, slots: jax.Array) -> Any:
    pages, page_size, *vector = pool.shape
    if _format(keys) != _format(pool):
        raise TypeError(f"keys must be {_format(pool)} as the pool is, got {_format(keys)}")
    if keys.shape != (expected := (*slots.shape, *vector)):
        raise ValueError(f"keys must have shape {expected} for these slots, got {keys.shape}")
    if 0 in (*pool.shape, *slots.shape):
        return pool
    page, offset = jnp.where(slots < 0, pages, slots // page_size), slots % page_size

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        if old.dtype.itemsize > 1 or _is_explicit(old) or _is_explicit(new):
            return _scatter(old, new, page, offset)
        # On CPU, a scatter of 8-bit floats makes a wider copy of the whole pool.
        return lax.platform_dependent(old, new, page, offset, cpu=_write_in_turn, default=_scatter)

    return jax.tree.map(write, pool, keys)


def physical_slots(
    indices: ArrayLike, page_table: ArrayLike, page_size: int, *, implementation: str | None = None
) -> jax.Array:
    """Turns positions in sequences into slots in a pool, `page * page_size + offset`.

    Args:
        indices: Integer positions `[..., T, k]`.
        page_table: Integers `[..., max_pages]`, with an axis for each batch axis of `indices` (size
            1 broadcasts). It may also have the `T` axis, or be one table for all rows.
        page_size: The static number of keys in a page.
        implementation: `"xla"` or None.

    Returns:
        int32 slots `[..., T, k]`, with -1 for a position that is negative, past the table or on a
        negative page.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or an option is wrong.
    """
    indices = checks.integers("indices", indices, "k")
    table = checks.integers("page_table", page_table, "max_pages")
    page_size = checks.count("page_size", page_size, least=1)
    checks.plain_jax(implementation)
    if table.ndim not in (1, indices.ndim - 1, indices.ndim):
        raise ValueError(
            f"page_table must have one axis for each batch axis of indices {indices.shape}, "
            f"then max_pages, got {table.shape}"
        )
    return slots_of(indices, table, page_size)


@partial(jax.jit, static_argnames="page_size", inline=True)
def slots_of(indices: jax.Array, table: jax.Array, page_size: int) -> jax.Array:
    table = lax.expand_dims(table, range(table.ndim - 1, indices.ndim - 1))
    rows = checks.batch_shape(indices=indices.shape[:-1], page_table=table.shape[:-1])
    page = pages_of(indices, table, page_size)
    offset = indices % page_size
    is_slot = (page >= 0) & (page <= (_INT32_MAX - offset) // page_size)
    slots = jnp.where(is_slot, page * page_size + offset, -1)
    return jnp.broadcast_to(slots, (*rows, indices.shape[-1]))


def pool_to_bytes(
    pool: Quantized | QuantizedLatents,
    *,
    layout: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Copies a pool into one array: in DeepGEMM's layout, or for latents in one of FlashMLA's.

    Args:
        pool: `[pages, page_size, D]`: `Quantized` or `QuantizedLatents`.
        layout: `"inline"` keeps each key's bytes together. `"split"` keeps all the values of a page
            first, and then all its scales. The two V4.1 formats exist in both, so they need it.
            The two V3.2 formats are inline. `"v4"` and `Quantized` pools are split.
        implementation: `"xla"` or None.

    Returns:
        uint8 `[pages, page_size, 1, bytes]`. A `Quantized` key takes `D + 4` bytes in FP8, and
        `D / 2 + D / 32` in FP4. Split latents are `[pages, page_stride]` instead, because
        [their pages are padded](formats.md#flashmlas-cache-layouts).

    Raises:
        TypeError: `pool` is not quantized, or has a dtype of no format.
        ValueError: A shape or an option is wrong.
    """
    if not isinstance(pool, Quantized | QuantizedLatents):
        raise TypeError(f"pool must be Quantized or QuantizedLatents, got {type(pool).__name__}")
    pool = _shaped_as_pool("pool", _in_any_format("pool", pool), "D")
    checks.plain_jax(implementation)
    if isinstance(pool, QuantizedLatents):
        return byte_layouts.to_flashmla(pool, layout)
    return byte_layouts.to_deepgemm(pool, layout)


def pool_from_bytes(
    cache: ArrayLike,
    *,
    channels: int = 128,
    format: str | None = None,
    layout: str | None = None,
    implementation: str | None = None,
) -> Any:
    """Copies a cache of DeepGEMM's or FlashMLA's into a pool. It is the inverse of `pool_to_bytes`.

    Args:
        cache: uint8 `[pages, page_size, 1, bytes]`. Split latents may also be
            `[pages, page_stride]`, with or without their padding.
        channels: The head size `D` of DeepGEMM's cache. The bytes of a key then tell its format:
            132 for FP8 and 68 for FP4, at 128 channels.
        format: For FlashMLA's cache, the format of its `QuantizedLatents`. The bytes of a key
            cannot tell it, since two formats take 528.
        layout: `"inline"` or `"split"`, as for `pool_to_bytes`. The two V4.1 formats need it.
        implementation: `"xla"` or None.

    Returns:
        `[pages, page_size, D]`: `Quantized`, or with a `format`, `QuantizedLatents`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shape of `cache` does not fit the format, or an option is wrong.
    """
    cache = checks.array("cache", cache, [jnp.uint8])
    channels = checks.count("channels", channels, least=1)
    checks.plain_jax(implementation)
    if format is None:
        return byte_layouts.from_deepgemm(cache, channels, layout)
    pool = byte_layouts.from_flashmla(cache, format, layout)
    if channels not in (128, pool.shape[-1]):
        raise ValueError(f"channels must be {pool.shape[-1]} for {format!r}, got {channels}")
    return pool


def checked_pages(
    name: str, keys: PagedKeys, vector: str = "D", check: Callable[..., Any] = checked_vectors
) -> PagedKeys:
    """`check` is that of the vectors in the pool."""
    table = checks.integers(f"{name}.page_table", keys.page_table, "max_pages")
    pool = check(f"{name}.pool", keys.pool, "D")
    return PagedKeys(_shaped_as_pool(f"{name}.pool", pool, vector), table)


def stored(keys: Any) -> Any:
    """The vectors behind keys that may be paged."""
    return keys.pool if isinstance(keys, PagedKeys) else keys


def pages_of(positions: jax.Array, table: jax.Array, page_size: Dim) -> jax.Array:
    """The entry of `table[..., max_pages]` for each of `positions[..., n]`, or -1 for none."""
    if table.shape[-1] == 0 or page_size == 0:
        return jnp.full_like(positions, -1)
    entry = positions // page_size
    is_entry = (entry >= 0) & (entry < table.shape[-1])
    page = take_along_rows(table, jnp.where(is_entry, entry, 0))
    return jnp.where(is_entry, page, -1)


def _scatter(pool: jax.Array, keys: jax.Array, page: jax.Array, offset: jax.Array) -> jax.Array:
    def scatter(pool: jax.Array, keys: jax.Array, *places: jax.Array) -> jax.Array:
        return pool.at[places].set(keys, mode="drop")

    if not _is_explicit(pool):
        return scatter(pool, keys, page, offset)
    # The scatter's own `out_sharding` does not reach its derivative.
    return left_to_xla(scatter, jax.typeof(pool).sharding)(pool, keys, page, offset)


def _write_in_turn(
    pool: jax.Array, keys: jax.Array, page: jax.Array, offset: jax.Array
) -> jax.Array:
    keys, page, offset = keys.reshape(page.size, 1, *pool.shape[2:]), page.ravel(), offset.ravel()
    valid_first = jnp.argsort(page)

    def write(turn: jax.Array, pool: jax.Array) -> jax.Array:
        row = valid_first[turn]
        corner: Any = page[row], offset[row], *[np.int32(0)] * (pool.ndim - 2)
        return lax.dynamic_update_slice(pool, keys[row][None], corner)

    pool, _, _ = vary_alike((pool, keys, page))
    return lax.fori_loop(0, jnp.sum(page < pool.shape[0]), write, pool)


def _is_explicit(x: jax.Array) -> bool:
    return bool(jax.typeof(x).sharding.mesh.explicit_axes)


def _in_any_format(name: str, x: Any) -> Any:
    return (checked_latents if isinstance(x, QuantizedLatents) else checked_vectors)(name, x, "D")


def _shaped_as_pool(name: str, pool: Any, *vectors: str) -> Any:
    """`vectors` are the forms that the axes of one slot may take, such as "G, D"."""
    if len(pool.shape) not in [3 + axes.count(",") for axes in vectors]:
        takes = " or ".join(f"[pages, page_size, {axes}]" for axes in vectors)
        raise ValueError(f"{name} must have shape {takes}, got {pool.shape}")
    return pool


def _format(x: Quantized | QuantizedLatents | jax.Array) -> str:
    if isinstance(x, QuantizedLatents):
        return f"QuantizedLatents of {x.format!r}"
    if isinstance(x, Quantized):
        return "FP4" if is_fp4(x) else "FP8"
    return x.dtype.name
