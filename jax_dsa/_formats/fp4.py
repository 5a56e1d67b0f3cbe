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
    code = nearest_level(scaled) | bits >> 28 & 8
    scale = jnp.where(largest > _INFINITY, _NAN_SCALE, scale)[..., 0]
    # Explicit sharding follows a reshape that joins axes or splits one, and not both at once.
    return pack(code.reshape(x.shape)), scale.astype(jnp.uint8).view(jnp.float8_e8m0fnu)


def decode(packed: jax.Array, scales: jax.Array) -> jax.Array:
    """Packed codes and scales to float32 `[..., D]`."""
    shape = (*packed.shape[:-1], 2 * packed.shape[-1])
    code = unpack(packed).reshape(*scales.shape, BLOCK)
    scale = scales.view(jnp.uint8).astype(jnp.int32)[..., None]
    level = code & 7
    halves = halves_of(level)

    unscaled = halves.astype(jnp.float32).view(jnp.int32)
    exponent = jnp.where(level == 0, 0, (unscaled >> _MANTISSA_BITS) + scale - 128)
    normal = exponent << _MANTISSA_BITS | unscaled & _MANTISSA
    denormal = halves << jnp.minimum(scale, 1) + 21
    magnitude = jnp.where(exponent < 1, denormal, jnp.where(exponent < 255, normal, _INFINITY))
    bits = jnp.where(scale == _NAN_SCALE, _NAN, magnitude | code >> 3 << 31)
    return bits.view(jnp.float32).reshape(shape)


def nearest_level(size: jax.Array) -> jax.Array:
    """A code without its sign bit. Levels step by 0.5 up to 2, by 1 up to 4, and then by 2."""
    level = jnp.minimum(jnp.round(2 * size), jnp.round(size) + 2)
    return jnp.minimum(level, jnp.minimum(jnp.round(size / 2) + 4, 7)).astype(jnp.int32)


def halves_of(level: jax.Array) -> jax.Array:
    """Twice the size that a level stands for."""
    return jnp.where(level < 2, level, (2 + (level & 1)) << (level >> 1) >> 1)


def pack(code: jax.Array) -> jax.Array:
    """Codes `[..., D]` to uint8 `[..., D / 2]`, with the even channel in the low half."""
    pairs = code.astype(jnp.uint8).reshape(*code.shape[:-1], code.shape[-1] // 2, 2)
    even, odd = jnp.unstack(pairs, axis=-1)
    return even | odd << 4


def unpack(packed: jax.Array) -> jax.Array:
    pairs = jnp.stack([packed & 15, packed >> 4], axis=-1).astype(jnp.int32)
    return pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1])
