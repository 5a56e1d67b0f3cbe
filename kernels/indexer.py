"""The indexer's scores on the tensor cores.

A program keeps a few queries and walks a span of keys. Each step multiplies a tile of keys (rows)
by all heads of those queries (columns). That way round, the sum over heads stays in the registers
of four neighbouring threads. Tiles that none of the queries can see are skipped.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._chunks import Span
from jax_dsa._dims import Dim, ceil_div, is_multiple, is_symbolic_dim, max_dim, min_dim
from jax_dsa._errors import Unsupported
from jax_dsa._quantize import Quantized, factors, product_dtype
from jax_dsa.kernels.launch import compute_capability, launch, read_size, read_window

type Vectors = jax.Array | Quantized

_TILE_KEYS = 64
_LONGEST_SPAN = 64  # In tiles.
_ENOUGH_TASKS = 2048
_COLUMNS_BY_ITEMSIZE = {1: 256, 2: 128, 4: 64}
_PRODUCT_TYPES = {"bfloat16": tl.bfloat16, "float16": tl.float16, "float32": tl.float32}


def indexer_scores(
    *, keys: Vectors, memory_budget: int, wanted: Any, **rows: Any
) -> dict[str, Any]:
    del memory_budget, wanted  # The kernel needs no temporary memory.
    return {"scores": _scores(keys, None, fill_outside=True, **rows)}


def chunk_scores(keys: Vectors, entries: Span, **rows: Any) -> jax.Array:
    """Scores a chunk of queries against those `entries` of `keys`, inside the windows alone."""
    first_entry = None if entries.size == keys.shape[0] else entries.start
    return _scores(keys, first_entry, fill_outside=False, **rows)


def _scores(
    keys: Vectors,
    first_entry: jax.Array | None,
    *,
    q: Vectors,
    weights: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    fill_outside: bool,
) -> jax.Array:
    (q, q_scales), (keys, key_scales) = factors(q), factors(keys)
    entries, rows, heads, channels = q.shape
    columns = keys.shape[1]
    if is_symbolic_dim(heads) or is_symbolic_dim(channels) or heads > 128 or channels > 128:
        raise Unsupported(
            f"q must have at most 128 heads of 128 channels, got {heads} of {channels}"
        )
    dtype = jnp.dtype(product_dtype(q, keys))
    if compute_capability() < 89:  # Triton has no FP8 type there.
        q, keys = (x.astype(dtype) if x.dtype.itemsize == 1 else x for x in (q, keys))
    in_fp8 = q.dtype.itemsize == keys.dtype.itemsize == 1

    padded_heads = max(triton.next_power_of_2(heads), 8)
    tile_columns = _COLUMNS_BY_ITEMSIZE[1 if in_fp8 else dtype.itemsize]
    queries = _tile_queries(rows, padded_heads, tile_columns)
    query_tiles, key_tiles = entries * ceil_div(rows, queries), ceil_div(columns, _TILE_KEYS)
    span = min_dim(max_dim(query_tiles * key_tiles // _ENOUGH_TASKS, 1), _LONGEST_SPAN)
    return launch(
        score_tiles,
        tasks=query_tiles * ceil_div(key_tiles, span),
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
        sizes={"entries": entries, "rows": rows, "columns": columns, "span_tiles": span},
        outputs={"scores": jax.ShapeDtypeStruct((entries, rows, columns), jnp.float32)},
        HEADS=heads,
        CHANNELS=channels,
        PADDED_HEADS=padded_heads,
        PADDED_CHANNELS=max(triton.next_power_of_2(channels), 32),
        QUERIES=queries,
        KEYS=_TILE_KEYS,
        PRODUCT=tl.float8e4nv if in_fp8 else _PRODUCT_TYPES[dtype.name],
        FILL_OUTSIDE=fill_outside,
        ALIGNMENT=4 if is_multiple(columns, 4) else 1,
        num_warps=4,
        num_stages=3 if dtype.itemsize < 4 else 1,
    )["scores"]


def _tile_queries(rows: Dim, heads: int, tile_columns: int) -> int:
    """Fills the tile's columns, unless there are few queries, as in decoding."""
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
    span_tiles: tl.tensor,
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
    span = read_size(span_tiles) * KEYS
    query_tiles, spans = tl.cdiv(rows, QUERIES), tl.cdiv(columns, span)
    channel = tl.arange(0, PADDED_CHANNELS)
    is_channel = (channel < CHANNELS)[None, :]
    tile_query = tl.arange(0, QUERIES * PADDED_HEADS) // PADDED_HEADS
    tile_head = tl.arange(0, QUERIES * PADDED_HEADS) % PADDED_HEADS

    # Neighbouring programs take the same keys, which they then find in the cache.
    for task in range(tl.program_id(0), entries * spans * query_tiles, tl.num_programs(0)):
        entry = tl.cast(task // (query_tiles * spans), tl.int64)
        first_query = task % query_tiles * QUERIES
        span_start = task // query_tiles % spans * span
        span_end = tl.minimum(span_start + span, columns)

        # Past the last query, repeat it: the copies change no window and are not stored.
        query = first_query + tl.arange(0, QUERIES)
        row = entry * rows + tl.minimum(query, rows - 1)
        start, end = read_window(starts, ends, row, columns)
        seen_start = tl.maximum(tl.min(tl.where(start < end, start, columns)), span_start)
        seen_start = seen_start // KEYS * KEYS
        seen_end = tl.minimum(tl.max(tl.where(start < end, end, 0)), span_end)
        row_scores = (scores + row * columns)[None, :]
        is_query = (query < rows)[None, :]

        if seen_start < seen_end:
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

            for first in range(seen_start, seen_end, KEYS):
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
            if (seen_start > span_start) | (seen_end < span_end):
                for first in range(span_start, span_end, KEYS):
                    if (first < seen_start) | (first >= seen_end):
                        unseen = (tl.multiple_of(first, KEYS) + tl.arange(0, KEYS))[:, None]
                        tl.store(row_scores + unseen, float("-inf"), (unseen < columns) & is_query)


@triton.jit
def sum_heads(dots: tl.tensor, weight: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """`[keys, queries * HEADS]` to `[keys, queries]`: the weighted sum of each query's ReLUs.

    The order of the sum is spelled out, so that its bits depend on neither tiles nor compiler. It
    suits the tensor cores' layout, in which thread `i` of four holds heads `8j + 2i` and the next.
    """
    KEYS: tl.constexpr = dots.shape[0]
    QUERIES: tl.constexpr = dots.shape[1] // HEADS
    relu = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL)
    by_thread = tl.zeros([KEYS, QUERIES * 4], tl.float32)
    by_thread = _add_products(
        by_thread, _by_thread(relu, HEADS), _by_thread(weight[None, :], HEADS)
    )
    even, odd = by_thread.reshape(KEYS, QUERIES, 2, 2).split()
    low, high = (even + odd).split()
    return low + high


@triton.jit
def _by_thread(x: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """`[rows, queries * HEADS]` to `[rows, queries * 4, HEADS / 4]`."""
    QUERIES: tl.constexpr = x.shape[1] // HEADS
    x = x.reshape(x.shape[0], QUERIES, HEADS // 8, 4, 2).permute(0, 1, 3, 2, 4)
    return x.reshape(x.shape[0], QUERIES * 4, HEADS // 4)


@triton.jit
def _add_products(total: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """One chain of fused multiply-adds over the last axis: its even entries, then its odd ones."""
    COLUMNS: tl.constexpr = x.shape[1]
    TERMS: tl.constexpr = x.shape[2]
    if TERMS == 1:
        weight = weight.reshape(1, COLUMNS).broadcast_to(total.shape)
        return tl.fma(x.reshape(total.shape), weight, total)
    else:
        even, odd = x.reshape(x.shape[0], COLUMNS, TERMS // 2, 2).split()
        even_weight, odd_weight = weight.reshape(1, COLUMNS, TERMS // 2, 2).split()
        return _add_products(_add_products(total, even, even_weight), odd, odd_weight)
