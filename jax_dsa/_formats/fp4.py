"""MXFP4 codes and scales. They are worked out on integers, since XLA flushes denormal floats."""

import jax
import jax.numpy as jnp

BLOCK = 32  # The channels that share a scale.

_MANTISSA_BITS = 23
_MANTISSA = 2**_MANTISSA_BITS - 1
_INFINITY = 0x7F80_0000
_NAN = 0x7FC0_0000
_NAN_SCALE = 255
_LARGEST_SCALE = 252  # Six times any larger one is infinite.


def encode(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """float32 `[..., D]` to packed codes and scales."""
    *rows, channels = x.shape
    bits = x.view(jnp.int32).reshape(*rows, channels // BLOCK, BLOCK)
    magnitude = bits & 0x7FFF_FFFF
    largest = magnitude.max(-1, keepdims=True)
    # Six is 1.5 * 2**2, so the sum carries into the exponent when the mantissa is above 1.5.
    scale = (jnp.minimum(largest, _INFINITY) + _MANTISSA // 2 >> _MANTISSA_BITS) - 2
    scale = jnp.clip(scale, 1, _LARGEST_SCALE)

    exponent = magnitude >> _MANTISSA_BITS
    significand = magnitude & _MANTISSA | jnp.minimum(exponent, 1) << _MANTISSA_BITS
    shift = jnp.maximum(jnp.maximum(exponent, 1) - scale - _MANTISSA_BITS, -126)
    scaled = significand.astype(jnp.float32) * (shift + 127 << _MANTISSA_BITS).view(jnp.float32)
    # Codes step by 0.5 up to 2, by 1 up to 4, and then by 2.
    code = jnp.minimum(jnp.round(2 * scaled), jnp.round(scaled) + 2)
    code = jnp.minimum(code, jnp.minimum(jnp.round(scaled / 2) + 4, 7)).astype(jnp.int32)
    # Explicit sharding follows a reshape that joins axes or splits one, and not both at once.
    code = (code | bits >> 28 & 8).astype(jnp.uint8).reshape(x.shape)

    even, odd = jnp.unstack(code.reshape(*rows, channels // 2, 2), axis=-1)
    scale = jnp.where(largest > _INFINITY, _NAN_SCALE, scale)[..., 0]
    return even | odd << 4, scale.astype(jnp.uint8).view(jnp.float8_e8m0fnu)


def decode(packed: jax.Array, scales: jax.Array) -> jax.Array:
    """Packed codes and scales to float32 `[..., D]`."""
    code = jnp.stack([packed & 15, packed >> 4], axis=-1).astype(jnp.int32)
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    code = code.reshape(shape).reshape(*scales.shape, BLOCK)
    scale = scales.view(jnp.uint8).astype(jnp.int32)[..., None]
    level = code & 7
    halves = jnp.where(level < 2, level, (2 + (level & 1)) << (level >> 1) >> 1)

    unscaled = halves.astype(jnp.float32).view(jnp.int32)
    exponent = jnp.where(level == 0, 0, (unscaled >> _MANTISSA_BITS) + scale - 128)
    normal = exponent << _MANTISSA_BITS | unscaled & _MANTISSA
    denormal = halves << jnp.minimum(scale, 1) + 21
    magnitude = jnp.where(exponent < 1, denormal, jnp.where(exponent < 255, normal, _INFINITY))
    bits = jnp.where(scale == _NAN_SCALE, _NAN, magnitude | code >> 3 << 31)
    return bits.view(jnp.float32).reshape(shape)
