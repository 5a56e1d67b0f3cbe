"""Launches a matmul with the keys that each row's slots name.

A program computes one tile of one row's product. Tiles in a row's trailing padding are skipped, and
their results left unwritten.
"""

from typing import Any

import jax
import triton

from jax_dsa._core.dims import ceil_div
from jax_dsa._formats.slots import Slots
from jax_dsa.kernels.common.launch import launch
from jax_dsa.kernels.common.limits import has_large_shared_memory, tile_size

SLOT_TILE = 128


def launch_on_slots(
    kernel: triton.JITFunction,
    slots: Slots,
    vectors: Any,
    *,
    inputs: dict[str, Any],
    row_tiles: int | None = None,
    **settings: Any,
) -> dict[str, jax.Array]:
    """Runs `row_tiles` tasks for each tile of heads: by default, one for each tile of slots."""
    rows, groups, heads, channels = vectors.shape
    slot_count, has_room = slots.keys.shape[1], has_large_shared_memory()
    head_tile = tile_size(heads, 128 if has_room else 64)
    defaults = {
        "HEAD_TILE": head_tile,
        "SLOT_TILE": SLOT_TILE,
        "CHANNEL_TILE": tile_size(channels, 64),
        "num_warps": 8 if head_tile >= 64 else 4,
        "num_stages": 4 if has_room else 2,
    }
    settings = defaults | settings
    row_tiles = row_tiles or slot_count // settings["SLOT_TILE"]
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
