"""The matmuls of the sparse loss, as `_ops.indexer_loss.sparse.Matmuls` has them."""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div
from jax_dsa._core.numerics import masked_softmax
from jax_dsa._formats.slots import Arrays, Slots
from jax_dsa.kernels.common import slot_launch
from jax_dsa.kernels.common.launch import read_size
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size
from jax_dsa.kernels.common.slot_launch import launch_on_slots
from jax_dsa.kernels.common.tiles import (
    LOG2_E,
    dot_tiles,
    load_tile,
    locate_heads,
    locate_keys,
    places,
    store_tile,
)

SLOT_MULTIPLE = slot_launch.SLOT_TILE


def weight_bytes(has_lse: bool) -> int:
    return 1 if has_lse else 2


def slot_bytes(table: jax.Array) -> int:
    del table
    return 0


def d_dots_bytes(table: jax.Array, is_returned: bool) -> int:
    return table.dtype.itemsize if is_returned else 0


def attention(
    q: jax.Array, keys: jax.Array, slots: Slots, lse: jax.Array | None, scale: float
) -> jax.Array:
    if lse is None:
        return _attention_in_one_pass(q, keys, slots, scale)
    rows, count = slots.keys.shape
    groups, heads = q.shape[1:3]
    head_tile = tile_size(heads, 128 if has_large_shared_memory() else 64)
    shape = rows, groups * ceil_div(heads, head_tile), count
    return launch_on_slots(
        tile_attention,
        slots,
        q,
        inputs={"q": q, "keys": keys, "lse": lse},
        outputs={"sums": jax.ShapeDtypeStruct(shape, jnp.float32)},
        SCALE=scale,
        HEAD_TILE=head_tile,
        num_warps=4,
        num_stages=3 if has_large_shared_memory() else 2,
    )["sums"].sum(1)


def _attention_in_one_pass(q: jax.Array, keys: jax.Array, slots: Slots, scale: float) -> jax.Array:
    """Keeps each tile's own softmax in float16, and then weighs the tiles by their log-sum-exp."""
    tiles = (*q.shape[:3], slots.keys.shape[1] // SLOT_MULTIPLE)
    results = launch_on_slots(
        tile_softmax,
        slots,
        q,
        inputs={"q": q, "keys": keys},
        outputs={
            "weights": jax.ShapeDtypeStruct((*tiles, SLOT_MULTIPLE), jnp.float16),
            "lse": jax.ShapeDtypeStruct(tiles, jnp.float32),
        },
        SCALE=scale,
        num_warps=4,
        num_stages=3 if has_large_shared_memory() else 2,
    )
    shares, _ = masked_softmax(results["lse"], results["lse"] != -jnp.inf)
    return (shares[..., None] * results["weights"]).sum((1, 2)).reshape(slots.keys.shape)


def scores(q: jax.Array, weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    return launch_on_slots(
        score_slots,
        slots,
        q,
        inputs={"q": q, "weights": weights, "table": table},
        outputs={"out": jax.ShapeDtypeStruct(slots.keys.shape, jnp.float32)},
        **_whole_vectors(q),
    )["out"]


def score_gradients(
    q: jax.Array,
    weights: jax.Array,
    table: jax.Array,
    slots: Slots,
    d_scores: jax.Array,
    *,
    total: jax.Array | None,
    return_d_dots: bool,
) -> Arrays:
    d_dots = jax.ShapeDtypeStruct((*weights.shape, slots.keys.shape[1]), q.dtype)
    return launch_on_slots(
        score_slot_gradients,
        slots,
        q,
        inputs={
            "is_new": slots.is_new.astype(jnp.int32),
            "q": q,
            "weights": weights,
            "table": table,
            "d_scores": d_scores,
        },
        outputs={
            "d_q": jax.ShapeDtypeStruct(q.shape, q.dtype),
            "d_weights": jax.ShapeDtypeStruct(weights.shape, weights.dtype),
            "d_dots": d_dots if return_d_dots else None,
            "total": total,
        },
        **_whole_vectors(q),
    )


def _whole_vectors(q: jax.Array) -> dict[str, Any]:
    """The settings of a kernel that keeps a row's vectors whole, and walks its slots."""
    heads, channels = q.shape[-2:]
    has_room = has_large_shared_memory()
    slot_tile = 64 if has_room else 32
    if heads > 64 and channels > 128:  # Or it overfills shared or tensor memory.
        slot_tile //= 2
    return {
        "row_tiles": 1,
        "HEAD_TILE": tile_size(heads, 128),
        "SLOT_TILE": slot_tile,
        "CHANNEL_TILE": tile_size(channels, 256),
        "num_warps": 8 if heads > 64 else 4,
        "num_stages": 5 if has_room and channels <= 128 else 3,
    }


@triton.jit
def tile_attention(
    slots: tl.tensor,
    lengths: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    lse: tl.tensor,
    tasks: tl.tensor,
    sums: tl.tensor,
    SCALE: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """A task is a tile of heads by a tile of slots, and sums the weights of those heads."""
    TILES: tl.constexpr = SLOTS // SLOT_TILE
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task // TILES, GROUPS, HEADS, HEAD_TILE)
        heads += row * (GROUPS * HEADS)
        start = task % TILES * SLOT_TILE
        if start < tl.load(lengths + row):
            rows, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            dots = dot_tiles(keys, rows, has_key, q, heads, has_head, CHANNELS, CHANNEL_TILE)
            logits = dots * SCALE - tl.load(lse + heads, has_head, 0)[None, :]
            weights = tl.where(has_head[None, :], tl.exp(logits), 0)
            places = tl.cast(task, tl.int64) * SLOT_TILE + tl.arange(0, SLOT_TILE)
            tl.store(sums + places, tl.sum(weights, 1))


@triton.jit
def tile_softmax(
    slots: tl.tensor,
    lengths: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    tasks: tl.tensor,
    weights: tl.tensor,
    lse: tl.tensor,
    SCALE: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """A task is a tile of heads by a tile of slots. Each softmax is over that tile alone."""
    TILES: tl.constexpr = SLOTS // SLOT_TILE
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task // TILES, GROUPS, HEADS, HEAD_TILE)
        heads += row * (GROUPS * HEADS)
        start = task % TILES * SLOT_TILE
        tile_lse = tl.full([HEAD_TILE], -float("inf"), tl.float32)
        if start < tl.load(lengths + row):
            rows, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            dots = dot_tiles(q, heads, has_head, keys, rows, has_key, CHANNELS, CHANNEL_TILE)
            logits = tl.where(has_key[None, :], dots * (SCALE * LOG2_E), -float("inf"))
            top = tl.max(logits, 1)
            powers = tl.exp2(logits - tl.where(top == -float("inf"), 0, top)[:, None])
            total = tl.sum(powers, 1)
            normalizer = tl.where(total == 0, 0, 1 / total)
            store_tile(weights, heads, has_head, start, SLOTS, powers * normalizer[:, None])
            tile_lse = (top + tl.log2(total)) / LOG2_E
        tl.store(lse + heads * TILES + task % TILES, tile_lse, has_head)


@triton.jit
def score_slots(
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
    """A task is one row, and walks its slots."""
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
def score_slot_gradients(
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
    """A task is one row, and walks its slots."""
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
            if d_dots is not None:
                store_tile(d_dots, heads, has_head, start, SLOTS, d_dot)
            if total is not None:
                pointers, exists = places(total, keys, has_key & adds, 0, CHANNELS, CHANNEL_TILE)
                tl.atomic_add(pointers, tl.dot(d_dot.T, query), exists, sem="relaxed")
        store_tile(d_q, heads, has_head, 0, CHANNELS, d_query)
        tl.store(d_weights + heads, d_weight, has_head)


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)
