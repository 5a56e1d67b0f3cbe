"""The forward pass over one or two key sets, for one query at a time.

A program keeps a tile of one query's heads and one online softmax, and walks the tiles of each set
in turn. It reads windows, page tables and quantized bytes itself. When queries are few, several
programs take equal shares of the tiles that a query really has (split-KV).
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import triton
import triton.language as tl

from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._formats.key_sets import FoldedSet
from jax_dsa._formats.latent_formats import FORMATS
from jax_dsa._formats.slots import Arrays
from jax_dsa.kernels.attention.one_query import tiles_for
from jax_dsa.kernels.attention.online_softmax import (
    add_keys,
    combined,
    empty_softmax,
    split_results,
    store_softmax,
)
from jax_dsa.kernels.common.launch import launch, read_size, read_window
from jax_dsa.kernels.common.tiles import load_tile, locate_heads
from jax_dsa.kernels.key_sets import MOST_SETS
from jax_dsa.kernels.key_sets.decode import QUANTIZED_TILE, load_latents, load_rotary

_FEWEST_SLOTS = 64  # In a split.
_MOST_SPLITS = 32
_SCANNED_SLOTS = tl.constexpr(512)
_ARRAYS = "values", "scales", "page_table", "indices", "starts", "ends"


def attention(
    *,
    q: jax.Array,
    sinks: jax.Array | None,
    sets: Sequence[FoldedSet],
    scale: float,
    value_dim: int,
    **_: Any,
) -> Arrays:
    entries, queries, _groups, heads, channels = q.shape
    tiles = tiles_for(q, value_dim, is_latent=True)
    if any(each.format for each in sets):
        tiles = tiles_for(q, QUANTIZED_TILE.value, is_latent=True)
        tiles = replace(tiles, SLOTS=_slots_to_decode(sets))
    tasks = entries * queries * ceil_div(heads, tiles.HEADS)
    splits = _splits(sets, tasks, tiles.workers)
    inputs = {"q": q, "sinks": sinks if splits == 1 else None}
    sizes = {"tasks": tasks * splits, "queries": queries}
    constants: dict[str, Any] = {}
    for number in range(MOST_SETS):
        each = sets[number] if number < len(sets) else None
        inputs |= {f"{name}{number}": getattr(each, name, None) for name in _ARRAYS}
        counts = (*each.values.shape[:2], each.table.positions) if each else (0, 0, 0)
        names = (f"{name}{number}" for name in ("pages", "page_size", "positions"))
        sizes |= dict(zip(names, counts, strict=True))
        constants[f"FORMAT{number}"] = FORMATS[each.format] if each and each.format else None
        constants[f"SLOTS{number}"] = each.most_slots if each and each.indices is not None else 0
    results = launch(
        attend_to_sets,
        tasks=tasks * splits,
        inputs=inputs,
        sizes=sizes,
        outputs=split_results(q, splits, value_dim),
        **constants,
        SCALE=scale,
        SPLITS=splits,
        HEADS=heads,
        CHANNELS=channels,
        VALUE_DIM=value_dim,
        TILES=tiles,
        num_warps=tiles.warps,
        num_stages=3,
    )
    return combined(results, q, sinks, tiles.VALUE)


def _slots_to_decode(sets: Sequence[FoldedSet]) -> int:
    """The fewest that a product takes, since more would spill registers.

    Before Triton 3.8, a product with unpacked FP4 spans 32 slots, and counts each of 16 twice.
    """
    has_fp4 = any(each.format and FORMATS[each.format].code == "e2m1" for each in sets)
    major, minor = map(int, triton.__version__.split(".")[:2])
    return 32 if has_fp4 and (major, minor) < (3, 8) else 16


def _splits(sets: Sequence[FoldedSet], tasks: Dim, workers: int) -> int:
    if is_symbolic_dim(tasks):
        return 1
    slots = sum(each.most_slots for each in sets)
    useful = _MOST_SPLITS if is_symbolic_dim(slots) else ceil_div(slots, _FEWEST_SLOTS)
    return max(min(workers // tasks, useful, _MOST_SPLITS), 1)


@triton.jit
def attend_to_sets(
    q: tl.tensor,
    sinks: tl.tensor,
    values0: tl.tensor,
    scales0: tl.tensor,
    page_table0: tl.tensor,
    indices0: tl.tensor,
    starts0: tl.tensor,
    ends0: tl.tensor,
    values1: tl.tensor,
    scales1: tl.tensor,
    page_table1: tl.tensor,
    indices1: tl.tensor,
    starts1: tl.tensor,
    ends1: tl.tensor,
    tasks: tl.tensor,
    queries: tl.tensor,
    pages0: tl.tensor,
    page_size0: tl.tensor,
    positions0: tl.tensor,
    pages1: tl.tensor,
    page_size1: tl.tensor,
    positions1: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    FORMAT0: tl.constexpr,
    SLOTS0: tl.constexpr,
    FORMAT1: tl.constexpr,
    SLOTS1: tl.constexpr,
    SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    # Addresses that were hoisted out of this loop would not fit in the registers.
    for task in tl.range(tl.program_id(0), read_size(tasks), tl.num_programs(0), disable_licm=True):
        split_row, _, heads, has_head = locate_heads(task, 1, HEADS, TILES.HEADS)
        row = split_row // SPLITS
        entry = row // read_size(queries)
        query = q + row * (HEADS * CHANNELS)
        q_latent = load_tile(query, heads, has_head, 0, CHANNELS, TILES.VALUE)
        q_key = q_latent  # Without more channels, nothing reads it.
        if TILES.KEY > 0:
            q_key = load_tile(query, heads, has_head, TILES.VALUE, CHANNELS, TILES.KEY)

        start0, end0, tiles0 = _measure(indices0, starts0, ends0, positions0, row, SLOTS0, TILES)
        tiles = tiles0
        if values1 is not None:
            start1, end1, tiles1 = _measure(
                indices1, starts1, ends1, positions1, row, SLOTS1, TILES
            )
            tiles += tiles1
        share = tl.cdiv(tiles, SPLITS)
        first = (split_row % SPLITS).to(tl.int32) * share

        top, total, sums = empty_softmax(TILES.HEADS, TILES.VALUE)
        for tile in range(first, tl.minimum(first + share, tiles0)):
            chosen, has_key = _positions(indices0, start0, end0, row, tile, SLOTS0, TILES)
            rows, has_key = _rows(
                page_table0, pages0, page_size0, positions0, entry, chosen, has_key
            )
            value, dots = _score(
                values0, scales0, rows, has_key, q_latent, q_key, FORMAT0, CHANNELS, TILES
            )
            top, total, sums = add_keys(top, total, sums, dots, has_key, value, SCALE)
        if values1 is not None:
            first -= tiles0
            for tile in range(tl.maximum(first, 0), tl.minimum(first + share, tiles1)):
                chosen, has_key = _positions(indices1, start1, end1, row, tile, SLOTS1, TILES)
                rows, has_key = _rows(
                    page_table1, pages1, page_size1, positions1, entry, chosen, has_key
                )
                value, dots = _score(
                    values1, scales1, rows, has_key, q_latent, q_key, FORMAT1, CHANNELS, TILES
                )
                top, total, sums = add_keys(top, total, sums, dots, has_key, value, SCALE)
        heads += split_row * HEADS
        store_softmax(top, total, sums, sinks, out, lse, heads, has_head, VALUE_DIM)


@triton.jit
def _measure(
    indices: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    row: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A query's window, and its number of tiles: up to its last index that lies in that window."""
    start, end = read_window(starts, ends, row, read_size(positions))
    length = end - start
    if indices is not None:
        lengths = tl.zeros([_SCANNED_SLOTS], tl.int32)
        for first in range(0, SLOTS, _SCANNED_SLOTS):
            slots = first + tl.arange(0, _SCANNED_SLOTS)
            chosen = tl.load(indices + row * SLOTS + slots, slots < SLOTS, -1)
            lengths = tl.where((chosen >= start) & (chosen < end), slots + 1, lengths)
        length = tl.max(lengths)
    return start, end, tl.cdiv(length, TILES.SLOTS)


@triton.jit
def _positions(
    indices: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    SLOTS: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The positions in one tile of a query's slots, and which of them lie in its window."""
    slots = tile * TILES.SLOTS + tl.arange(0, TILES.SLOTS)
    if indices is None:
        chosen = start + slots
    else:
        chosen = tl.load(indices + row * SLOTS + slots, slots < SLOTS, -1)
    return chosen, (chosen >= start) & (chosen < end)


@triton.jit
def _rows(
    page_table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    positions: tl.tensor,
    entry: tl.tensor,
    chosen: tl.tensor,
    has_key: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Where those positions of a sequence lie in the set's values, and which hold a key."""
    size = read_size(page_size)
    if page_table is None:
        rows = entry * size + chosen
    else:
        table = page_table + entry * (read_size(positions) // size)
        page = tl.load(table + chosen // size, has_key, -1)
        rows = page.to(tl.int64) * size + chosen % size
        has_key = (page >= 0) & (page < read_size(pages))
    return rows, has_key


@triton.jit
def _score(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    has_key: tl.tensor,
    q_latent: tl.tensor,
    q_key: tl.tensor,
    FORMAT: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of values, and the products of the heads with its keys."""
    if scales is None:
        value = load_tile(values, rows, has_key, 0, CHANNELS, TILES.VALUE)
    else:
        value = load_latents(values, scales, rows, has_key, FORMAT, q_latent.dtype)
    dots = tl.dot(q_latent, value.T)
    if TILES.KEY > 0:
        if scales is None:
            key = load_tile(values, rows, has_key, TILES.VALUE, CHANNELS, TILES.KEY)
        else:
            key = load_rotary(values, rows, has_key, FORMAT, q_latent.dtype)
        dots = tl.dot(q_key, key.T, dots)
    return value, dots
