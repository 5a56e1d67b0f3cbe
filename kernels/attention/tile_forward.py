"""Attention's forward pass for a tile of queries: an online softmax along `query_tiles`' walk."""

import triton
import triton.language as tl

from jax_dsa.kernels.attention.online_softmax import Softmax, empty_softmax, store_softmax
from jax_dsa.kernels.attention.query_tiles import (
    Context,
    count_tasks,
    has_nan,
    load_step,
    locate_rows,
    locate_task,
    member_of_rows,
    outer_step,
    plan_walk,
)
from jax_dsa.kernels.common.launch import read_size
from jax_dsa.kernels.common.tiles import LOG2_E, load_tile


@triton.jit
def attend_in_tiles(
    q: tl.tensor,
    sinks: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    unions: tl.tensor,
    owners: tl.tensor,
    union_sizes: tl.tensor,
    chunk: tl.tensor,
    capacity: tl.tensor,
    queries: tl.tensor,
    key_count: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    capacity, queries, key_count = read_size(capacity), read_size(queries), read_size(key_count)
    context = Context(
        keys, values, starts, ends, unions, owners, union_sizes, capacity, queries, key_count
    )
    tasks = count_tasks(tiles, chunk, TILING)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        place = locate_task(task, tasks, chunk, TILING)
        if _attend(q, sinks, out, lse, context, place, None, SCALE, TILING, TILING.STAGES):
            tl.debug_barrier()
            for member in tl.range(TILING.QUERIES, loop_unroll_factor=1):
                _attend(q, sinks, out, lse, context, place, member, SCALE, TILING, 1)


@triton.jit
def _attend(
    q: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    context: Context,
    place: tl.tuple,
    only: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Stores the results of all the tile's queries, or of member `only`. Do they hold a NaN?"""
    tile, in_launch, group = place
    entry, query, vector, is_row = locate_rows(tile, group, context.queries, TILING)
    walk, steps, inner_start, inner_end = plan_walk(context, in_launch, query, only, TILING)
    q_tile = load_tile(q, vector, is_row, 0, TILING.CHANNELS, TILING.PADDED_CHANNELS)
    top, total, sums = empty_softmax(vector.shape[0], TILING.PADDED_VALUE_DIM)

    if context.unions is None:
        for step in tl.range(inner_start, inner_end, num_stages=STAGES):
            keys = load_step(context, walk, entry, group, step, TILING, False)
            top, total, sums = _add_keys(top, total, sums, q_tile, keys, SCALE, False)
    for count in tl.range(0, steps - (inner_end - inner_start), num_stages=STAGES):
        edge = outer_step(count, inner_start, inner_end)
        edge_keys = load_step(context, walk, entry, group, edge, TILING, True)
        top, total, sums = _add_keys(top, total, sums, q_tile, edge_keys, SCALE, True)

    if only is not None:
        is_row &= member_of_rows(TILING) == only
    store_softmax(top, total, sums, sinks, out, lse, vector, is_row, TILING.VALUE_DIM)
    return has_nan(sums)


@triton.jit
def _add_keys(
    top: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    q_tile: tl.tensor,
    keys: tl.tuple,
    SCALE: tl.constexpr,
    MASKED: tl.constexpr,
) -> Softmax:
    """The scale is positive, so it can follow the maximum and join the exponent's multiply-add."""
    key, value, _rows, _is_key, is_owned = keys
    dots = tl.dot(q_tile, key.T)
    if MASKED:
        dots = tl.where(is_owned, dots, -float("inf"))
    new_top = tl.maximum(top, tl.max(dots, 1) * (SCALE * LOG2_E))
    weights, decay = tl.exp2(dots * (SCALE * LOG2_E) - new_top[:, None]), tl.exp2(top - new_top)
    sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
    return new_top, total * decay + tl.sum(weights, 1), sums
