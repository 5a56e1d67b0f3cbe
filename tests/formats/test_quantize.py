"""The formats, the rotation, and writing to pools."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jax_dsa
from jax_dsa import quantize_fp4, quantize_fp8
from tests.support import inputs, oracle

# Rounding is XLA's work, so it is checked on each platform.
pytestmark = [pytest.mark.implementations("xla"), pytest.mark.usefixtures("implementation")]
quantizers = pytest.mark.parametrize("quantize", [quantize_fp8, quantize_fp4])


def vectors(dtype):
    """Many magnitudes, and so few mantissa bits that many values lie halfway between two codes."""
    rng = np.random.default_rng(0)
    return (rng.integers(-255, 256, (300, 64)) * 2.0 ** rng.integers(-14, 6, (300, 1))).astype(
        dtype
    )


@pytest.mark.parametrize("dtype", inputs.FLOATS)
@pytest.mark.parametrize(
    ("quantize", "code", "block"),
    [(quantize_fp8, ml_dtypes.float8_e4m3fn, 64), (quantize_fp4, ml_dtypes.float4_e2m1fn, 32)],
)
@pytest.mark.quick
def test_scales_round_up_and_values_to_nearest_even(quantize, code, block, dtype):
    x = vectors(dtype)
    blocks = x.astype(np.float64).reshape(len(x), -1, block)
    largest = np.abs(blocks).max(-1, keepdims=True) / float(ml_dtypes.finfo(code).max)
    scales = 2 ** np.ceil(np.log2(largest))
    expected = ((blocks / scales).astype(code).astype(np.float64) * scales).reshape(x.shape)
    assert_array_equal(oracle.as_float64(jax.jit(quantize)(x)), expected)
    assert_array_equal(jax.jit(lambda x: quantize(x).dequantize())(x), expected)


def test_fp8_scales_need_not_be_powers_of_two():
    x = vectors(np.float32)
    quantized = quantize_fp8(x, power_of_two=False)
    assert_allclose(quantized.scales[:, 0], np.abs(x).max(-1) / 448, 1e-6)


@pytest.mark.parametrize(("quantize", "largest"), [(quantize_fp8, 448), (quantize_fp4, 6)])
def test_infinities_saturate_zeros_stay_and_nan_shows(quantize, largest):
    x = np.zeros((3, 32), np.float32)
    x[0, :3], x[2, :2] = [np.inf, -np.inf, 1], [1, np.nan]
    quantized = jax.jit(quantize)(x)
    decoded, scales = np.asarray(quantized.dequantize()), oracle.as_float64(quantized.scales)
    assert_array_equal(decoded[0, :3] / scales[0], [largest, -largest, 0])
    assert np.isfinite(scales[:2]).all() and not decoded[1].any() and np.isnan(decoded[2, 1])


def test_every_fp4_code_decodes_with_every_scale():
    x = inputs.fp4(
        np.arange(256).reshape(1, 256).repeat(256, 0), np.arange(256).repeat(16).reshape(256, 16)
    )
    with np.errstate(over="ignore"):
        assert_array_equal(
            jax.jit(lambda x: x.dequantize())(x), oracle.as_float64(x).astype(np.float32)
        )


@quantizers
def test_quantizing_carries_no_gradient(quantize):
    assert not jax.grad(lambda x: quantize(x).dequantize().sum())(vectors(np.float32)).any()


@pytest.mark.parametrize("channels", [1, 2, 128])
def test_hadamard_is_sylvesters_matrix(channels):
    signs = (-1.0) ** np.bitwise_count(np.arange(channels)[:, None] & np.arange(channels))
    rotated = jax.jit(jax_dsa.hadamard)(np.eye(channels, dtype=np.float32))
    assert_allclose(rotated, signs / np.sqrt(channels), 1e-6)


def test_hadamard_has_the_bits_of_butterflies_and_concatenates_nothing():
    """XLA for GPUs in jax 0.12.1 never finishes with a chain of concatenations after a RoPE's."""
    x = np.random.default_rng(0).standard_normal((5, 128), np.float32)
    x[0], expected = -0.0, x
    for _ in range(7):
        even, odd = expected[:, ::2], expected[:, 1::2]
        expected = np.concatenate([even + odd, even - odd], axis=1)
    rotate = jax.jit(jax_dsa.hadamard)
    assert_array_equal(rotate(x).view(np.int32), (expected * np.float32(128**-0.5)).view(np.int32))
    assert "concatenate" not in rotate.lower(x).as_text()


def filled(quantize, value, *shape):
    return jax.jit(lambda: quantize(jnp.full((*shape, 128), value, jnp.float32)))()


@quantizers
def test_a_write_drops_bad_slots_and_keeps_or_takes_the_old_pool(quantize):
    pool, keys = filled(quantize, 0, 2, 4), filled(quantize, 1, 4)
    slots, expected = np.array([3, -1, 8, -(2**31)], np.int32), np.zeros((2, 4, 128))
    expected[0, 3] = 1
    old, new = jax.jit(lambda pool: (pool, jax_dsa.write_keys(pool, keys, slots)))(pool)
    assert not oracle.as_float64(old).any()
    assert_array_equal(oracle.as_float64(new), expected)
    donated = jax.jit(jax_dsa.write_keys, donate_argnums=0)(pool, keys, slots)
    assert_array_equal(oracle.as_float64(donated), expected)


@quantizers
def test_a_donated_pool_is_not_copied(quantize):
    pool, keys = (jax.eval_shape(lambda s=s: filled(quantize, 0, *s)) for s in [(4096, 64), (8,)])
    lowered = jax.jit(jax_dsa.write_keys, donate_argnums=0).lower(pool, keys, np.arange(8))
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**16 and memory.alias_size_in_bytes >= pool.values.size


@pytest.mark.parametrize(("quantize", "key_bytes"), [(quantize_fp8, 132), (quantize_fp4, 68)])
def test_a_page_of_bytes_holds_its_values_and_then_its_scales(quantize, key_bytes):
    pool = jax.device_get(jax.jit(quantize)(vectors(np.float32).reshape(3, 50, 128)))
    cache = jax_dsa.pool_to_bytes(pool)
    assert cache.shape == (3, 50, 1, key_bytes)
    assert np.asarray(cache[1]).tobytes() == pool.values[1].tobytes() + pool.scales[1].tobytes()
    assert_array_equal(oracle.as_float64(jax_dsa.pool_from_bytes(cache)), oracle.as_float64(pool))


def test_padded_rows_have_no_positions_and_no_slots():
    _, indices = jax_dsa.top_k(inputs.scores("ascending", (3, 8)), 2, ends=np.array([8, -4, 1]))
    assert_array_equal(indices, [[7, 6], [-1, -1], [0, -1]])
    slots = jax_dsa.physical_slots(indices, np.array([[5, 2], [1, 0], [3, -1]]), 4)
    assert_array_equal(slots, [[11, 10], [-1, -1], [12, -1]])
    assert_array_equal(jax_dsa.physical_slots(np.array([[8, 2**31 - 1]]), np.array([1, 2]), 4), -1)
