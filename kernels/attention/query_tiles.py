"""A tile of neighbouring queries, and its walk over the keys that any of them sees.

The keys are a range that holds all the tile's windows, or the union of its selections. A mask says
which rows own each key. A matmul spreads a NaN even through a weight of 0, so a tile whose result
holds one walks again for each query alone, and then loads only that query's keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_dsa.kernels.common.launch import read_size, read_window
from jax_dsa.kernels.common.tiles import load_tile


class Context(NamedTuple):
    """The keys, and who sees them. Either the windows or the unions are None."""

    key_table: tl.tensor
    value_table: tl.tensor  # Triton's tuples have `values` of their own.
    starts: tl.tensor
    ends: tl.tensor
    unions: tl.tensor
    owners: tl.tensor
    union_sizes: tl.tensor
    capacity: tl.tensor
    queries: tl.tensor
    key_count: tl.tensor


@triton.jit
def count_tasks(tiles: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """There is one for each group of each of the `tiles`, or else of each tile in `chunk`."""
    count = read_size(tiles) if chunk is None else tl.load(chunk + 1) - tl.load(chunk)
    return count * TILING.GROUPS


@triton.jit
def locate_task(
    task: tl.tensor, tasks: tl.tensor, chunk: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A task's tile, that tile's number in this launch, and its group.

    Later queries tend to see more keys, so they go first, and short tasks fill the last wave.
    """
    in_launch = (tasks - 1 - task) // TILING.GROUPS
    tile = in_launch if chunk is None else in_launch + tl.load(chunk)
    return tile, in_launch, task % TILING.GROUPS


@triton.jit
def locate_rows(
    tile: tl.tensor, group: tl.tensor, queries: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's batch entry. For each row: its query, its vector in `q`, and whether it exists."""
    place = tl.arange(0, TILING.QUERIES * TILING.PADDED_HEADS)
    tiles = tl.cdiv(queries, TILING.QUERIES)
    entry, head = tl.cast(tile // tiles, tl.int64), place % TILING.PADDED_HEADS
    in_entry = tile % tiles * TILING.QUERIES + member_of_rows(TILING)
    query = entry * queries + tl.minimum(in_entry, queries - 1)
    vector = (query * TILING.GROUPS + group) * TILING.HEADS + head
    return entry, query, vector, (in_entry < queries) & (head < TILING.HEADS)


@triton.jit
def member_of_rows(TILING: tl.constexpr) -> tl.tensor:
    """Which of the tile's queries each row belongs to."""
    return tl.arange(0, TILING.QUERIES * TILING.PADDED_HEADS) // TILING.PADDED_HEADS


@triton.jit
def plan_walk(
    context: Context, in_launch: tl.tensor, query: tl.tensor, only: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tuple, tl.tensor, tl.tensor, tl.tensor]:
    """Plans the walk for all the tile's queries, or else for member `only`.

    Returns what `load_step` needs, the number of steps, and the range of those that need no mask.
    """
    KEYS: tl.constexpr = TILING.KEYS
    if context.unions is None:
        start, end = read_window(context.starts, context.ends, query, context.key_count)
        if only is not None:
            end = tl.where(member_of_rows(TILING) == only, end, start)
        first = tl.min(tl.where(start < end, start, context.key_count))
        last = tl.max(tl.where(start < end, end, first))
        steps = tl.cdiv(last - first, KEYS)
        inner_start = tl.minimum(tl.cdiv(tl.maximum(tl.max(start) - first, 0), KEYS), steps)
        inner_end = tl.maximum(tl.maximum(tl.min(end) - first, 0) // KEYS, inner_start)
        return (first, last, start, end), steps, inner_start, inner_end
    else:
        size = tl.load(context.union_sizes + in_launch)
        members = tl.full([], -1, tl.int32) if only is None else 1 << only
        walk = in_launch.to(tl.int64) * context.capacity, size, members
        return walk, tl.cdiv(size, KEYS), size * 0, size * 0


@triton.jit
def outer_step(count: tl.tensor, inner_start: tl.tensor, inner_end: tl.tensor) -> tl.tensor:
    """Numbers the steps before and after the inner range, so that one loop takes both."""
    return tl.where(count < inner_start, count, count + inner_end - inner_start)


@triton.jit
def load_step(
    context: Context,
    walk: tl.tuple,
    entry: tl.tensor,
    group: tl.tensor,
    step: tl.tensor,
    TILING: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile of keys and one of values, their rows, which exist, and the mask `[rows, keys]`."""
    place = step * TILING.KEYS + tl.arange(0, TILING.KEYS)
    if context.unions is None:
        first, last, start, end = walk
        position = first + place
        is_key = position < last if MASKED else tl.full(place.shape, True, tl.int1)
        is_owned = (position[None, :] >= start[:, None]) & (position[None, :] < end[:, None])
    else:
        offset, size, members = walk
        position = tl.load(context.unions + offset + place, place < size, 0)
        owners = tl.load(context.owners + offset + place, place < size, 0)
        is_key = owners & members != 0
        is_owned = owners[None, :] & (1 << member_of_rows(TILING))[:, None] != 0
    rows = (entry * context.key_count + position) * TILING.GROUPS + group
    key = load_tile(context.key_table, rows, is_key, 0, TILING.CHANNELS, TILING.PADDED_CHANNELS)
    value = load_tile(
        context.value_table, rows, is_key, 0, TILING.VALUE_DIM, TILING.PADDED_VALUE_DIM
    )
    return key, value, rows, is_key, is_owned


@triton.jit
def has_nan(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max((x != x).to(tl.int32), 1)) != 0


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x.to(tl.float32)) < float("inf"), x, tl.zeros_like(x))
