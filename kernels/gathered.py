"""Matrix products with the keys that each row's slots name, as in `_xla/gathered.py`.

A program computes one tile of one row's product. Tiles in a row's trailing padding are skipped, and
their results left unwritten.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton

from jax_dsa._dims import ceil_div, is_symbolic_dim
from jax_dsa._errors import Unsupported
from jax_dsa._slots import Arrays, Slots
from jax_dsa._xla.gathered import masked_softmax
from jax_dsa.kernels import gathered_scores, gathered_tiles
from jax_dsa.kernels.launch import launch
from jax_dsa.kernels.tiles import check_vectors, has_large_shared_memory, tile_size

SLOT_MULTIPLE = 128
SOFTMAX_BYTES = 2
FUSES_TOTAL = True


def slot_bytes(table: jax.Array) -> int:
    del table
    return 0


def weight_dtype(table: jax.Array) -> Any:
    return table.dtype


def mean_softmax(q: jax.Array, keys: jax.Array, slots: Slots, scale: float) -> jax.Array:
    """Keeps each tile's own softmax in float16, and then weighs the tiles by their log-sum-exp."""
    tiles = (*q.shape[:3], slots.keys.shape[1] // SLOT_MULTIPLE)
    results = _launch(
        gathered_tiles.tile_softmax,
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
    sums = (shares[..., None] * results["weights"]).sum((1, 2)).reshape(slots.keys.shape)
    sums = jnp.where(slots.has_key, sums, 0)
    return jnp.where(slots.has_key, sums / sums.sum(-1, keepdims=True), 0)


def softmax_gradients(
    *, q: jax.Array, d_out: jax.Array, slots: Slots, scale: float, **inputs: Any
) -> tuple[jax.Array, jax.Array]:
    like = jax.ShapeDtypeStruct((*q.shape[:3], slots.keys.shape[1]), q.dtype)
    results = _launch(
        gathered_tiles.softmax_gradients,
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
    return _launch(
        gathered_tiles.weighted_sum,
        slots,
        like,
        inputs={"weights": weights, "table": table},
        outputs={"out": like},
        SLOT_TILE=64,
        CHANNEL_TILE=tile_size(table.shape[-1], 128),
    )["out"]


def scores(q: jax.Array, weights: jax.Array, table: jax.Array, slots: Slots) -> jax.Array:
    return _launch(
        gathered_scores.scores,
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
    total: jax.Array | None,
) -> Arrays:
    d_dots = jax.ShapeDtypeStruct((*weights.shape, slots.keys.shape[1]), q.dtype)
    return _launch(
        gathered_scores.score_gradients,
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
            "d_dots": d_dots if total is None else None,
            "total": total,
        },
        **_whole_vectors(q),
    )


def scatter(total: jax.Array, slots: Slots, terms: Sequence[tuple[Any, Any]]) -> jax.Array:
    (weights, vectors), (more_weights, more_vectors) = [*terms, (None, None)][:2]
    return _launch(
        gathered_tiles.scatter,
        Slots(slots.keys, jnp.where(slots.is_new, slots.lengths, 0), slots.is_new),
        vectors,
        inputs={
            "weights": weights,
            "vectors": vectors,
            "more_weights": more_weights,
            "more_vectors": more_vectors,
        },
        outputs={"total": total},
        MORE_CHANNELS=0 if more_vectors is None else more_vectors.shape[-1],
        num_stages=2,
    )["total"]


def _whole_vectors(q: jax.Array) -> dict[str, int]:
    """The settings of a kernel that keeps a row's vectors whole, and walks its slots."""
    check_vectors(q)
    heads, channels = q.shape[-2:]
    if heads > 128 or channels > 256:
        raise Unsupported(
            f"its kernels take an indexer of 128 heads by 256 channels, got {heads} by {channels}"
        )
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


def _launch(
    kernel: triton.JITFunction,
    slots: Slots,
    vectors: Any,
    *,
    inputs: dict[str, Any],
    **settings: Any,
) -> dict[str, jax.Array]:
    """Runs `row_tiles` tasks for each tile of heads: by default, one for each tile of slots."""
    check_vectors(vectors)
    rows, groups, heads, channels = vectors.shape
    slot_count, has_room = slots.keys.shape[1], has_large_shared_memory()
    if is_symbolic_dim(slot_count):
        raise Unsupported(f"indices must have a static number of slots, got {slot_count}")
    head_tile = tile_size(heads, 128 if has_room else 64)
    defaults = {
        "HEAD_TILE": head_tile,
        "SLOT_TILE": SLOT_MULTIPLE,
        "CHANNEL_TILE": tile_size(channels, 64),
        "num_warps": 8 if head_tile >= 64 else 4,
        "num_stages": 4 if has_room else 2,
    }
    settings = defaults | settings
    row_tiles = settings.pop("row_tiles", slot_count // settings["SLOT_TILE"])
    if kernel is gathered_tiles.weighted_sum:
        row_tiles = ceil_div(channels, settings["CHANNEL_TILE"])
    tasks = rows * groups * ceil_div(heads, settings["HEAD_TILE"]) * row_tiles
    return launch(
        kernel,
        tasks=tasks,
        inputs={"slots": slots.keys, "lengths": slots.lengths, **inputs},
        sizes={"tasks": tasks},
        SLOTS=slot_count,
        GROUPS=groups,
        HEADS=heads,
        CHANNELS=channels,
        **settings,
    )
