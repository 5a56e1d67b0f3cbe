"""The indexer's scores for queries that do not share their keys, as in decoding.

Reading the keys is the cost here. Every program adds up the tiles of keys that the windows cover
and takes an equal share of them, so neither ragged lengths nor a wide page table leave it idle.
Keys may be paged, FP4, or a query's own candidates. Only the columns inside a window are written.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.chunks import Span
from jax_dsa._core.dims import ceil_div, is_symbolic_dim, max_dim, min_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats.candidates import Candidates
from jax_dsa._formats.pages import stored
from jax_dsa._formats.quantized import Quantized, is_fp4, product_dtype
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.indexer import fp4, tiling
from jax_dsa.kernels.indexer.head_sum import PRODUCT_TYPES, sum_heads
from jax_dsa.kernels.indexer.key_lookup import (
    Lookup,
    arrays_of,
    column_window,
    locate_tile,
    lookup_arguments,
)

_LARGEST_GROUP = 256  # The tiles of queries that one set of programs shares out.


@dataclass(frozen=True)
class _Tiling:
    HEADS: int
    CHANNELS: int
    PADDED_HEADS: int
    PADDED_CHANNELS: int
    QUERIES: int
    KEYS: int
    PAGE_SIZE: int
    BLOCK_SIZE: int


def stream_scores(
    keys: Any,
    entries: Span | None,
    *,
    q: Any,
    weights: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    candidates: Candidates | None = None,
    onto: jax.Array | None = None,
) -> jax.Array:
    """Scores `[B, T, columns]`. Outside the windows they are those of `onto`, or undefined."""
    inputs, sizes, constants = lookup_arguments(keys, entries, candidates, starts, ends)
    keys = stored(keys)
    if is_fp4(q) and not is_fp4(keys):
        q = q.dequantize(jnp.bfloat16)
    count, rows, heads, channels = q.shape
    in_fp8 = isinstance(q, Quantized) and isinstance(keys, Quantized)
    wide = jnp.dtype(product_dtype(q, keys))
    padded_heads = max(triton.next_power_of_2(heads), 8)
    queries = 1 if candidates else triton.next_power_of_2(4 if is_symbolic_dim(rows) else rows)
    tiles = tiling.choose(channels, 1 if in_fp8 else wide.itemsize, most_stages=5 if in_fp8 else 3)
    queries = min(queries, max(tiles.columns // padded_heads, 1))

    query_tiles = count * ceil_div(rows, queries)
    group = _LARGEST_GROUP if is_symbolic_dim(query_tiles) else min(query_tiles, _LARGEST_GROUP)
    resident = 3 if in_fp8 and not is_fp4(keys) else 2
    if in_fp8 and queries * padded_heads <= 64:
        resident = 4
    if channels > tiling.NARROW:
        resident = max(resident - 1, 2)
    most_tiles = min_dim(query_tiles, group) * ceil_div(sizes["columns"], tiles.keys)
    shares = max_dim(min_dim(resident * multiprocessors(), most_tiles), 1)
    scores = jax.ShapeDtypeStruct((count, rows, sizes["columns"]), jnp.float32)
    return launch(
        stream_keys,
        tasks=ceil_div(query_tiles, triton.next_power_of_2(group)) * shares,
        inputs={
            **dict(zip(("q", "q_scales"), arrays_of(q), strict=True)),
            **dict(zip(("keys", "key_scales"), arrays_of(keys), strict=True)),
            "weights": weights,
            **inputs,
        },
        sizes={"entries": count, "rows": rows, "shares": shares, **sizes},
        outputs={"scores": scores if onto is None else onto},
        TILING=_Tiling(
            **constants,
            HEADS=heads,
            CHANNELS=channels,
            PADDED_HEADS=padded_heads,
            PADDED_CHANNELS=max(triton.next_power_of_2(channels), 128 if is_fp4(keys) else 32),
            QUERIES=queries,
            KEYS=tiles.keys,
        ),
        GROUP=triton.next_power_of_2(group),
        IN_FP8=in_fp8,
        WIDE=PRODUCT_TYPES[wide.name],
        STAGES=tiles.stages,
        num_warps=4,
        num_stages=1,
        backend_options={"maxnreg": min(512 // resident // 8 * 8, 255)},
    )["scores"]


class _Operands(NamedTuple):
    q: tl.tensor
    q_scales: tl.tensor
    keys: tl.tensor
    key_scales: tl.tensor
    weights: tl.tensor
    scores: tl.tensor
    rows: tl.tensor


@triton.jit
def stream_keys(
    q: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    origins: tl.tensor,
    first_entry: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    shares: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    columns: tl.tensor,
    scores: tl.tensor,
    TILING: tl.constexpr,
    GROUP: tl.constexpr,
    IN_FP8: tl.constexpr,
    WIDE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows, shares, columns = read_size(rows), read_size(shares), read_size(columns)
    positions, pages = read_size(positions), read_size(pages)
    lookup = Lookup(
        starts, ends, page_table, blocks, origins, first_entry, positions, pages, columns
    )
    operands = _Operands(q, q_scales, keys, key_scales, weights, scores, rows)
    QUERIES: tl.constexpr = TILING.QUERIES
    KEYS: tl.constexpr = TILING.KEYS
    query_tiles = read_size(entries) * tl.cdiv(rows, QUERIES)

    for task in range(tl.program_id(0), tl.cdiv(query_tiles, GROUP) * shares, tl.num_programs(0)):
        # Lay the tiles of keys that a group of queries sees end to end, and find this share.
        first_of_group = task // shares * GROUP
        member = first_of_group + tl.arange(0, GROUP)
        row = _row(
            tl.minimum(member, query_tiles - 1)[:, None], tl.arange(0, QUERIES), rows, QUERIES
        )
        start, end = column_window(lookup, row)
        lowest = tl.min(tl.where(start < end, start, columns), 1) // KEYS
        highest = tl.cdiv(tl.max(tl.where(start < end, end, 0), 1), KEYS)
        tiles = tl.where(member < query_tiles, tl.maximum(highest - lowest, 0), 0)
        tiles_so_far, total = tl.cumsum(tiles), tl.sum(tiles)
        share, fair, extra = task % shares, total // shares, total % shares
        done = share * fair + tl.minimum(share, extra)
        stop = done + fair + (share < extra)

        while done < stop:
            # One reduction finds the member that holds tile `done`, and where it lies in there.
            is_current = (tiles_so_far - tiles <= done) & (done < tiles_so_far)
            found = member, highest, tiles_so_far - done
            query_tile, last, left = tl.reduce(
                (found[0] * is_current, found[1] * is_current, found[2] * is_current), 0, _add_three
            )
            first, count = last - left, tl.minimum(left, stop - done)
            span = query_tile, first, first + count
            if IN_FP8:
                has_misfit = _score_span(operands, lookup, span, TILING, tl.float8e4nv, STAGES)
                if keys.dtype.element_ty == tl.uint8 and has_misfit:
                    tl.debug_barrier()
                    _score_span(operands, lookup, span, TILING, WIDE, 1, MISFITS_ONLY=True)
            else:
                _score_span(operands, lookup, span, TILING, WIDE, STAGES)
            done += count


@triton.jit
def _score_span(
    operands: _Operands,
    lookup: Lookup,
    span: tl.tuple,
    TILING: tl.constexpr,
    PRODUCT: tl.constexpr,
    STAGES: tl.constexpr,
    MISFITS_ONLY: tl.constexpr = False,
) -> tl.tensor:
    """Scores a tile of queries against a span of tiles of keys. Did it meet an FP4 misfit?"""
    QUERIES: tl.constexpr = TILING.QUERIES
    KEYS: tl.constexpr = TILING.KEYS
    IS_FP4: tl.constexpr = operands.keys.dtype.element_ty == tl.uint8
    query_tile, first_tile, end_tile = span
    rows = operands.rows
    entry = tl.cast(query_tile // tl.cdiv(rows, QUERIES), tl.int64)
    row = _row(query_tile, tl.arange(0, QUERIES), rows, QUERIES)
    start, end = column_window(lookup, row)
    row_scores = (operands.scores + row * lookup.columns)[None, :]
    q_tile, weight, is_head, query_misfit = _load_queries(operands, query_tile, TILING, PRODUCT)
    any_misfit = tl.zeros([KEYS, TILING.PADDED_CHANNELS // 32], tl.int1)

    for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
        column = tile * KEYS + tl.arange(0, KEYS)
        slot, is_key = locate_tile(
            lookup, entry, query_tile.to(tl.int64), tile, KEYS, TILING.PAGE_SIZE, TILING.BLOCK_SIZE
        )
        wanted = (column[:, None] >= start[None, :]) & (column[:, None] < end[None, :])

        scale = None
        if IS_FP4:
            codes, exponents = fp4.load_vectors(
                operands.keys, operands.key_scales, slot, is_key, TILING.CHANNELS
            )
            if tl.float8e4nv == PRODUCT:
                key_tile, scale = fp4.narrow(codes, exponents), fp4.row_scale(exponents)
                any_misfit |= fp4.key_misfits(exponents)
            else:
                key_tile = fp4.widen(codes, exponents)
            if MISFITS_ONLY:
                key_misfit = tl.max(fp4.key_misfits(exponents).to(tl.int32), 1)
                wanted &= (key_misfit[:, None] | query_misfit[None, :]) != 0
        else:
            channel = tl.arange(0, TILING.PADDED_CHANNELS)[None, :]
            key_rows = operands.keys + slot[:, None] * TILING.CHANNELS + channel
            key_tile = tl.load(key_rows, is_key[:, None] & (channel < TILING.CHANNELS), other=0.0)
            if operands.key_scales is not None:
                scale = tl.load(operands.key_scales + slot, is_key)

        dots = tl.dot(key_tile.to(PRODUCT), q_tile, input_precision="ieee")
        if TILING.HEADS < TILING.PADDED_HEADS:
            dots = tl.where(is_head[None, :], dots, 0.0)
        sums = sum_heads(dots, weight, TILING.PADDED_HEADS)
        if scale is not None:
            sums *= scale[:, None]
        tl.store(
            row_scores + column[:, None], tl.where(is_key[:, None], sums, float("-inf")), wanted
        )
    return (tl.max(any_misfit.to(tl.int32)) | tl.max(query_misfit)) != 0


@triton.jit
def _load_queries(
    operands: _Operands, query_tile: tl.tensor, TILING: tl.constexpr, PRODUCT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile `[channels, heads]`, its weights, its real heads, and its queries that misfit."""
    QUERIES: tl.constexpr = TILING.QUERIES
    HEADS: tl.constexpr = TILING.PADDED_HEADS
    place = tl.arange(0, QUERIES * HEADS)
    is_head = place % HEADS < TILING.HEADS
    head = _row(query_tile, place // HEADS, operands.rows, QUERIES) * TILING.HEADS
    head += tl.minimum(place % HEADS, TILING.HEADS - 1)
    weight = tl.load(operands.weights + head).to(tl.float32)
    misfit = tl.zeros([QUERIES], tl.int32)
    if operands.q.dtype.element_ty == tl.uint8:
        codes, exponents = fp4.load_vectors(
            operands.q, operands.q_scales, head, is_head, TILING.CHANNELS
        )
        misfit = fp4.query_misfits(codes, exponents).to(tl.int32)
        misfit = tl.max(misfit.reshape(QUERIES, HEADS * codes.shape[1]), 1)
        if tl.float8e4nv == PRODUCT:
            tile = fp4.narrow(codes, exponents)
            weight *= fp4.row_scale(exponents)
        else:
            tile = fp4.widen(codes, exponents)
    else:
        if operands.keys.dtype.element_ty == tl.uint8 and tl.float8e4nv == PRODUCT:
            channel = fp4.interleaved_channels(TILING.PADDED_CHANNELS)[None, :]
        else:
            channel = tl.arange(0, TILING.PADDED_CHANNELS)[None, :]
        q_rows = operands.q + head[:, None] * TILING.CHANNELS + channel
        tile = tl.load(q_rows, channel < TILING.CHANNELS, other=0.0)
        if operands.q_scales is not None:
            weight *= tl.load(operands.q_scales + head)
    return tile.to(PRODUCT).T, tl.where(is_head, weight, 0.0), is_head, misfit


@triton.jit
def _row(
    query_tile: tl.tensor, query: tl.tensor, rows: tl.tensor, QUERIES: tl.constexpr
) -> tl.tensor:
    """The row of a tile's query. Past an entry's last one it repeats, and stores the same bits."""
    tiles = tl.cdiv(rows, QUERIES)
    in_entry = tl.minimum(query_tile % tiles * QUERIES + query, rows - 1)
    return tl.cast(query_tile // tiles, tl.int64) * rows + in_entry


@triton.jit
def _add_three(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return a + x, b + y, c + z
