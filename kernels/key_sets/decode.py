"""Loads a tile of latents from their bytes. It uses integers, since Ampere has no FP8 type."""

import triton
import triton.language as tl

from jax_dsa.kernels.common.tiles import load_tile

# Every format has these channels, and at most a rotary part more.
QUANTIZED_TILE = tl.constexpr(512)
# A thread decodes a run of so many channels. That keeps its loads wide, and its scale in place.
_RUN = tl.constexpr(16)


@triton.jit
def load_latents(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """The first 512 channels of each row, and zeros where there is none."""
    SLOTS: tl.constexpr = rows.shape[0]
    if FORMAT.code == "e2m1":
        pairs = load_tile(values, rows, has_row, 0, FORMAT.value_bytes, QUANTIZED_TILE // 2)
        unscaled = _from_e2m1(tl.interleave(pairs & 15, pairs >> 4))
    else:
        places = rows[:, None] * FORMAT.value_bytes + tl.arange(0, QUANTIZED_TILE)[None, :]
        unscaled = _from_e4m3(tl.load(values + places, has_row[:, None], 0))
    block = tl.arange(0, QUANTIZED_TILE // _RUN)[None, :, None] * _RUN // FORMAT.block
    scale = _load_scales(scales, rows[:, None, None], has_row[:, None, None], block, FORMAT)
    runs = unscaled.reshape(SLOTS, QUANTIZED_TILE // _RUN, _RUN) * scale
    latents = runs.to(DTYPE).reshape(SLOTS, QUANTIZED_TILE)
    if FORMAT.channels - FORMAT.rotary < QUANTIZED_TILE:  # The rotary part ends the tile.
        rotary = load_rotary(values, rows, has_row, FORMAT, DTYPE)[:, None, :]
        rotary = rotary.broadcast_to(SLOTS, QUANTIZED_TILE // FORMAT.rotary, FORMAT.rotary)
        is_code = tl.arange(0, QUANTIZED_TILE)[None, :] < FORMAT.code_bytes
        latents = tl.where(is_code, latents, rotary.reshape(SLOTS, QUANTIZED_TILE))
    return latents


@triton.jit
def load_rotary(
    values: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    pairs = values.to(tl.pointer_type(tl.bfloat16))
    first: tl.constexpr = FORMAT.code_bytes // 2
    rotary = load_tile(pairs + first, rows, has_row, 0, FORMAT.value_bytes // 2, FORMAT.rotary)
    return rotary.to(tl.float32).to(DTYPE)


@triton.jit
def _load_scales(
    scales: tl.tensor, row: tl.tensor, exists: tl.tensor, block: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    if FORMAT.scale == "float32":
        words = scales.to(tl.pointer_type(tl.float32))
        scale = tl.load(words + row * FORMAT.blocks + block, exists, 0.0)
    elif FORMAT.scale == "e4m3":
        scale = _from_e4m3(tl.load(scales + row * FORMAT.scale_bytes + block, exists, 0))
    else:
        exponent = tl.load(scales + row * FORMAT.scale_bytes + block, exists, 0).to(tl.uint32)
        # The highest bit of the mantissa makes both 2**-127 and NaN.
        bits = exponent << 23 | ((exponent == 0) | (exponent == 255)).to(tl.uint32) << 22
        scale = bits.to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Moved into a float16, a code is 256 times too small, even a denormal one."""
    codes = codes.to(tl.uint16)
    bits = tl.where(codes & 0x7F == 0x7F, 0x7E00, (codes + (codes & 0x80)) << 7)
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256).to(tl.float32)


@triton.jit
def _from_e2m1(codes: tl.tensor) -> tl.tensor:
    codes = codes.to(tl.uint16)
    bits = (codes & 7) << 9 | (codes & 8) << 12
    return (bits.to(tl.float16, bitcast=True) * 16384).to(tl.float32)
