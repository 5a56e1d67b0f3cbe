"""The kernels of `gathered.py` for the indexer. A task is one row, and walks its slots."""

import triton
import triton.language as tl

from jax_dsa.kernels.launch import read_size
from jax_dsa.kernels.tiles import load_tile, locate_heads, locate_keys, places, store_tile


@triton.jit
def scores(
    slots: tl.tensor,
    lengths: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task, GROUPS, HEADS, HEAD_TILE)
        heads += row * HEADS
        query = load_tile(q, heads, has_head, 0, CHANNELS, CHANNEL_TILE)
        weight = tl.load(weights + heads, has_head, 0).to(tl.float32)
        for start in range(0, tl.load(lengths + row), SLOT_TILE):
            keys, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            dots = tl.dot(load_tile(table, keys, has_key, 0, CHANNELS, CHANNEL_TILE), query.T)
            sums = tl.sum(_relu(dots) * weight[None, :], 1)
            tl.store(out + row * SLOTS + start + tl.arange(0, SLOT_TILE), sums)


@triton.jit
def score_gradients(
    slots: tl.tensor,
    lengths: tl.tensor,
    is_new: tl.tensor,
    q: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    d_scores: tl.tensor,
    tasks: tl.tensor,
    total: tl.tensor,
    d_q: tl.tensor,
    d_weights: tl.tensor,
    d_dots: tl.tensor,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task, GROUPS, HEADS, HEAD_TILE)
        heads += row * HEADS
        query = load_tile(q, heads, has_head, 0, CHANNELS, CHANNEL_TILE)
        weight = tl.load(weights + heads, has_head, 0).to(tl.float32)
        adds = tl.load(is_new + row) != 0
        d_query = tl.zeros([HEAD_TILE, CHANNEL_TILE], tl.float32)
        d_weight = tl.zeros([HEAD_TILE], tl.float32)
        for start in range(0, tl.load(lengths + row), SLOT_TILE):
            keys, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            key = load_tile(table, keys, has_key, 0, CHANNELS, CHANNEL_TILE)
            d_score = tl.load(d_scores + row * SLOTS + start + tl.arange(0, SLOT_TILE))
            d_score = tl.where(has_key, d_score, 0)[None, :]
            dots = tl.dot(query, key.T)
            d_weight += tl.sum(d_score * _relu(dots), 1)
            d_dot = tl.where(dots <= 0, 0, d_score * weight[:, None]).to(key.dtype)
            d_query = tl.dot(d_dot, key, d_query)
            if total is None:
                store_tile(d_dots, heads, has_head, start, SLOTS, d_dot)
            else:
                pointers, exists = places(total, keys, has_key & adds, 0, CHANNELS, CHANNEL_TILE)
                tl.atomic_add(pointers, tl.dot(d_dot.T, query), exists, sem="relaxed")
        store_tile(d_q, heads, has_head, 0, CHANNELS, d_query)
        tl.store(d_weights + heads, d_weight, has_head)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)
