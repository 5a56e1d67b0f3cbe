"""The gradients of the indexer's scores over whole windows, for a chunk of queries.

A tile is all the heads of a few queries, by neighbouring keys. One kernel keeps the queries and
walks the keys, and the other does the opposite, so each has its own sums in registers. `q`, `keys`
and `weights` must be finite, and `d_scores` counts only within the windows.
"""

from typing import Any

import jax
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size
from jax_dsa.kernels.common.tiles import add_tile, load_tile, store_tile
from jax_dsa.kernels.indexer_loss.seen import inside, read_windows, seen_by_any

_BLOCK_HEADS = 4096  # The heads whose sum a task adds to a tile of keys at once.


def of_queries(**operands: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradients of `q` and `weights`."""
    q, weights = operands["q"], operands["weights"]
    entries, queries, columns = operands["d_scores"].shape
    settings = _settings(q, rows=64, keys=128, warps=4)
    tasks = entries * ceil_div(queries, settings["QUERIES"])
    results = launch(
        query_gradients,
        tasks=tasks,
        inputs=operands,
        sizes={"tasks": tasks, "queries": queries, "columns": columns},
        outputs={
            "d_q": jax.ShapeDtypeStruct(q.shape, q.dtype),
            "d_weights": jax.ShapeDtypeStruct(weights.shape, weights.dtype),
        },
        **settings,
    )
    return results["d_q"], results["d_weights"]


def add_to_keys(total: jax.Array, *, in_order: bool, **operands: jax.Array) -> jax.Array:
    """Adds the gradient of `keys` to a float32 total. `in_order` gives each key a single task."""
    entries, queries, columns = operands["d_scores"].shape
    settings = _settings(operands["q"], rows=128, keys=128, warps=8)
    block = min(_BLOCK_HEADS // settings["HEAD_TILE"], 512)
    spans = 1 if in_order else ceil_div(queries, block)
    tasks = entries * ceil_div(columns, settings["KEYS"]) * spans
    return launch(
        key_gradients,
        tasks=tasks,
        inputs=operands,
        sizes={"tasks": tasks, "spans": spans, "queries": queries, "columns": columns},
        outputs={"total": total},
        BLOCK=block,
        **settings,
    )["total"]


def _settings(q: jax.Array, rows: int, keys: int, warps: int) -> dict[str, Any]:
    heads, channels = q.shape[2:]
    head_tile = triton.next_power_of_2(heads)
    is_tight = channels > 128 or not has_large_shared_memory()
    rows, keys = (rows // 2, keys // 2) if is_tight else (rows, keys)
    if channels > 128 and not has_large_shared_memory():  # 128 heads alone take 64 KB.
        keys //= 2
    return {
        "HEADS": heads,
        "CHANNELS": channels,
        "QUERIES": max(rows // head_tile, 1),
        "HEAD_TILE": head_tile,
        "KEYS": keys,
        "CHANNEL_TILE": tile_size(channels, 256),
        "num_warps": 8 if head_tile > 64 else warps,
        "num_stages": 2 if is_tight else 3,
    }


@triton.jit
def query_gradients(
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    d_scores: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    first_entry: tl.tensor,
    tasks: tl.tensor,
    queries: tl.tensor,
    columns: tl.tensor,
    d_q: tl.tensor,
    d_weights: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """Sums the keys that pass each head's ReLU, each times its `d_score`. That sum times the weight
    is the query's gradient, and times the query the weight's.
    """
    tasks, queries, columns = read_size(tasks), read_size(queries), read_size(columns)
    for turn in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile = tasks - 1 - turn  # Later queries tend to see more.
        entry = (tile // tl.cdiv(queries, QUERIES)).to(tl.int64)
        first_query = tile % tl.cdiv(queries, QUERIES) * QUERIES
        query = first_query + tl.arange(0, QUERIES)
        rows = entry * queries + query
        start, end = read_windows(starts, ends, rows, query < queries, columns)
        seen_start, seen_end = seen_by_any(start, end, KEYS)
        heads, has_head = _heads(entry, first_query, queries, HEADS, QUERIES, HEAD_TILE)
        q_tile = load_tile(q, heads, has_head, 0, CHANNELS, CHANNEL_TILE)
        first_key = (entry + tl.load(first_entry)) * columns
        sums = tl.zeros(q_tile.shape, tl.float32)
        for first in range(seen_start, seen_end, KEYS):
            column = first + tl.arange(0, KEYS)
            key = load_tile(keys, first_key + column, column < columns, 0, CHANNELS, CHANNEL_TILE)
            places = d_scores + rows[:, None] * columns + column[None, :]
            d_score = tl.load(places, inside(column, start, end), 0)
            passes = (tl.dot(q_tile, key.T) > 0).to(tl.float32).reshape(QUERIES, HEAD_TILE, KEYS)
            d_dots = (passes * d_score[:, None, :]).reshape(QUERIES * HEAD_TILE, KEYS)
            sums = tl.dot(d_dots.to(key.dtype), key, sums)
        weight = tl.load(weights + heads, has_head, 0).to(tl.float32)
        store_tile(d_q, heads, has_head, 0, CHANNELS, sums * weight[:, None])
        tl.store(d_weights + heads, tl.sum(sums * q_tile, 1), has_head)


@triton.jit
def key_gradients(
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    d_scores: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    first_entry: tl.tensor,
    tasks: tl.tensor,
    spans: tl.tensor,
    queries: tl.tensor,
    columns: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """`spans` tasks share a tile of keys, and take turns with the blocks of queries."""
    spans, queries, columns = read_size(spans), read_size(queries), read_size(columns)
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        entry = (task // spans // tl.cdiv(columns, KEYS)).to(tl.int64)
        first = task // spans % tl.cdiv(columns, KEYS) * KEYS
        column = first + tl.arange(0, KEYS)
        key_rows = (entry + tl.load(first_entry)) * columns + column
        for block in range(task % spans * BLOCK, queries, spans * BLOCK):
            member = block + tl.arange(0, BLOCK)
            low, high = read_windows(
                starts, ends, entry * queries + member, member < queries, columns
            )
            sees = tl.maximum(low, first) < tl.minimum(high, first + KEYS)
            seeing_start, seeing_end = seen_by_any(member, member + sees.to(tl.int32), QUERIES)
            if seeing_end > 0:
                key = load_tile(keys, key_rows, column < columns, 0, CHANNELS, CHANNEL_TILE)
                sums = tl.zeros(key.shape, tl.float32)
                for first_query in range(seeing_start, seeing_end, QUERIES):
                    query = first_query + tl.arange(0, QUERIES)
                    rows = entry * queries + query
                    start, end = read_windows(starts, ends, rows, query < queries, columns)
                    places = d_scores + rows[None, :] * columns + column[:, None]
                    exists = (query < queries)[None, :] & (column < columns)[:, None]
                    d_score = tl.where(inside(column, start, end).T, tl.load(places, exists), 0)
                    heads, has_head = _heads(entry, first_query, queries, HEADS, QUERIES, HEAD_TILE)
                    q_tile = load_tile(q, heads, has_head, 0, CHANNELS, CHANNEL_TILE)
                    weight = tl.load(weights + heads, has_head, 0).to(tl.float32)
                    passed = tl.where(tl.dot(key, q_tile.T) > 0, weight[None, :], 0)
                    d_dots = passed.reshape(KEYS, QUERIES, HEAD_TILE) * d_score[:, :, None]
                    d_dots = d_dots.reshape(KEYS, QUERIES * HEAD_TILE)
                    sums = tl.dot(d_dots.to(key.dtype), q_tile, sums)
                add_tile(total, None, key_rows, column < columns, 0, CHANNELS, sums)


@triton.jit
def _heads(
    entry: tl.tensor,
    first_query: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    HEAD_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of a tile's heads among all, and which of them exist."""
    place = tl.arange(0, QUERIES * HEAD_TILE)
    query, head = first_query + place // HEAD_TILE, place % HEAD_TILE
    return (entry * queries + query) * HEADS + head, (query < queries) & (head < HEADS)
