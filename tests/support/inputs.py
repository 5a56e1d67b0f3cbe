"""Seeded inputs."""

import jax.numpy as jnp
import numpy as np

from jax_dsa import Quantized

FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16]


def _specials(rng, shape, dtype):
    tiny = jnp.finfo(dtype).smallest_subnormal
    pool = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, 2 * tiny, 1, -1]
    return rng.choice(np.array(pool, dtype), shape)


def _any_bits(rng, shape, dtype):
    size = np.dtype(dtype).itemsize
    return rng.integers(0, 256**size, shape, f"u{size}").view(dtype)


def _ramp(shape):
    return np.broadcast_to(np.arange(shape[-1], dtype=np.float32), shape)


def _mixed(rng, shape, dtype):
    """Each row draws its own trend, tail, coarseness and share of zeros."""

    def draw(*choices):
        return rng.choice(choices, (*shape[:-1], 1))

    x = rng.standard_normal(shape) + draw(0, 0, 3, -3, 100) * _ramp(shape) / max(shape[-1], 1)
    x = np.sign(x) * np.abs(x) ** draw(1, 1, 2, 0.1) + draw(0, 0, -50, 1000)
    step = draw(1e-6, 0.01, 0.2, 1, 3)
    return np.floor(x / step) * step * (rng.random(shape) < draw(1, 1, 0.3, 0.02))


DISTRIBUTIONS = {
    "normal": lambda rng, shape, dtype: rng.standard_normal(shape, np.float32),
    "ties": lambda rng, shape, dtype: rng.integers(-2, 3, shape),
    "rounded": lambda rng, shape, dtype: np.floor(rng.standard_normal(shape)),
    "sparse": lambda rng, shape, dtype: rng.random(shape) * (rng.random(shape) < 0.002),
    "equal": lambda rng, shape, dtype: np.full(shape, -3),
    "ascending": lambda rng, shape, dtype: _ramp(shape) / 64,
    "descending": lambda rng, shape, dtype: -_ramp(shape) / 64,
    "periodic": lambda rng, shape, dtype: _ramp(shape) % 8 + rng.random(shape) / 2,
    "specials": _specials,
    "any_bits": _any_bits,
    "mixed": _mixed,
}


def scores(distribution, shape, dtype=jnp.float32, seed=0):
    return DISTRIBUTIONS[distribution](np.random.default_rng(seed), shape, dtype).astype(dtype)


def windows(rng, rows, columns):
    """Mostly proper windows, and some that are empty, inverted or reach past the row."""
    return {
        "starts": rng.integers(-3, columns // 2 + 1, rows, np.int32),
        "ends": rng.integers(columns // 4 - 3, columns + 9, rows, np.int32),
    }


def fp4(packed, scale_bytes):
    return Quantized(packed.astype(np.uint8), scale_bytes.astype(np.uint8).view(jnp.float8_e8m0fnu))


def exact_vectors(rng, shape, format):
    """Small integers, whose sums every implementation computes exactly."""
    if format == "fp4":
        *rows, channels = shape
        codes = rng.choice([0, 2, 4, 5, 8, 10, 12, 13], (2, *rows, channels // 2))
        return fp4(codes[0] | codes[1] << 4, rng.integers(126, 128, (*rows, channels // 32)))
    values = rng.integers(-3, 4, shape).astype(np.float32)
    if format != "fp8":
        return values.astype(format)
    scales = 2.0 ** rng.integers(-1, 2, (*shape[:-1], 1))
    return Quantized(values.astype(jnp.float8_e4m3fn), scales.astype(np.float32))


def exact_indexer(rows, keys, heads=8, channels=64, formats=("fp8", "fp8"), seed=0):
    """`q, keys, weights` for the row axes `rows` and the key axes `keys`."""
    rng = np.random.default_rng(seed)
    return (
        exact_vectors(rng, (*rows, heads, channels), formats[0]),
        exact_vectors(rng, (*keys, channels), formats[1]),
        rng.integers(-2, 3, (*rows, heads)).astype(np.float32),
    )
