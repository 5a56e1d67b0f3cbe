"""Attention's gradients for a tile of queries, along `query_tiles`' walk.

A key's weight is `exp2(logit - shift)`, and the gradient of its dot product is that times
`scale * d_weight + bias`. Over a union, the tile also adds to each key's gradient, once for all its
queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jax_dsa.kernels.attention.query_tiles import (
    Context,
    count_tasks,
    finite,
    has_nan,
    load_step,
    locate_rows,
    locate_task,
    member_of_rows,
    outer_step,
    plan_walk,
)
from jax_dsa.kernels.common.launch import read_size
from jax_dsa.kernels.common.tiles import LOG2_E, add_tile, load_tile, store_tile


class Heads(NamedTuple):
    """What the backward pass knows of each head of each query."""

    q: tl.tensor
    d_out: tl.tensor
    shift: tl.tensor
    bias: tl.tensor


class Totals(NamedTuple):
    """Where a tile adds the gradients that are wanted. Only exact sums have rounders."""

    d_keys: tl.tensor
    key_rounders: tl.tensor
    d_values: tl.tensor
    value_rounders: tl.tensor


@triton.jit
def load_heads(
    heads: Heads, vector: tl.tensor, is_row: tl.tensor, TILING: tl.constexpr, FINITE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """With `FINITE`, a NaN stays in the shift alone, where the mask keeps it from others' keys."""
    q = load_tile(heads.q, vector, is_row, 0, TILING.CHANNELS, TILING.PADDED_CHANNELS)
    d_out = load_tile(heads.d_out, vector, is_row, 0, TILING.VALUE_DIM, TILING.PADDED_VALUE_DIM)
    if FINITE:
        q, d_out = finite(q), finite(d_out)
    shift = tl.load(heads.shift + vector, is_row, float("inf"))
    return q, d_out, shift, tl.load(heads.bias + vector, is_row, 0)


@triton.jit
def differentiate_tiles(
    q: tl.tensor,
    d_out: tl.tensor,
    shift: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    unions: tl.tensor,
    owners: tl.tensor,
    union_sizes: tl.tensor,
    chunk: tl.tensor,
    key_rounders: tl.tensor,
    value_rounders: tl.tensor,
    capacity: tl.tensor,
    queries: tl.tensor,
    key_count: tl.tensor,
    tiles: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    d_q: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    heads = Heads(q, d_out, shift, bias)
    capacity, queries, key_count = read_size(capacity), read_size(queries), read_size(key_count)
    context = Context(
        keys, values, starts, ends, unions, owners, union_sizes, capacity, queries, key_count
    )
    totals = Totals(d_keys, key_rounders, d_values, value_rounders)
    tasks = count_tasks(tiles, chunk, TILING)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        place = locate_task(task, tasks, chunk, TILING)
        if _differentiate(heads, d_q, totals, context, place, None, SCALE, TILING, TILING.STAGES):
            tl.debug_barrier()
            for member in tl.range(TILING.QUERIES, loop_unroll_factor=1):
                no_totals = Totals(None, None, None, None)  # The first walk has added to them.
                _differentiate(heads, d_q, no_totals, context, place, member, SCALE, TILING, 1)


@triton.jit
def _differentiate(
    heads: Heads,
    d_q: tl.tensor,
    totals: Totals,
    context: Context,
    place: tl.tuple,
    only: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Stores `d_q` for all the tile's queries, or for member `only`. Does it hold a NaN?"""
    tile, in_launch, group = place
    entry, query, vector, is_row = locate_rows(tile, group, context.queries, TILING)
    walk, steps, inner_start, inner_end = plan_walk(context, in_launch, query, only, TILING)
    # An addition to the keys cannot be taken back, so it must be right the first time.
    rows = load_heads(heads, vector, is_row, TILING, context.unions is not None)
    WIDTH: tl.constexpr = TILING.PADDED_CHANNELS
    sums = tl.zeros([vector.shape[0], WIDTH], tl.float32)

    if context.unions is None:
        for step in tl.range(inner_start, inner_end, num_stages=STAGES):
            keys = load_step(context, walk, entry, group, step, TILING, False)
            sums = _add_keys(sums, totals, rows, keys, SCALE, TILING, False)
    for count in tl.range(0, steps - (inner_end - inner_start), num_stages=STAGES):
        edge = outer_step(count, inner_start, inner_end)
        edge_keys = load_step(context, walk, entry, group, edge, TILING, True)
        sums = _add_keys(sums, totals, rows, edge_keys, SCALE, TILING, True)

    if only is not None:
        is_row &= member_of_rows(TILING) == only
    store_tile(d_q, vector, is_row, 0, TILING.CHANNELS, sums)
    return has_nan(sums)


@triton.jit
def _add_keys(
    sums: tl.tensor,
    totals: Totals,
    rows: tl.tuple,
    keys: tl.tuple,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    q, d_out, shift, bias = rows
    key, value, key_rows, is_key, is_owned = keys
    weights = tl.exp2(tl.dot(q, key.T) * (SCALE * LOG2_E) - shift[:, None])
    d_dots = weights * (tl.dot(d_out, value.T) * SCALE + bias[:, None])
    if MASKED:
        weights, d_dots = tl.where(is_owned, weights, 0), tl.where(is_owned, d_dots, 0)
    d_dots = d_dots.to(key.dtype)
    if totals.d_keys is not None:
        d_key = tl.dot(d_dots.T, q)
        add_tile(totals.d_keys, totals.key_rounders, key_rows, is_key, 0, TILING.CHANNELS, d_key)
    if totals.d_values is not None:
        d_value = tl.dot(weights.to(key.dtype).T, d_out)
        add_tile(
            totals.d_values,
            totals.value_rounders,
            key_rows,
            is_key,
            0,
            TILING.VALUE_DIM,
            d_value,
        )
    return tl.dot(d_dots, key, sums)
