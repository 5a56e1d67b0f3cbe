"""The matmuls of attention's backward pass, as `_ops.attention.backward.Matmuls` has them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div
from jax_dsa._formats.slots import Slots, Term
from jax_dsa.kernels.common import slot_launch
from jax_dsa.kernels.common.launch import read_size
from jax_dsa.kernels.common.limits import tile_size
from jax_dsa.kernels.common.slot_launch import launch_on_slots
from jax_dsa.kernels.common.tiles import (
    LOG2_E,
    add_tile,
    load_tile,
    locate_heads,
    locate_keys,
    store_tile,
)

SLOT_MULTIPLE = slot_launch.SLOT_TILE


def slot_bytes(table: jax.Array) -> int:
    del table
    return 0


def weight_dtype(table: jax.Array) -> Any:
    return table.dtype


def softmax_gradients(
    *, q: jax.Array, d_out: jax.Array, slots: Slots, scale: float, **inputs: Any
) -> tuple[jax.Array, jax.Array]:
    like = jax.ShapeDtypeStruct((*q.shape[:3], slots.keys.shape[1]), q.dtype)
    results = launch_on_slots(
        softmax_gradient_tiles,
        slots,
        q,
        inputs={"q": q, "d_out": d_out, **inputs},
        outputs={"weights": like, "d_dots": like},
        SCALE=scale,
        VALUE_DIM=d_out.shape[-1],
    )
    return results["weights"], results["d_dots"]


def weighted_sum(weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    like = jax.ShapeDtypeStruct((*weights.shape[:3], table.shape[-1]), table.dtype)
    channel_tile = tile_size(table.shape[-1], 128)
    return launch_on_slots(
        weighted_sum_tiles,
        slots,
        like,
        inputs={"weights": weights, "table": table},
        outputs={"out": like},
        row_tiles=ceil_div(table.shape[-1], channel_tile),
        SLOT_TILE=64,
        CHANNEL_TILE=channel_tile,
    )["out"]


def scatter(
    total: jax.Array, slots: Slots, terms: Sequence[Term], rounders: jax.Array | None = None
) -> jax.Array:
    """With `rounders[M, G]`, `total` holds exact sums."""
    weights, vectors = terms[0]
    more_weights, more_vectors = terms[1] if len(terms) > 1 else (None, None)
    return launch_on_slots(
        scatter_tiles,
        Slots(slots.keys, jnp.where(slots.is_new, slots.lengths, 0), slots.is_new),
        vectors,
        inputs={
            "weights": weights,
            "vectors": vectors,
            "more_weights": more_weights,
            "more_vectors": more_vectors,
            "rounders": rounders,
        },
        outputs={"total": total},
        MORE_CHANNELS=0 if more_vectors is None else more_vectors.shape[-1],
        num_stages=2,
    )["total"]


@triton.jit
def softmax_gradient_tiles(
    slots: tl.tensor,
    lengths: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    kept: tl.tensor,
    d_common: tl.tensor,
    tasks: tl.tensor,
    weights: tl.tensor,
    d_dots: tl.tensor,
    SCALE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """A task is a tile of heads by a tile of slots. A latent's tile serves both products."""
    TILES: tl.constexpr = SLOTS // SLOT_TILE
    SHARED: tl.constexpr = (
        triton.cdiv(VALUE_DIM, CHANNEL_TILE) * CHANNEL_TILE if values is None else 0
    )
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task // TILES, GROUPS, HEADS, HEAD_TILE)
        heads += row * (GROUPS * HEADS)
        start = task % TILES * SLOT_TILE
        if start < tl.load(lengths + row):
            rows, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            logits = tl.zeros([HEAD_TILE, SLOT_TILE], tl.float32)
            d_weights = tl.zeros([HEAD_TILE, SLOT_TILE], tl.float32)
            for first in range(SHARED, CHANNELS, CHANNEL_TILE):
                query = load_tile(q, heads, has_head, first, CHANNELS, CHANNEL_TILE)
                key = load_tile(keys, rows, has_key, first, CHANNELS, CHANNEL_TILE)
                logits = tl.dot(query, key.T, logits)
            for first in range(0, VALUE_DIM, CHANNEL_TILE):
                d_tile = load_tile(d_out, heads, has_head, first, VALUE_DIM, CHANNEL_TILE)
                if values is None:
                    query = load_tile(q, heads, has_head, first, CHANNELS, CHANNEL_TILE)
                    value = load_tile(keys, rows, has_key, first, CHANNELS, CHANNEL_TILE)
                    logits = tl.dot(query, value.T, logits)
                else:
                    value = load_tile(values, rows, has_key, first, VALUE_DIM, CHANNEL_TILE)
                d_weights = tl.dot(d_tile, value.T, d_weights)

            share = tl.load(kept + heads, has_head)[:, None]
            shift = tl.load(lse + heads, has_head)[:, None] * LOG2_E
            softmax = tl.where(has_key[None, :], tl.exp2(logits * (SCALE * LOG2_E) - shift), 0)
            store_tile(weights, heads, has_head, start, SLOTS, share * softmax)
            d_logits = softmax * (share * d_weights + tl.load(d_common + heads, has_head)[:, None])
            store_tile(d_dots, heads, has_head, start, SLOTS, SCALE * d_logits)


@triton.jit
def weighted_sum_tiles(
    slots: tl.tensor,
    lengths: tl.tensor,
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
    """A task is a tile of heads by a tile of channels."""
    TILES: tl.constexpr = (CHANNELS + CHANNEL_TILE - 1) // CHANNEL_TILE
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task // TILES, GROUPS, HEADS, HEAD_TILE)
        heads += row * (GROUPS * HEADS)
        first = task % TILES * CHANNEL_TILE
        sums = tl.zeros([HEAD_TILE, CHANNEL_TILE], tl.float32)
        for start in range(0, tl.load(lengths + row), SLOT_TILE):
            keys, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            weight = load_tile(weights, heads, has_head, start, SLOTS, SLOT_TILE)
            key = load_tile(table, keys, has_key, first, CHANNELS, CHANNEL_TILE)
            sums = tl.dot(weight, key, sums)
        store_tile(out, heads, has_head, first, CHANNELS, sums)


@triton.jit
def scatter_tiles(
    slots: tl.tensor,
    lengths: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    more_weights: tl.tensor,
    more_vectors: tl.tensor,
    rounders: tl.tensor,
    tasks: tl.tensor,
    total: tl.tensor,
    MORE_CHANNELS: tl.constexpr,
    SLOTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
) -> None:
    """A task keeps the weights of a tile of heads by a tile of slots, and walks the channels."""
    TILES: tl.constexpr = SLOTS // SLOT_TILE
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        row, group, heads, has_head = locate_heads(task // TILES, GROUPS, HEADS, HEAD_TILE)
        heads += row * (GROUPS * HEADS)
        start = task % TILES * SLOT_TILE
        if start < tl.load(lengths + row):
            keys, has_key = locate_keys(slots + row * SLOTS + start, group, GROUPS, SLOT_TILE)
            weight = load_tile(weights, heads, has_head, start, SLOTS, SLOT_TILE).T
            if more_weights is not None:
                more_weight = load_tile(more_weights, heads, has_head, start, SLOTS, SLOT_TILE).T
            for first in range(0, CHANNELS, CHANNEL_TILE):
                vector = load_tile(vectors, heads, has_head, first, CHANNELS, CHANNEL_TILE)
                sums = tl.dot(weight, vector)
                if more_weights is not None:
                    is_there = has_head & (first < MORE_CHANNELS)
                    more = load_tile(
                        more_vectors, heads, is_there, first, MORE_CHANNELS, CHANNEL_TILE
                    )
                    sums = tl.dot(more_weight, more, sums)
                add_tile(total, rounders, keys, has_key, first, CHANNELS, sums)
