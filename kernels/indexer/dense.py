"""The indexer's scores for many queries that share dense keys, as in a prefill.

A program keeps a few queries and walks a span of the keys that they see. Each step multiplies a
tile of keys (rows) by all heads of those queries (columns). That way round, the sum over heads
stays in the registers of four neighbouring threads.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.chunks import Span
from jax_dsa._core.dims import Dim, ceil_div, is_multiple, is_symbolic_dim, max_dim, min_dim
from jax_dsa._formats.quantized import Quantized, factors, product_dtype
from jax_dsa.kernels.common.launch import launch, read_size, read_window
from jax_dsa.kernels.indexer import has_fp8, tiling
from jax_dsa.kernels.indexer.head_sum import PRODUCT_TYPES, sum_heads
from jax_dsa.kernels.indexer.key_lookup import first_entry_of

type Vectors = jax.Array | Quantized

_FULL_SPAN = 16  # The tiles of keys that repay loading a tile of queries.
_ENOUGH_TASKS = 8192


def dense_scores(
    keys: Vectors,
    chunk_entries: Span | None,
    *,
    q: Vectors,
    weights: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    fill_outside: bool,
) -> jax.Array:
    """Scores `[B, T, N]`. Outside the windows they are `-inf` on request, or else undefined."""
    first_entry = first_entry_of(keys, chunk_entries)
    (q, q_scales), (keys, key_scales) = factors(q), factors(keys)
    entries, rows, heads, channels = q.shape
    columns = keys.shape[1]
    dtype = jnp.dtype(product_dtype(q, keys))
    if not has_fp8():
        q, keys = (x.astype(dtype) if x.dtype.itemsize == 1 else x for x in (q, keys))
    in_fp8 = q.dtype.itemsize == keys.dtype.itemsize == 1

    padded_heads = max(triton.next_power_of_2(heads), 8)
    tiles = tiling.choose(channels, 1 if in_fp8 else dtype.itemsize, most_stages=3)
    queries = _tile_queries(rows, padded_heads, tiles.columns)
    query_tiles, key_tiles = entries * ceil_div(rows, queries), ceil_div(columns, tiles.keys)
    least_span = min_dim(max_dim(4 * query_tiles * key_tiles // _ENOUGH_TASKS, 1), _FULL_SPAN)
    spans = min_dim(ceil_div(_ENOUGH_TASKS, query_tiles), ceil_div(key_tiles, least_span))
    return launch(
        score_tiles,
        tasks=query_tiles * spans,
        inputs={
            "q": q,
            "q_scales": q_scales,
            "keys": keys,
            "key_scales": key_scales,
            "weights": weights,
            "starts": starts,
            "ends": ends,
            "first_entry": first_entry,
        },
        sizes={
            "entries": entries,
            "rows": rows,
            "columns": columns,
            "spans": spans,
            "least_span": least_span,
        },
        outputs={"scores": jax.ShapeDtypeStruct((entries, rows, columns), jnp.float32)},
        HEADS=heads,
        CHANNELS=channels,
        PADDED_HEADS=padded_heads,
        PADDED_CHANNELS=max(triton.next_power_of_2(channels), 32),
        QUERIES=queries,
        KEYS=tiles.keys,
        PRODUCT=tl.float8e4nv if in_fp8 else PRODUCT_TYPES[dtype.name],
        FILL_OUTSIDE=fill_outside,
        ALIGNMENT=4 if is_multiple(columns, 4) else 1,
        num_warps=4,
        num_stages=tiles.stages,
    )["scores"]


def _tile_queries(rows: Dim, heads: int, tile_columns: int) -> int:
    """Fills the tile's columns, unless there are few queries."""
    few = not is_symbolic_dim(rows) and rows * heads <= 64
    return max((64 if few else tile_columns) // heads, 1)


@triton.jit
def score_tiles(
    q: tl.tensor,
    q_scales: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    first_entry: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    spans: tl.tensor,
    least_span: tl.tensor,
    scores: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PRODUCT: tl.constexpr,
    FILL_OUTSIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    entries, rows, columns = read_size(entries), read_size(rows), read_size(columns, ALIGNMENT)
    query_tiles, spans, least_span = tl.cdiv(rows, QUERIES), read_size(spans), read_size(least_span)
    channel = tl.arange(0, PADDED_CHANNELS)
    is_channel = (channel < CHANNELS)[None, :]
    tile_query = tl.arange(0, QUERIES * PADDED_HEADS) // PADDED_HEADS
    tile_head = tl.arange(0, QUERIES * PADDED_HEADS) % PADDED_HEADS

    # Neighbouring programs take the same keys, which they then find in the cache.
    for task in range(tl.program_id(0), entries * spans * query_tiles, tl.num_programs(0)):
        entry = tl.cast(task // (query_tiles * spans), tl.int64)
        first_query = task % query_tiles * QUERIES
        span = task // query_tiles % spans

        # Past the last query, repeat it: the copies change no window and are not stored.
        query = first_query + tl.arange(0, QUERIES)
        row = entry * rows + tl.minimum(query, rows - 1)
        start, end = read_window(starts, ends, row, columns)
        seen_start = tl.min(tl.where(start < end, start, columns)) // KEYS * KEYS
        seen_end = tl.max(tl.where(start < end, end, 0))
        length = tl.maximum(tl.cdiv(tl.cdiv(seen_end - seen_start, KEYS), spans), least_span) * KEYS
        span_start = seen_start + span * length
        span_end = tl.minimum(span_start + length, seen_end)
        row_scores = (scores + row * columns)[None, :]
        is_query = (query < rows)[None, :]

        if span_start < span_end:
            head = (entry * rows + tl.minimum(first_query + tile_query, rows - 1)) * HEADS
            head += tl.minimum(tile_head, HEADS - 1)
            q_tile = tl.load(q + head[:, None] * CHANNELS + channel[None, :], is_channel, other=0.0)
            q_tile = q_tile.to(PRODUCT).T
            weight = tl.load(weights + head).to(tl.float32)
            if q_scales is not None:
                weight *= tl.load(q_scales + head)
            weight = tl.where(tile_head < HEADS, weight, 0.0)
            if first_entry is not None:
                entry += tl.load(first_entry)

            for first in range(span_start, span_end, KEYS):
                column = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
                key, is_key = entry * columns + column, column < columns
                key_rows = keys + key[:, None] * CHANNELS + channel[None, :]
                key_tile = tl.load(key_rows, is_key[:, None] & is_channel, other=0.0)
                dots = tl.dot(key_tile.to(PRODUCT), q_tile, input_precision="ieee")
                if HEADS < PADDED_HEADS:
                    dots = tl.where((tile_head < HEADS)[None, :], dots, 0.0)
                tile = sum_heads(dots, weight, PADDED_HEADS)
                if key_scales is not None:
                    tile *= tl.load(key_scales + key, is_key)[:, None]
                if FILL_OUTSIDE:
                    inside = (column[:, None] >= start[None, :]) & (column[:, None] < end[None, :])
                    tile = tl.where(inside, tile, float("-inf"))
                tl.store(row_scores + column[:, None], tile, is_key[:, None] & is_query)

        if FILL_OUTSIDE:
            for first in range(span * KEYS, seen_start, spans * KEYS):
                _fill(row_scores, first, columns, is_query, KEYS)
            for first in range((tl.cdiv(seen_end, KEYS) + span) * KEYS, columns, spans * KEYS):
                _fill(row_scores, first, columns, is_query, KEYS)


@triton.jit
def _fill(
    row_scores: tl.tensor, first: tl.tensor, columns: tl.tensor, mask: tl.tensor, KEYS: tl.constexpr
) -> None:
    column = (tl.multiple_of(first, KEYS) + tl.arange(0, KEYS))[:, None]
    tl.store(row_scores + column, float("-inf"), (column < columns) & mask)
