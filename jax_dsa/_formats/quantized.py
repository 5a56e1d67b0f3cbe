"""Low-precision queries and keys."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Shape
from jax_dsa._formats import fp4

FP8_MAX = 448.0
_MANTISSA_BITS = 23
_EXPONENT_MASK = 0x7F80_0000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Vectors in a low-precision format, as a pytree. It carries no gradient.

    Attributes:
        values: For FP8, float8_e4m3fn `[..., D]`. For FP4, uint8 `[..., D / 2]`: two E2M1 codes a
            byte, the even channel in the low half.
        scales: For FP8, float32 `[..., 1]`, not negative. For FP4, float8_e8m0fnu `[..., D / 32]`.
    """

    values: jax.Array
    scales: jax.Array

    @property
    def shape(self) -> Shape:
        """The shape `[..., D]` of the vectors that this stands for."""
        *rows, width = self.values.shape
        return (*rows, 2 * width if is_fp4(self) else width)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Decodes the vectors that this stands for.

        Args:
            dtype: The float type of the result.

        Returns:
            `[..., D]`, computed in float32 and rounded once. It carries no gradient.

        Raises:
            TypeError: `values` or `scales` has a dtype of neither format.
            ValueError: Their shapes do not match.
        """
        return _decode(checked_vectors("Quantized", self, "D"), jnp.dtype(dtype))


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_dsa.Quantized",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def quantize_fp8(
    x: ArrayLike, *, power_of_two: bool = True, implementation: str | None = None
) -> Quantized:
    """Quantizes each vector of `x[..., D]` to FP8 (E4M3) with one scale, as DeepSeek-V3.2 does.

    Values round to nearest even and saturate, infinities included. NaN stays NaN.

    Args:
        x: `[..., D]`: float32, bfloat16 or float16.
        power_of_two: Whether to round each scale, `max(max |x|, 1e-4) / 448`, up to a power of two.
        implementation: `"xla"` or None.

    Returns:
        float8_e4m3fn `values[..., D]` and float32 `scales[..., 1]`, which carry no gradient.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `x` is a scalar, or `implementation` is another name.
    """
    x = lax.stop_gradient(checks.array("x", x, checks.FLOATS, "D"))
    checks.plain_jax(implementation)
    return encode_fp8(x, checks.flag("power_of_two", power_of_two))


def quantize_fp4(x: ArrayLike, *, implementation: str | None = None) -> Quantized:
    """Quantizes `x[..., D]` to MXFP4, with one scale for each 32 channels, as DeepSeek-V4 does.

    A block's scale is `max |x| / 6`, rounded up to a power of two. Values round to nearest even and
    saturate, infinities included. E2M1 has no NaN, so a NaN turns its whole block into NaN.

    Args:
        x: `[..., D]`: float32, bfloat16 or float16, with `D` a multiple of 32.
        implementation: `"xla"` or None.

    Returns:
        uint8 `values[..., D / 2]` and float8_e8m0fnu `scales[..., D / 32]`, with no gradient.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `D` is not a multiple of 32, or `implementation` is another name.
    """
    x = lax.stop_gradient(checks.array("x", x, checks.FLOATS, "D"))
    checks.plain_jax(implementation)
    if x.shape[-1] % fp4.BLOCK != 0:
        raise ValueError(f"x must have a multiple of {fp4.BLOCK} as its last axis, got {x.shape}")
    return _encode_fp4(x)


def is_fp4(x: Any) -> bool:
    return isinstance(x, Quantized) and x.values.dtype == jnp.uint8


def checked_vectors(name: str, x: Any, axes: str) -> Any:
    """Checks an argument that is plain floats or `Quantized`."""
    if not isinstance(x, Quantized):
        if getattr(x, "dtype", None) == jnp.float8_e4m3fn:
            raise TypeError(f"{name} must be Quantized(values, scales) to be FP8, got bare values")
        return checks.array(name, x, checks.FLOATS, axes)
    values = checks.array(f"{name}.values", x.values, [jnp.float8_e4m3fn, jnp.uint8], axes)
    *rows, width = values.shape
    scale_dtype, blocks = jnp.float32, 1
    if values.dtype == jnp.uint8:
        scale_dtype, blocks = jnp.float8_e8m0fnu, 2 * width // fp4.BLOCK
        if 2 * width % fp4.BLOCK != 0:
            raise ValueError(
                f"{name}.values must hold whole FP4 blocks of {fp4.BLOCK // 2} bytes, "
                f"got shape {values.shape}"
            )
    scales = checks.array(f"{name}.scales", x.scales, [scale_dtype])
    if scales.shape != (expected := (*rows, blocks)):
        raise ValueError(f"{name}.scales must have shape {expected}, got {scales.shape}")
    return lax.stop_gradient(Quantized(values, scales))


def factors(x: jax.Array | Quantized) -> tuple[jax.Array, jax.Array | None]:
    """Floats `[..., D]` and, unless they are all one, their scales `[...]`."""
    if not isinstance(x, Quantized):
        return x, None
    return (x.dequantize(jnp.bfloat16), None) if is_fp4(x) else (x.values, x.scales[..., 0])


def as_bits(x: jax.Array) -> jax.Array:
    """Floats move as integers: XLA would widen a whole array of narrow ones, and rewrite NaNs."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))


def product_dtype(*operands: jax.Array | Quantized) -> DTypeLike:
    """The narrowest type, FP8 aside, that holds every operand's values exactly."""
    values = [x.values if isinstance(x, Quantized) else x for x in operands]
    wide = {jnp.dtype(jnp.bfloat16) if x.dtype == jnp.uint8 else x.dtype for x in values}
    wide.discard(jnp.dtype(jnp.float8_e4m3fn))
    return jnp.float32 if len(wide) > 1 else next(iter(wide), jnp.bfloat16)


@partial(jax.jit, static_argnames="power_of_two", inline=True)
def encode_fp8(x: jax.Array, power_of_two: bool) -> Quantized:
    x = x.astype(jnp.float32)
    # The cap keeps every decoded value finite.
    scales = jnp.clip(largest_magnitude(x), 1e-4, FP8_MAX * 2.0**119) * (1 / FP8_MAX)
    if power_of_two:
        scales = _power_of_two_above(scales)
    values = _rounded(x / scales, FP8_MAX, mantissa_bits=3, smallest_normal=2.0**-6)
    return Quantized(values.astype(jnp.float8_e4m3fn), scales)


@partial(jax.jit, inline=True)
def _encode_fp4(x: jax.Array) -> Quantized:
    return Quantized(*fp4.encode(x.astype(jnp.float32)))


@partial(jax.jit, static_argnames="dtype", inline=True)
def _decode(x: Quantized, dtype: DTypeLike) -> jax.Array:
    if is_fp4(x):
        return fp4.decode(x.values, x.scales).astype(dtype)
    return (x.values.astype(jnp.float32) * x.scales).astype(dtype)


def largest_magnitude(x: jax.Array) -> jax.Array:
    return jnp.max(jnp.where(jnp.isnan(x), 0, jnp.abs(x)), axis=-1, keepdims=True, initial=0)


def _power_of_two_above(x: jax.Array) -> jax.Array:
    return ((x.view(jnp.int32) + (2**_MANTISSA_BITS - 1)) & _EXPONENT_MASK).view(jnp.float32)


def _rounded(x: jax.Array, largest: float, mantissa_bits: int, smallest_normal: float) -> jax.Array:
    """Rounds in float32: XLA may round twice in a narrowing cast, or skip one that is undone."""
    x = jnp.clip(x, -largest, largest)
    step = spacing(x, mantissa_bits, smallest_normal)
    return jnp.round(x / step) * step


def spacing(x: jax.Array, mantissa_bits: int, smallest_normal: float) -> jax.Array:
    """The distance between the two numbers of a narrow float type that lie around float32 `x`."""
    binade = jnp.maximum((x.view(jnp.int32) & _EXPONENT_MASK).view(jnp.float32), smallest_normal)
    return binade * 2.0**-mantissa_bits
