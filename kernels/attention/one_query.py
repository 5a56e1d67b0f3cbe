"""Sparse attention's forward pass, for one query at a time.

A program keeps a tile of one query's heads, gathers that query's keys a tile at a time, and keeps
an online softmax. When queries are few, it splits each one's slots, and a second kernel combines
the splits (split-KV).
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats.slots import split_kv
from jax_dsa.kernels.attention import WIDEST, channel_tiles
from jax_dsa.kernels.attention.online_softmax import (
    add_keys,
    combined,
    empty_softmax,
    split_results,
    store_softmax,
)
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size
from jax_dsa.kernels.common.tiles import load_tile, locate_heads

_WAVES_IF_UNSURE = 32


@dataclass(frozen=True)
class Tiles:
    """How many heads and slots a program takes at a time, and the channels of its two tiles."""

    HEADS: int
    SLOTS: int
    VALUE: int
    KEY: int
    warps: int
    workers: int  # The programs that the GPU runs at once.


def tiles_for(q: jax.Array, value_dim: int, is_latent: bool) -> Tiles:
    heads, channels = q.shape[-2:]
    value_tile, key_tile = channel_tiles(channels, value_dim, is_latent)
    is_wide, has_room = value_tile + key_tile > 256, has_large_shared_memory()
    head_tile = tile_size(heads, (64 if has_room else 16) if is_wide else 64)
    slot_tile = (32 if has_room else 16) if is_wide else 64
    if is_latent and value_tile + key_tile == WIDEST:  # Its queries alone take 128 KB.
        slot_tile = 16
    warps = 8 if head_tile * value_tile > 8192 else 4
    workers = multiprocessors() * (1 if is_wide else 4)
    return Tiles(head_tile, slot_tile, value_tile, key_tile, warps, workers)


def attention(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    sinks: jax.Array | None,
    scale: float,
    value_dim: int,
    is_needed: jax.Array | None = None,
    **_: Any,
) -> dict[str, jax.Array]:
    """If `is_needed` is false on the device, it does nothing and its results are undefined."""
    entries, queries, groups, heads, channels = q.shape
    tiles = tiles_for(q, value_dim, is_latent=values is None)
    tasks = entries * queries * groups * ceil_div(heads, tiles.HEADS)
    kv = split_kv(indices, keys.shape[1], 64, tasks, tiles.workers)
    tasks *= kv.splits
    results = launch(
        attend_to_slots,
        # Even programs with nothing to do take time to start.
        tasks=tasks if is_needed is None else min(tasks, _WAVES_IF_UNSURE * tiles.workers),
        inputs={
            "q": q,
            "keys": keys,
            "values": values,
            "indices": kv.indices,
            "lengths": kv.lengths,
            "sinks": sinks if kv.splits == 1 else None,
            "is_needed": None if is_needed is None else is_needed.astype(jnp.int32),
        },
        sizes={"tasks": tasks, "queries": queries, "key_count": keys.shape[1]},
        outputs=split_results(q, kv.splits, value_dim),
        SCALE=scale,
        SPLITS=kv.splits,
        SLOTS=kv.indices.shape[1],
        GROUPS=groups,
        HEADS=heads,
        CHANNELS=channels,
        VALUE_DIM=value_dim,
        HEAD_TILE=tiles.HEADS,
        SLOT_TILE=tiles.SLOTS,
        KEY_TILE=tiles.KEY,
        VALUE_TILE=tiles.VALUE,
        num_warps=tiles.warps,
        num_stages=3,
    )
    return combined(results, q, sinks, tiles.VALUE)


@triton.jit
def attend_to_slots(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    is_needed: tl.tensor,
    tasks: tl.tensor,
    queries: tl.tensor,
    key_count: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    SPLITS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    KEY_START: tl.constexpr = VALUE_TILE if values is None else 0
    count, tasks = read_size(key_count), read_size(tasks)
    if is_needed is not None:
        tasks *= tl.load(is_needed)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task, GROUPS, HEADS, HEAD_TILE)
        query = q + row // SPLITS * (GROUPS * HEADS * CHANNELS)
        first_key = row // SPLITS // read_size(queries) * count
        if values is None:
            q_latent = load_tile(query, heads, has_head, 0, CHANNELS, VALUE_TILE)
        if KEY_TILE > 0:
            q_key = load_tile(query, heads, has_head, KEY_START, CHANNELS, KEY_TILE)

        top, total, sums = empty_softmax(HEAD_TILE, VALUE_TILE)
        length = SLOTS if lengths is None else tl.load(lengths + row)
        for start in range(0, length, SLOT_TILE):
            chosen = tl.load(indices + row * SLOTS + start + tl.arange(0, SLOT_TILE))
            has_key = (chosen >= 0) & (chosen < count)
            rows = (first_key + chosen) * GROUPS + group
            dots = tl.zeros([HEAD_TILE, SLOT_TILE], tl.float32)
            if values is None:
                value = load_tile(keys, rows, has_key, 0, CHANNELS, VALUE_TILE)
                dots = tl.dot(q_latent, value.T, dots)
            else:
                value = load_tile(values, rows, has_key, 0, VALUE_DIM, VALUE_TILE)
            if KEY_TILE > 0:
                key = load_tile(keys, rows, has_key, KEY_START, CHANNELS, KEY_TILE)
                dots = tl.dot(q_key, key.T, dots)
            top, total, sums = add_keys(top, total, sums, dots, has_key, value, SCALE)

        heads += row * (GROUPS * HEADS)
        store_softmax(top, total, sums, sinks, out, lse, heads, has_head, VALUE_DIM)
