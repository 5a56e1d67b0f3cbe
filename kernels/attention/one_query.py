"""Sparse attention's forward pass, for one query at a time.

A program keeps a tile of one query's heads, gathers that query's keys a tile at a time, and keeps
an online softmax. When queries are few, it splits each one's slots, and a second kernel combines
the splits (split-KV).
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats.slots import split_kv
from jax_dsa.kernels.attention import WIDEST, channel_tiles
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size
from jax_dsa.kernels.common.tiles import LOG2_E, load_tile, locate_heads, store_tile

_WAVES_IF_UNSURE = 32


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
    value_tile, key_tile = channel_tiles(channels, value_dim, is_latent=values is None)
    is_wide, has_room = value_tile + key_tile > 256, has_large_shared_memory()
    head_tile = tile_size(heads, (64 if has_room else 16) if is_wide else 64)
    slot_tile = (32 if has_room else 16) if is_wide else 64
    if values is None and value_tile + key_tile == WIDEST:  # Its queries alone take 128 KB.
        slot_tile = 16
    tasks = entries * queries * groups * ceil_div(heads, head_tile)
    workers = multiprocessors() * (1 if is_wide else 4)
    kv = split_kv(indices, keys.shape[1], 64, tasks, workers)
    shape = (entries, queries, kv.splits, groups, heads)
    is_whole = kv.splits == 1
    tasks *= kv.splits
    results = launch(
        attend_to_slots,
        # Even programs with nothing to do take time to start.
        tasks=tasks if is_needed is None else min(tasks, _WAVES_IF_UNSURE * workers),
        inputs={
            "q": q,
            "keys": keys,
            "values": values,
            "indices": kv.indices,
            "lengths": kv.lengths,
            "sinks": sinks if is_whole else None,
            "is_needed": None if is_needed is None else is_needed.astype(jnp.int32),
        },
        sizes={"tasks": tasks, "queries": queries, "key_count": keys.shape[1]},
        outputs={
            "out": jax.ShapeDtypeStruct((*shape, value_dim), q.dtype if is_whole else jnp.float32),
            "lse": jax.ShapeDtypeStruct(shape, jnp.float32),
        },
        SCALE=scale,
        SPLITS=kv.splits,
        SLOTS=kv.indices.shape[1],
        GROUPS=groups,
        HEADS=heads,
        CHANNELS=channels,
        VALUE_DIM=value_dim,
        HEAD_TILE=head_tile,
        SLOT_TILE=slot_tile,
        KEY_TILE=key_tile,
        VALUE_TILE=value_tile,
        num_warps=8 if head_tile * value_tile > 8192 else 4,
        num_stages=3,
    )
    if is_whole:
        return {name: x[:, :, 0] for name, x in results.items()}
    return launch(
        combine_splits,
        tasks=entries * queries * groups * heads,
        inputs={"split_out": results["out"], "split_lse": results["lse"], "sinks": sinks},
        sizes={"tasks": entries * queries * groups * heads},
        outputs={
            "out": jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), q.dtype),
            "lse": jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32),
        },
        SPLITS=kv.splits,
        HEADS=groups * heads,
        VALUE_DIM=value_dim,
        SPLIT_TILE=triton.next_power_of_2(kv.splits),
        VALUE_TILE=value_tile,
    )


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

        top = tl.full([HEAD_TILE], -3e38, tl.float32)
        total = tl.zeros([HEAD_TILE], tl.float32)
        sums = tl.zeros([HEAD_TILE, VALUE_TILE], tl.float32)
        length = SLOTS if lengths is None else tl.load(lengths + row)
        for start in range(0, length, SLOT_TILE):
            chosen = tl.load(indices + row * SLOTS + start + tl.arange(0, SLOT_TILE))
            has_key = (chosen >= 0) & (chosen < count)
            rows = (first_key + chosen) * GROUPS + group
            logits = tl.zeros([HEAD_TILE, SLOT_TILE], tl.float32)
            if values is None:
                value = load_tile(keys, rows, has_key, 0, CHANNELS, VALUE_TILE)
                logits = tl.dot(q_latent, value.T, logits)
            else:
                value = load_tile(values, rows, has_key, 0, VALUE_DIM, VALUE_TILE)
            if KEY_TILE > 0:
                key = load_tile(keys, rows, has_key, KEY_START, CHANNELS, KEY_TILE)
                logits = tl.dot(q_key, key.T, logits)
            logits = tl.where(has_key[None, :], logits * (SCALE * LOG2_E), -float("inf"))

            new_top = tl.maximum(top, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_top[:, None]), tl.exp2(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1)
            sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])

        heads += row * (GROUPS * HEADS)
        tl.store(lse + heads, (top + tl.log2(total)) / LOG2_E, has_head)
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + heads, has_head) * LOG2_E - top)
        means = sums * tl.where(total == 0, 0, 1 / total)[:, None]
        store_tile(out, heads, has_head, 0, VALUE_DIM, means)


@triton.jit
def combine_splits(
    split_out: tl.tensor,
    split_lse: tl.tensor,
    sinks: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """A task is one head of one query."""
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        splits, channels = tl.arange(0, SPLIT_TILE), tl.arange(0, VALUE_TILE)
        rows = (task // HEADS * SPLITS + splits) * HEADS + task % HEADS
        logits = tl.load(split_lse + rows, splits < SPLITS, -float("inf"))
        means = load_tile(split_out, rows, splits < SPLITS, 0, VALUE_DIM, VALUE_TILE)
        top = tl.maximum(tl.max(logits), -3e38)
        weights = tl.exp(logits - top)
        total = tl.sum(weights)
        tl.store(lse + task, top + tl.log(total))
        if sinks is not None:
            total += tl.exp(tl.load(sinks + task) - top)
        combined = tl.sum(weights[:, None] * means, 0) * tl.where(total == 0, 0, 1 / total)
        tl.store(out + task * VALUE_DIM + channels, combined, channels < VALUE_DIM)
