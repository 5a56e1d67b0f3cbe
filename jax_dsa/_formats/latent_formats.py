"""The formats of quantized latents, and how each turns vectors into bytes and back."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.dims import ceil_div
from jax_dsa._formats import fp4
from jax_dsa._formats.quantized import FP8_MAX, encode_fp8, largest_magnitude, spacing
from jax_dsa._formats.raw_bytes import as_bytes, from_bytes

_FP4_MAX = 6.0
_SMALLEST_FP8 = 2.0**-9
_BFLOAT16_MAX = float(jnp.finfo(jnp.bfloat16).max)
_MANTISSA_BITS = 23


@dataclass(frozen=True)
class Format:
    """A vector's `values` are its codes and then its rotary channels, which stay bfloat16."""

    channels: int
    rotary: int
    block: int  # The channels that share a scale.
    code: Literal["e4m3", "e2m1"]
    scale: Literal["float32", "e8m0", "e4m3"]

    @property
    def blocks(self) -> int:
        return (self.channels - self.rotary) // self.block

    @property
    def code_bytes(self) -> int:
        return (self.channels - self.rotary) // (2 if self.code == "e2m1" else 1)

    @property
    def value_bytes(self) -> int:
        return self.code_bytes + 2 * self.rotary

    @property
    def scale_bytes(self) -> int:
        """Zeros fill them up to whole words."""
        return 4 * (self.blocks if self.scale == "float32" else ceil_div(self.blocks, 4))


FORMATS = {
    "v3.2": Format(576, rotary=64, block=128, code="e4m3", scale="float32"),
    "v3.2_no_rope": Format(512, rotary=0, block=128, code="e4m3", scale="float32"),
    "v4": Format(512, rotary=64, block=64, code="e4m3", scale="e8m0"),
    "v4.1": Format(512, rotary=0, block=32, code="e4m3", scale="e8m0"),
    "v4.1_fp4": Format(512, rotary=0, block=16, code="e2m1", scale="e4m3"),
}


@partial(jax.jit, static_argnames="format", inline=True)
def encode(x: jax.Array, format: Format) -> tuple[jax.Array, jax.Array]:
    """Floats `[..., D]` to the bytes of their values and of their scales."""
    x, rotary = jnp.split(x.astype(jnp.float32), [format.channels - format.rotary], axis=-1)
    blocks = x.reshape(*x.shape[:-1], format.blocks, format.block)
    if format.code == "e2m1":
        codes, scales = _encode_fp4(blocks)
    else:
        fp8 = encode_fp8(blocks, power_of_two=True)
        codes, scales = lax.collapse(fp8.values.view(jnp.uint8), -2), fp8.scales[..., 0]
    if format.scale == "e8m0":
        scales = (scales.view(jnp.uint32) >> _MANTISSA_BITS).astype(jnp.uint8)
    if format.rotary:
        rotary = jnp.clip(rotary, -_BFLOAT16_MAX, _BFLOAT16_MAX).astype(jnp.bfloat16)
        codes = jnp.concatenate([codes, as_bytes(rotary)], axis=-1)
    scales = as_bytes(scales)
    padding = [(0, 0)] * (scales.ndim - 1) + [(0, format.scale_bytes - scales.shape[-1])]
    return codes, jnp.pad(scales, padding)


@partial(jax.jit, static_argnames="format", inline=True)
def decode(values: jax.Array, scales: jax.Array, format: Format) -> jax.Array:
    """The inverse of `encode`, in float32."""
    codes, rotary = jnp.split(values, [format.code_bytes], axis=-1)
    x = _from_e2m1(fp4.unpack(codes)) if format.code == "e2m1" else _from_e4m3(codes)
    x = x.reshape(*x.shape[:-1], format.blocks, format.block)
    if format.scale == "float32":
        x *= from_bytes(scales, jnp.float32)[..., None]
    elif format.scale == "e4m3":
        x *= _from_e4m3(scales[..., : format.blocks, None])
    else:
        x = _times_e8m0(x, scales[..., : format.blocks, None])
    x = lax.collapse(x, -2)
    if not format.rotary:
        return x
    return jnp.concatenate([x, from_bytes(rotary, jnp.bfloat16).astype(jnp.float32)], axis=-1)


def _encode_fp4(blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """E2M1 has no NaN, so a block that holds one gets it as its scale."""
    is_nan = jnp.isnan(blocks)
    scales = _rounded_quotient(largest_magnitude(blocks), _FP4_MAX, FP8_MAX, 3, 2.0**-6)
    scales = jnp.maximum(scales, _SMALLEST_FP8)
    sizes = _rounded_quotient(jnp.where(is_nan, 0, jnp.abs(blocks)), scales, _FP4_MAX, 1, 1.0)
    codes = fp4.nearest_level(sizes) | jnp.where(jnp.signbit(blocks), jnp.int32(8), 0)
    scales = jnp.where(is_nan.any(-1), jnp.nan, scales[..., 0])
    return fp4.pack(lax.collapse(codes, -2)), scales.astype(jnp.float8_e4m3fn)


def _rounded_quotient(
    size: jax.Array,
    divisor: jax.Array | float,
    largest: float,
    mantissa_bits: int,
    smallest_normal: float,
) -> jax.Array:
    """`size / divisor` in a narrow float type.

    XLA's division may be off in its last bits, which can cross a tie. So it only finds the two
    neighbours, and an exact product chooses between them.
    """
    estimate = jnp.minimum(size / divisor, largest)
    step = spacing(estimate, mantissa_bits, smallest_normal)
    below = jnp.floor(estimate / step)
    tie = (below + 0.5) * step * divisor
    rounds_up = (size > tie) | ((size == tie) & (below % 2 == 1))
    return jnp.minimum(jnp.where(rounds_up, below + 1, below) * step, largest)


def _from_e4m3(codes: jax.Array) -> jax.Array:
    return codes.view(jnp.float8_e4m3fn).astype(jnp.float32)


def _from_e2m1(codes: jax.Array) -> jax.Array:
    sizes = 0.5 * fp4.halves_of(codes & 7).astype(jnp.float32)
    return jnp.where(codes < 8, sizes, -sizes)


def _times_e8m0(x: jax.Array, exponents: jax.Array) -> jax.Array:
    """The smallest scale is a denormal, which XLA would flush, so it applies in two steps."""
    scales = (jnp.maximum(exponents, 1).astype(jnp.uint32) << _MANTISSA_BITS).view(jnp.float32)
    return jnp.where(exponents == 0, 0.5 * x, x) * jnp.where(exponents == 255, jnp.nan, scales)
