"""Integers that order as scores do: zeros tie, and NaNs tie above `+inf`."""

import triton
import triton.language as tl


@triton.constexpr_function
def nan_rank(dtype: tl.dtype) -> int:
    """One more than the bits of `+inf`."""
    return (1 << dtype.primitive_bitwidth - 1) - (1 << dtype.fp_mantissa_width) + 1


@triton.jit
def rank_of(scores: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = scores.dtype.primitive_bitwidth
    NAN: tl.constexpr = nan_rank(scores.dtype)
    bits = scores.to(tl.int32 if BITS == 32 else tl.int16, bitcast=True).to(tl.int32)
    magnitude = bits & ((1 << BITS - 1) - 1)
    return tl.where(magnitude >= NAN, NAN, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def score_of(rank: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    bits = tl.where(rank < 0, -rank | -(1 << BITS - 1), rank)
    return bits.to(tl.int32 if BITS == 32 else tl.int16).to(DTYPE, bitcast=True)
