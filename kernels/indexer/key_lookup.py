"""Finds the key behind a column of scores, through a query's candidates and a page table.

A column is a position, unless there are candidates. Then the columns list their keys in order.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.chunks import Span
from jax_dsa._core.dims import Dim, as_int32
from jax_dsa._formats.candidates import Candidates, count_columns
from jax_dsa._formats.pages import PagedKeys, stored
from jax_dsa._formats.quantized import Quantized, as_bits, is_fp4
from jax_dsa.kernels.common.launch import read_window


class Lookup(NamedTuple):
    """The kernel arguments of `lookup_arguments`. The pointers may be None."""

    starts: tl.tensor
    ends: tl.tensor
    page_table: tl.tensor
    blocks: tl.tensor
    origins: tl.tensor
    first_entry: tl.tensor
    positions: tl.tensor
    pages: tl.tensor
    columns: tl.tensor


def lookup_arguments(
    keys: Any,
    entries: Span | None,
    candidates: Candidates | None,
    starts: jax.Array | None,
    ends: jax.Array | None,
) -> tuple[dict[str, Any], dict[str, Dim], dict[str, int]]:
    """The inputs, sizes and constants from which a kernel makes its `Lookup`."""
    is_paged = isinstance(keys, PagedKeys)
    pages, page_size = keys.pool.shape[:2] if is_paged else (0, 1)
    inputs = {
        "starts": starts,
        "ends": ends,
        "page_table": keys.page_table if is_paged else None,
        "blocks": candidates and candidates.blocks,
        "origins": candidates and candidates.origins,
        "first_entry": first_entry_of(keys, entries),
    }
    sizes = {"positions": keys.shape[1], "pages": pages, "columns": count_columns(keys, candidates)}
    block_size = candidates.block_size if candidates else 1
    return inputs, sizes, {"PAGE_SIZE": page_size, "BLOCK_SIZE": block_size}


def first_entry_of(keys: Any, entries: Span | None) -> jax.Array | None:
    return None if entries is None or entries.size == keys.shape[0] else entries.start


def column_ends(
    keys: Any, candidates: Candidates | None, ends: jax.Array | None
) -> jax.Array | None:
    """The ends of `column_window`, for a selector that reads the scores."""
    if candidates is None or candidates.origins is None:
        return ends
    positions, columns = as_int32(keys.shape[1]), as_int32(count_columns(keys, candidates))
    end = positions if ends is None else jnp.clip(ends, 0, positions)
    return end - jnp.clip(candidates.origins, end - columns, end)


def arrays_of(x: jax.Array | Quantized | PagedKeys) -> tuple[jax.Array, jax.Array | None]:
    """Values and scales, in types that Triton has."""
    x = stored(x)
    if not isinstance(x, Quantized):
        return x, None
    return x.values, as_bits(x.scales) if is_fp4(x) else x.scales


@triton.jit
def column_window(lookup: Lookup, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if lookup.blocks is None:
        return read_window(lookup.starts, lookup.ends, row, lookup.columns)
    elif lookup.origins is None:  # Candidates ascend, so no key's column lies beyond its position.
        return read_window(None, lookup.ends, row, lookup.columns)
    else:  # Nor beyond its distance from the origin.
        zero, end = read_window(None, lookup.ends, row, lookup.positions)
        origin = tl.load(lookup.origins + row)
        return zero, end - tl.minimum(tl.maximum(origin, end - lookup.columns), end)


@triton.jit
def locate(
    lookup: Lookup,
    entry: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each column's position, its row in the keys' array, and whether it holds a key."""
    position = column
    if lookup.blocks is not None:
        blocks = lookup.blocks + row * (lookup.columns // BLOCK_SIZE)
        block = tl.load(blocks + column // BLOCK_SIZE, mask, other=0)
        if lookup.origins is None:
            position = block * BLOCK_SIZE + column % BLOCK_SIZE
            start, end = read_window(lookup.starts, lookup.ends, row, lookup.positions)
            in_reach = (block >= 0) & (block <= end // BLOCK_SIZE)
        else:
            distance = block.to(tl.int64) * BLOCK_SIZE + column % BLOCK_SIZE
            wide_position = distance + tl.load(lookup.origins + row)
            position = wide_position.to(tl.int32)
            start, end = read_window(lookup.starts, lookup.ends, row, lookup.positions)
            in_reach = (distance >> 31 == 0) & (wide_position < end)
        mask &= in_reach & (position >= start) & (position < end)
    if lookup.first_entry is not None:
        entry += tl.load(lookup.first_entry)
    if lookup.page_table is None:
        return position, entry * lookup.positions + position, mask
    else:
        table = lookup.page_table + entry * (lookup.positions // PAGE_SIZE)
        page = tl.load(table + position.to(tl.uint32) // PAGE_SIZE, mask, other=0).to(tl.uint32)
        slot = page.to(tl.int64) * PAGE_SIZE + position.to(tl.uint32) % PAGE_SIZE
        return position, slot, mask & (page < lookup.pages.to(tl.uint32))


@triton.jit
def locate_tile(
    lookup: Lookup,
    entry: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    KEYS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The rows in the keys' array for a tile of columns, and which of them hold a key."""
    if lookup.blocks is None and PAGE_SIZE % KEYS == 0:
        first = tile * KEYS
        _, slot, is_key = locate(lookup, entry, row, first, first < lookup.columns, PAGE_SIZE, 1)
        return slot + tl.arange(0, KEYS), is_key.broadcast_to(KEYS)
    else:
        column = tile * KEYS + tl.arange(0, KEYS)
        in_row = column < lookup.columns
        _, slot, is_key = locate(lookup, entry, row, column, in_row, PAGE_SIZE, BLOCK_SIZE)
        return slot, is_key
