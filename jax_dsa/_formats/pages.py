"""A cache of keys in pages: the view that the indexer reads, writes, slots and raw bytes."""

import math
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
from jax_dsa._core.row_op.sharding import take_along_rows, vary_alike
from jax_dsa._formats import fp4
from jax_dsa._formats.quantized import Quantized, as_bits, checked_vectors, is_fp4

_INT32_MAX = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKeys:
    """The keys of a batch of sequences in a shared pool: a view for one call, as a pytree.

    Position `n` of a sequence is `pool[page_table[..., n // page_size], n % page_size]`. It holds
    no key if that entry is negative or past the pool. A pool of plain floats is differentiable.

    Attributes:
        pool: `[pages, page_size, D]`: `Quantized`, or float32, bfloat16 or float16. For
            `sparse_attention`, it is `[pages, page_size, G, D]`.
        page_table: Integers `[..., max_pages]`.
    """

    pool: Quantized | jax.Array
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


def write_keys[Pool: (Quantized, jax.Array)](
    pool: Pool, keys: Pool, slots: ArrayLike, *, implementation: str | None = None
) -> Pool:
    """Returns `pool` with `keys` written to `slots`, in place if `jax.jit` donates the pool.

    Plain floats are differentiable.

    Args:
        pool: `[pages, page_size, D]`, or `[pages, page_size, G, D]` for grouped heads: `Quantized`,
            or float32, bfloat16 or float16.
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
    pool, keys = _checked_pool("pool", pool, "D", "G, D"), checked_vectors("keys", keys, "D")
    checks.plain_jax(implementation)
    return _written(pool, keys, checks.integers("slots", slots))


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


def pool_to_bytes(pool: Quantized, *, implementation: str | None = None) -> jax.Array:
    """Copies a pool into DeepGEMM's layout, uint8 `[pages, page_size, 1, bytes]`.

    Despite that shape, each page holds all its values first, and then all its scales.

    Args:
        pool: `Quantized` `[pages, page_size, D]`, FP8 or FP4.
        implementation: `"xla"` or None.

    Returns:
        uint8 `[pages, page_size, 1, bytes]`. A key takes `D + 4` bytes in FP8, and
        `D / 2 + D / 32` in FP4.

    Raises:
        TypeError: `pool` is not `Quantized`, or has a dtype of neither format.
        ValueError: A shape is wrong, or `implementation` is another name.
    """
    if not isinstance(pool, Quantized):
        raise TypeError(f"pool must be Quantized, got {type(pool).__name__}")
    pool = _checked_pool("pool", pool, "D")
    checks.plain_jax(implementation)
    return _to_cache(pool)


@partial(jax.jit, inline=True)
def _to_cache(pool: Quantized) -> jax.Array:
    pages, page_size, _ = pool.shape
    parts = [_as_bytes(x) for x in (pool.values, pool.scales)]
    joined = jnp.concatenate([x.reshape(pages, math.prod(x.shape[1:])) for x in parts], axis=1)
    return joined.reshape(pages, page_size, 1, sum(x.shape[2] for x in parts))


def pool_from_bytes(
    cache: ArrayLike, *, channels: int = 128, implementation: str | None = None
) -> Quantized:
    """Copies a cache in DeepGEMM's layout into a pool. It is the inverse of `pool_to_bytes`.

    Args:
        cache: uint8 `[pages, page_size, 1, bytes]`. The bytes of a key tell its format: 132 for FP8
            and 68 for FP4, at 128 channels.
        channels: The head size `D`.
        implementation: `"xla"` or None.

    Returns:
        `Quantized` `[pages, page_size, D]`, FP8 or FP4.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: The shape of `cache` fits neither format, or an option is wrong.
    """
    cache = checks.array("cache", cache, [jnp.uint8])
    channels = checks.count("channels", channels, least=1)
    checks.plain_jax(implementation)
    formats = {channels + 4: (channels, jnp.float8_e4m3fn, jnp.float32)}
    if channels % fp4.BLOCK == 0:
        fp4_bytes = channels // 2 + channels // fp4.BLOCK
        formats[fp4_bytes] = (channels // 2, jnp.uint8, jnp.float8_e8m0fnu)
    if cache.ndim != 4 or cache.shape[2] != 1 or cache.shape[3] not in formats:
        raise ValueError(
            f"cache must have shape [pages, page_size, 1, {' or '.join(map(str, formats))}] "
            f"for {channels} channels, got {cache.shape}"
        )
    return _from_cache(cache, *formats[cache.shape[3]])


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _from_cache(
    cache: jax.Array, value_bytes: int, value_dtype: Any, scale_dtype: Any
) -> Quantized:
    pages, page_size, _, key_bytes = cache.shape
    cache, border = cache.reshape(pages, page_size * key_bytes), page_size * value_bytes
    return Quantized(
        cache[:, :border].reshape(pages, page_size, value_bytes).view(value_dtype),
        _from_bytes(
            cache[:, border:].reshape(pages, page_size, key_bytes - value_bytes), scale_dtype
        ),
    )


def _as_bytes(x: jax.Array) -> jax.Array:
    """Little-endian. It shifts, as a bitcast between widths cannot be exported symbolically."""
    bits = as_bits(x)
    parts = [bits >> 8 * place for place in range(x.dtype.itemsize)]
    return jnp.concatenate(parts, axis=-1).astype(jnp.uint8)


def _from_bytes(data: jax.Array, dtype: Any) -> jax.Array:
    if dtype == jnp.float32:
        parts = [data[..., place, None].astype(jnp.uint32) << 8 * place for place in range(4)]
        data = parts[0] | parts[1] | parts[2] | parts[3]
    return data.view(dtype)


def checked_pages(name: str, keys: PagedKeys, vector: str = "D") -> PagedKeys:
    table = checks.integers(f"{name}.page_table", keys.page_table, "max_pages")
    return PagedKeys(_checked_pool(f"{name}.pool", keys.pool, vector), table)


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
    automatic = jax.sharding.auto_axes(scatter, out_sharding=jax.typeof(pool).sharding)
    return automatic(pool, keys, page, offset)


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


def _checked_pool(name: str, pool: Any, *vectors: str) -> Any:
    """`vectors` are the forms that the axes of one slot may take, such as "G, D"."""
    pool = checked_vectors(name, pool, "D")
    if len(pool.shape) not in [3 + axes.count(",") for axes in vectors]:
        takes = " or ".join(f"[pages, page_size, {axes}]" for axes in vectors)
        raise ValueError(f"{name} must have shape {takes}, got {pool.shape}")
    return pool


def _format(x: Quantized | jax.Array) -> str:
    if isinstance(x, Quantized):
        return "FP4" if is_fp4(x) else "FP8"
    return x.dtype.name
