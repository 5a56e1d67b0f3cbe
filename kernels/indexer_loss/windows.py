"""What the dense loss needs of attention: each head's log-sum-exp, and each key's attention.

A tile is neighbouring queries in one head, by neighbouring keys.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div, min_dim
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size
from jax_dsa.kernels.common.tiles import LOG2_E, dot_tiles
from jax_dsa.kernels.indexer_loss.seen import inside, read_windows, seen_by_any

_ENOUGH_TASKS = 4096


def lse_of_heads(
    *, q: jax.Array, keys: jax.Array, starts: jax.Array, ends: jax.Array, scale: float
) -> jax.Array:
    entries, queries, groups, heads, _ = q.shape
    settings = _settings(q, scale)
    tasks = entries * groups * heads * ceil_div(queries, settings["QUERIES"])
    return launch(
        head_lse,
        tasks=tasks,
        inputs={"q": q, "keys": keys, "starts": starts, "ends": ends},
        sizes={"tasks": tasks, "queries": queries, "columns": keys.shape[1]},
        outputs={"lse": jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)},
        **settings,
    )["lse"]


def attention_of_keys(
    q: jax.Array, keys: jax.Array, corner: jax.Array, scale: float, **chunk: jax.Array
) -> jax.Array:
    """A `_ops.indexer_loss.dense.Weigh`. Its result is undefined outside the windows."""
    (entries, queries), columns, settings = chunk["ends"].shape, keys.shape[1], _settings(q, scale)
    query_tiles = entries * ceil_div(queries, settings["QUERIES"])
    spans = min_dim(ceil_div(_ENOUGH_TASKS, query_tiles), ceil_div(columns, settings["KEYS"]))
    return launch(
        key_attention,
        tasks=query_tiles * spans,
        inputs={"q": q, "keys": keys, "corner": corner, **chunk},
        sizes={
            "tasks": query_tiles * spans,
            "spans": spans,
            "all_queries": q.shape[1],
            "queries": queries,
            "columns": columns,
        },
        outputs={"attention": jax.ShapeDtypeStruct((entries, queries, columns), jnp.float32)},
        **settings,
    )["attention"]


def _settings(q: jax.Array, scale: float) -> dict[str, Any]:
    groups, heads, channels = q.shape[2:]
    has_room = has_large_shared_memory()
    return {
        "SCALE": scale,
        "GROUPS": groups,
        "HEADS": heads,
        "CHANNELS": channels,
        "QUERIES": 128,
        "KEYS": 64,
        "CHANNEL_TILE": tile_size(channels, 128 if channels <= 128 else 64),
        "num_warps": 8,
        "num_stages": 3 if has_room else 2,
    }


@triton.jit
def head_lse(
    q: tl.tensor,
    keys: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tasks: tl.tensor,
    queries: tl.tensor,
    columns: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """A task is a tile of queries in one head, and walks their keys. Later queries go first."""
    tasks, queries, columns = read_size(tasks), read_size(queries), read_size(columns)
    for turn in range(tl.program_id(0), tasks, tl.num_programs(0)):
        tile, head = (tasks - 1 - turn) // (GROUPS * HEADS), turn % (GROUPS * HEADS)
        entry = (tile // tl.cdiv(queries, QUERIES)).to(tl.int64)
        query = tile % tl.cdiv(queries, QUERIES) * QUERIES + tl.arange(0, QUERIES)
        rows, is_query = entry * queries + query, query < queries
        start, end = read_windows(starts, ends, rows, is_query, columns)
        seen_start, seen_end = seen_by_any(start, end, KEYS)
        heads = rows * (GROUPS * HEADS) + head
        top = tl.full([QUERIES], -3e38, tl.float32)
        total = tl.zeros([QUERIES], tl.float32)
        for first in range(seen_start, seen_end, KEYS):
            column = first + tl.arange(0, KEYS)
            key_rows = (entry * columns + column) * GROUPS + head // HEADS
            dots = dot_tiles(
                q, heads, is_query, keys, key_rows, column < columns, CHANNELS, CHANNEL_TILE
            )
            logits = tl.where(inside(column, start, end), dots * (SCALE * LOG2_E), -float("inf"))
            new_top = tl.maximum(top, tl.max(logits, 1))
            total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(logits - new_top[:, None]), 1)
            top = new_top
        tl.store(lse + heads, (top + tl.log2(total)) / LOG2_E, is_query)


@triton.jit
def key_attention(
    q: tl.tensor,
    keys: tl.tensor,
    corner: tl.tensor,
    lse: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tasks: tl.tensor,
    spans: tl.tensor,
    all_queries: tl.tensor,
    queries: tl.tensor,
    columns: tl.tensor,
    attention: tl.tensor,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """`spans` tasks take turns with the keys of a tile of queries. Each tile walks all heads."""
    spans, queries, columns = read_size(spans), read_size(queries), read_size(columns)
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        entry = (task // spans // tl.cdiv(queries, QUERIES)).to(tl.int64)
        query = task // spans % tl.cdiv(queries, QUERIES) * QUERIES + tl.arange(0, QUERIES)
        rows, is_query = entry * queries + query, query < queries
        start, end = read_windows(starts, ends, rows, is_query, columns)
        seen_start, seen_end = seen_by_any(start, end, KEYS)
        entry += tl.load(corner)
        q_rows = entry * read_size(all_queries) + tl.load(corner + 1) + query
        for first in range(seen_start + task % spans * KEYS, seen_end, spans * KEYS):
            column = first + tl.arange(0, KEYS)
            sums = tl.zeros([QUERIES, KEYS], tl.float32)
            for head in range(GROUPS * HEADS):
                shift = tl.load(lse + rows * (GROUPS * HEADS) + head, is_query, 0) * LOG2_E
                heads = q_rows * (GROUPS * HEADS) + head
                key_rows = (entry * columns + column) * GROUPS + head // HEADS
                dots = dot_tiles(
                    q, heads, is_query, keys, key_rows, column < columns, CHANNELS, CHANNEL_TILE
                )
                sums += tl.exp2(dots * (SCALE * LOG2_E) - shift[:, None])
            exists = is_query[:, None] & (column < columns)[None, :]
            tl.store(attention + rows[:, None] * columns + column[None, :], sums, exists)
