"""Unpacks MXFP4 vectors of up to 256 channels, in registers, padded to 128 or 256.

A vector *fits* if its block scales lie close enough together to become exact FP8 values with one
scale. Those go to the FP8 tensor cores, with their channels interleaved: four from each block in
turn, because a thread that loads one block then holds just what the tensor cores ask of it.
A score whose query or key does not fit comes from `widen` instead.
"""

import triton
import triton.language as tl

_WIDEST_SPREAD = tl.constexpr(11)  # From 6 * 2**6 down to 0.5 * 2**-5, FP8's smallest normal.
_LARGEST_KEY_SCALE = tl.constexpr(252)  # Beyond it lie infinities and NaN.
_QUERY_SCALE_RANGE = tl.constexpr(48)  # A query's scale applies first, so it must leave room.


@triton.jit
def load_vectors(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Codes as words `[rows, 4 or 8 blocks, 4]`, and each row's scale bytes as one integer."""
    BLOCKS: tl.constexpr = CHANNELS // 32
    PADDED: tl.constexpr = 4 if BLOCKS <= 4 else 8
    SCALES: tl.constexpr = tl.uint32 if PADDED == 4 else tl.uint64
    word = tl.arange(0, 4 * PADDED)[None, :]
    words = values.to(tl.pointer_type(tl.uint32)) + row[:, None] * (4 * BLOCKS) + word
    codes = tl.load(words, mask[:, None] & (word < 4 * BLOCKS), other=0)
    if BLOCKS == PADDED:
        exponents = tl.load(scales.to(tl.pointer_type(SCALES)) + row, mask, other=0)
    else:
        exponents = tl.zeros(row.shape, SCALES)
        for block in tl.static_range(PADDED):
            byte = tl.load(scales + row * BLOCKS + block % BLOCKS, mask, other=0)
            exponents |= byte.to(SCALES) << 8 * block
    return codes.reshape(row.shape[0], PADDED, 4), exponents


@triton.jit
def narrow(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """FP8 `[rows, channels]` in interleaved order, to be multiplied by `row_scale`."""
    ROWS: tl.constexpr = codes.shape[0]
    BLOCKS: tl.constexpr = codes.shape[1]
    drop = _drops(exponents)[:, :, None]
    # Tables of the FP8 bytes for 0, 0.5, 1, 1.5 and for 2, 3, 4, 6; then half those of -0 to -6.
    small, large = 0x6C686000 - drop * 0x08080800, 0x7C787470 - drop * 0x08080808
    minus_small, minus_large = 0x76747040 - drop * 0x04040400, 0x7E7C7A78 - drop * 0x04040404
    codes = tl.join(codes, codes >> 16).reshape(ROWS, BLOCKS, 8)
    # A code with its sign bit set looks up zero.
    words = _look_up(small, large, codes) + 2 * _look_up(minus_small, minus_large, codes ^ 0x8888)
    words = words.permute(0, 2, 1).reshape(ROWS, 8 * BLOCKS)
    even = tl.join(words.to(tl.uint8), (words >> 8).to(tl.uint8))
    odd = tl.join((words >> 16).to(tl.uint8), (words >> 24).to(tl.uint8))
    octets = tl.join(even, odd).permute(0, 1, 3, 2).reshape(ROWS, 32 * BLOCKS)
    return octets.to(tl.float8e4nv, bitcast=True)


@triton.jit
def interleaved_channels(CHANNELS: tl.constexpr) -> tl.tensor:
    """The channel at each place of the interleaved order."""
    BLOCKS: tl.constexpr = CHANNELS // 32
    place = tl.arange(0, CHANNELS)
    return place // 4 % BLOCKS * 32 + place // (4 * BLOCKS) * 4 + place % 4


@triton.jit
def row_scale(exponents: tl.tensor) -> tl.tensor:
    return _power_of_two(_largest(exponents)) * (1 / 64)


@triton.jit
def key_misfits(exponents: tl.tensor) -> tl.tensor:
    """`[rows, blocks]`: a key fits if none of its entries is set."""
    too_large = _largest(exponents)[:, None] > _LARGEST_KEY_SCALE
    return (_drops(exponents) > _WIDEST_SPREAD) | too_large


@triton.jit
def query_misfits(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """The same for the heads of queries."""
    largest = _largest(exponents)[:, None]
    has_values = tl.max(codes & 0x77777777, 2) != 0
    too_small = largest < 127 - _QUERY_SCALE_RANGE
    too_large = largest > 127 + _QUERY_SCALE_RANGE
    return (_drops(exponents) > _WIDEST_SPREAD) | too_large | (too_small & has_values)


@triton.jit
def widen(codes: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """The exact values, as float32 `[rows, channels]` in their own order."""
    code = codes[:, :, :, None] >> 4 * tl.arange(0, 8).to(tl.uint32)[None, None, None, :]
    tiny = ((code & 7) << 22 | (code & 8) << 28).to(tl.float32, bitcast=True)
    exponent = _by_block(exponents)
    scale = tl.where(exponent == 255, float("nan"), _power_of_two(exponent))
    return (tiny * 2.0**126 * scale[:, :, None, None]).reshape(codes.shape[0], 32 * codes.shape[1])


@triton.jit
def _by_block(exponents: tl.tensor) -> tl.tensor:
    BLOCKS: tl.constexpr = 8 if exponents.dtype == tl.uint64 else 4
    shifts = 8 * tl.arange(0, BLOCKS).to(exponents.dtype)
    return (exponents[:, None] >> shifts[None, :] & 255).to(tl.uint32)


@triton.jit
def _largest(exponents: tl.tensor) -> tl.tensor:
    largest = _largest_byte(exponents.to(tl.uint32))
    if exponents.dtype == tl.uint64:
        largest = tl.maximum(largest, _largest_byte((exponents >> 32).to(tl.uint32)))
    return largest


@triton.jit
def _largest_byte(word: tl.tensor) -> tl.tensor:
    halves = tl.maximum(word, word << 8), tl.maximum(word << 16, word << 24)
    return tl.maximum(halves[0], halves[1]) >> 24


@triton.jit
def _drops(exponents: tl.tensor) -> tl.tensor:
    return _largest(exponents)[:, None] - _by_block(exponents)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def _look_up(low: tl.tensor, high: tl.tensor, codes: tl.tensor) -> tl.tensor:
    """The bytes that the four lowest codes name in a table of eight."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, codes], tl.uint32, True, 1
    )
