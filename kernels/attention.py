"""Sparse attention's forward pass.

A program keeps a tile of one query's heads, gathers that query's keys a tile at a time, and keeps
an online softmax. When queries are few, each one's slots are cut into parts that are merged after.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._dims import ceil_div
from jax_dsa._errors import Unsupported
from jax_dsa._gpu import multiprocessors
from jax_dsa._slots import split_rows
from jax_dsa.kernels.launch import launch, read_size
from jax_dsa.kernels.tiles import (
    LOG2_E,
    check_vectors,
    has_large_shared_memory,
    load_tile,
    locate_heads,
    store_tile,
    tile_size,
)

_WIDEST = 1024  # The channels of a key and its value together, each padded to a power of two.


def attention(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    sinks: jax.Array | None,
    scale: float,
    value_dim: int,
    **_: Any,
) -> dict[str, jax.Array]:
    check_vectors(q)
    entries, queries, groups, heads, channels = q.shape
    # A latent is read once: as a value tile, which is scored too, and a tile of what is left.
    value_tile = tile_size(value_dim, 2 * _WIDEST)
    left = channels - value_tile if values is None else channels
    key_tile = tile_size(left, 2 * _WIDEST) if left > 0 else 0
    if value_tile + key_tile > _WIDEST or value_tile > _WIDEST // 2:
        raise Unsupported(
            f"its kernels take {_WIDEST // 2} channels in a value and as many more in a key, "
            f"got {value_dim} and {channels}"
        )
    is_wide, has_room = value_tile + key_tile > 256, has_large_shared_memory()
    head_tile = tile_size(heads, (64 if has_room else 16) if is_wide else 64)
    slot_tile = (32 if has_room else 16) if is_wide else 64
    if values is None and value_tile + key_tile == _WIDEST:  # Its queries alone take 128 KB.
        slot_tile = 16
    tasks = entries * queries * groups * ceil_div(heads, head_tile)
    workers = multiprocessors() * (1 if is_wide else 4)
    split = split_rows(indices, keys.shape[1], 64, tasks, workers)
    shape = (entries, queries, split.parts, groups, heads)
    is_whole = split.parts == 1
    results = launch(
        attend_to_slots,
        tasks=tasks * split.parts,
        inputs={
            "q": q,
            "keys": keys,
            "values": values,
            "indices": split.indices,
            "lengths": split.lengths,
            "sinks": sinks if is_whole else None,
        },
        sizes={"tasks": tasks * split.parts, "queries": queries, "key_count": keys.shape[1]},
        outputs={
            "out": jax.ShapeDtypeStruct((*shape, value_dim), q.dtype if is_whole else jnp.float32),
            "lse": jax.ShapeDtypeStruct(shape, jnp.float32),
        },
        SCALE=scale,
        PARTS=split.parts,
        SLOTS=split.indices.shape[1],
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
        merge_parts,
        tasks=entries * queries * groups * heads,
        inputs={"part_out": results["out"], "part_lse": results["lse"], "sinks": sinks},
        sizes={"tasks": entries * queries * groups * heads},
        outputs={
            "out": jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), q.dtype),
            "lse": jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32),
        },
        PARTS=split.parts,
        HEADS=groups * heads,
        VALUE_DIM=value_dim,
        PART_TILE=triton.next_power_of_2(split.parts),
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
    tasks: tl.tensor,
    queries: tl.tensor,
    key_count: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    PARTS: tl.constexpr,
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
    count = read_size(key_count)
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task, GROUPS, HEADS, HEAD_TILE)
        query = q + row // PARTS * (GROUPS * HEADS * CHANNELS)
        first_key = row // PARTS // read_size(queries) * count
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
def merge_parts(
    part_out: tl.tensor,
    part_lse: tl.tensor,
    sinks: tl.tensor,
    tasks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PART_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """A task is one head of one query."""
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        parts, channels = tl.arange(0, PART_TILE), tl.arange(0, VALUE_TILE)
        rows = (task // HEADS * PARTS + parts) * HEADS + task % HEADS
        logits = tl.load(part_lse + rows, parts < PARTS, -float("inf"))
        means = load_tile(part_out, rows, parts < PARTS, 0, VALUE_DIM, VALUE_TILE)
        top = tl.maximum(tl.max(logits), -3e38)
        weights = tl.exp(logits - top)
        total = tl.sum(weights)
        tl.store(lse + task, top + tl.log(total))
        if sinks is not None:
            total += tl.exp(tl.load(sinks + task) - top)
        merged = tl.sum(weights[:, None] * means, 0) * tl.where(total == 0, 0, 1 / total)
        tl.store(out + task * VALUE_DIM + channels, merged, channels < VALUE_DIM)
