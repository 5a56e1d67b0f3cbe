"""Multiplies each head by its part of the up-projection, where that lies.

A task is a tile of tokens of one head, and a tile of the result's channels. The first of those also
turns the rotary channels, so the result is written once and whole.
"""

import math
from typing import Any

import jax
import triton
import triton.language as tl

from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._formats.rotation import Rotation
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.common.limits import tile_size

_HEADS_AT_ONCE = 8  # Their matrices stay in L2, and a token's vectors lie side by side.


def project(
    *,
    x: jax.Array,
    up: jax.Array,
    rotation: Rotation | None,
    first: int,
    width: int,
    to_latent: bool,
    **_: Any,
) -> dict[str, jax.Array]:
    entries, tokens, heads, channels = x.shape
    rotary = rotation.channels if rotation else 0
    inputs, outputs = channels - rotary, width - rotary
    tiles = _tiles(tokens, inputs, outputs)
    token_tiles = ceil_div(tokens, tiles["TOKEN_TILE"])
    tasks = entries * heads * token_tiles * ceil_div(outputs, tiles["OUTPUT_TILE"])
    return launch(
        project_heads,
        tasks=tasks,
        inputs={
            "x": x,
            "up": up,
            "cos": rotation.cos if rotation else None,
            "sin": rotation.sin if rotation else None,
        },
        sizes={"tasks": tasks, "tokens": tokens},
        outputs={"out": jax.ShapeDtypeStruct((entries, tokens, heads, width), x.dtype)},
        HEADS=heads,
        HEADS_AT_ONCE=math.gcd(heads, _HEADS_AT_ONCE),
        INPUTS=inputs,
        OUTPUTS=outputs,
        COLUMNS=up.shape[-1],
        FIRST=first,
        TO_LATENT=to_latent,
        PAIRS=rotary // 2,
        IS_INTERLEAVED=bool(rotation and rotation.is_interleaved),
        **tiles,
    )


def _tiles(tokens: Dim, inputs: int, outputs: int) -> dict[str, int]:
    if not is_symbolic_dim(tokens) and tokens <= 64:  # The matrices are most of the bytes.
        tiles = tile_size(tokens, 64), tile_size(outputs, 64), tile_size(inputs, 128)
    else:
        tiles = 128, tile_size(outputs, 64 if outputs % 128 else 128), tile_size(inputs, 64)
    names = "TOKEN_TILE", "OUTPUT_TILE", "INPUT_TILE"
    return dict(zip(names, tiles, strict=True), num_warps=4, num_stages=3)


@triton.jit
def project_heads(
    x: tl.tensor,
    up: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tasks: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FIRST: tl.constexpr,
    TO_LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
) -> None:
    OUTPUT_TILES: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE
    RANK: tl.constexpr = OUTPUTS if TO_LATENT else INPUTS
    INPUT_STRIDE: tl.constexpr = 1 if TO_LATENT else HEADS * COLUMNS
    OUTPUT_STRIDE: tl.constexpr = HEADS * COLUMNS if TO_LATENT else 1
    tokens = read_size(tokens)
    token_tiles = tl.cdiv(tokens, TOKEN_TILE)
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        tile = task // (OUTPUT_TILES * HEADS_AT_ONCE)
        matrix = tile // token_tiles * HEADS_AT_ONCE + task // OUTPUT_TILES % HEADS_AT_ONCE
        entry, head = (matrix // HEADS).to(tl.int64), matrix % HEADS
        own_tokens = tile % token_tiles * TOKEN_TILE + tl.arange(0, TOKEN_TILE)[:, None]
        rows, exists = entry * tokens + own_tokens, own_tokens < tokens
        vectors = x + (rows * HEADS + head) * (INPUTS + 2 * PAIRS)
        results = out + (rows * HEADS + head) * (OUTPUTS + 2 * PAIRS)

        outputs = task % OUTPUT_TILES * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)[None, :]
        weights = up + (entry * RANK * HEADS + head) * COLUMNS + FIRST + outputs * OUTPUT_STRIDE
        total = tl.zeros([TOKEN_TILE, OUTPUT_TILE], tl.float32)
        for start in range(0, INPUTS, INPUT_TILE):
            inputs = start + tl.arange(0, INPUT_TILE)
            left = tl.load(vectors + inputs[None, :], exists & (inputs[None, :] < INPUTS), 0.0)
            is_weight = (inputs[:, None] < INPUTS) & (outputs < OUTPUTS)
            right = tl.load(weights + inputs[:, None] * INPUT_STRIDE, is_weight, 0.0)
            total = tl.dot(left, right, total)
        tl.store(results + outputs, total, exists & (outputs < OUTPUTS))
        if PAIRS > 0:  # noqa: SIM102 (Triton decides the outer one while it compiles.)
            if task % OUTPUT_TILES == 0:
                source, target, angles = vectors + INPUTS, results + OUTPUTS, rows * PAIRS
                _turn(source, target, cos + angles, sin + angles, exists, PAIRS, IS_INTERLEAVED)


@triton.jit
def _turn(
    vectors: tl.tensor,
    results: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    exists: tl.tensor,
    PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 16
    for start in tl.static_range(0, PAIRS, STEP):
        pairs = start + tl.arange(0, STEP)[None, :]
        has_pair = exists & (pairs < PAIRS)
        cos, sin = tl.load(cosines + pairs, has_pair), tl.load(sines + pairs, has_pair)
        if IS_INTERLEAVED:
            channels = 2 * start + tl.arange(0, 2 * STEP)[None, :]
            has_channel = exists & (channels < 2 * PAIRS)
            both = tl.load(vectors + channels, has_channel).to(tl.float32)
            a, b = tl.split(tl.reshape(both, [both.shape[0], STEP, 2]))
            turned = tl.interleave(a * cos - b * sin, b * cos + a * sin)
            tl.store(results + channels, turned, has_channel)
        else:
            a = tl.load(vectors + pairs, has_pair).to(tl.float32)
            b = tl.load(vectors + PAIRS + pairs, has_pair).to(tl.float32)
            tl.store(results + pairs, a * cos - b * sin, has_pair)
            tl.store(results + PAIRS + pairs, b * cos + a * sin, has_pair)
