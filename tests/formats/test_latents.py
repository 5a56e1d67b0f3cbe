"""Quantized latents: their bytes, writes to their pools, and FlashMLA's layouts."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn
from numpy.testing import assert_array_equal

import jax_dsa
from jax_dsa import QuantizedLatents, pool_from_bytes, pool_to_bytes, quantize_latents
from jax_dsa._formats.latents import rounded
from tests.support import latents

pytestmark = pytest.mark.implementations("xla")  # So that they run on a GPU too.
formats = pytest.mark.parametrize("format", latents.FORMATS)

ROWS = 128  # One shape serves most tests, so that each format compiles once.


def normal(format, *rows, seed=0):
    shape = *rows, latents.channels_of(format)
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_same_bytes(actual, expected):
    assert actual.format == expected.format
    assert_array_equal(actual.values, expected.values, strict=True)
    assert_array_equal(actual.scales, expected.scales, strict=True)


def assert_packs_as_numpy_does(x, format, implementation):
    actual = quantize_latents(x, format, implementation=implementation)
    assert_same_bytes(actual, latents.pack(x, format))


def around(x):
    return np.stack([np.nextafter(x, 0), x, np.nextafter(x, np.inf)], -1)


@formats
def test_the_bytes_at_every_magnitude(implementation, format):
    x = normal(format, ROWS) * np.logspace(-7, 7, ROWS, dtype=np.float32)[:, None]
    x[1::2] = x[1::2].astype(jnp.bfloat16)  # Those often lie on a tie.
    x[::8, 32:192], x[::8, :4] = 0, -0.0
    assert_packs_as_numpy_does(x, format, implementation)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_inputs(implementation, dtype):
    assert_packs_as_numpy_does(normal("v4", ROWS).astype(dtype), "v4", implementation)


def test_fp4_divides_exactly_on_and_beside_every_tie(implementation):
    scales = np.arange(1, 127, dtype=np.uint8).view(float8_e4m3fn).astype(np.float32)
    ties = np.float32([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x = np.zeros((ROWS, 32, 16), np.float32)
    x[:126, :3, 0] = 6 * scales[:, None]
    x[:126, :3, 1:8] = around(scales[:, None] * ties).swapaxes(1, 2)
    x[:126, :3, 8:15] = -x[:126, :3, 1:8]
    x[:125, 3:6, 0] = around(3 * (scales[1:] + scales[:-1]))
    assert_packs_as_numpy_does(x.reshape(ROWS, 512), "v4.1_fp4", implementation)


@formats
def test_decoding_every_code(implementation, format):
    stored = latents.random_bytes(format, ROWS)
    assert_array_equal(stored.dequantize(), latents.unpack(stored))
    assert not jax.tree.map(np.zeros_like, stored).dequantize().any()


def test_scales_that_are_no_powers_of_two(implementation):
    stored = latents.pack(normal("v3.2", ROWS), "v3.2", power_of_two=False)
    assert (stored.scales.view(np.uint32) << 9).all()
    assert_array_equal(stored.dequantize(), latents.unpack(stored).astype(np.float32))


def test_the_smallest_and_the_largest_e8m0_scale(implementation):
    fours = np.full((ROWS, 512), 4, float8_e4m3fn).view(np.uint8)
    scales = np.resize(np.uint8([0, 127, 255, 1]), (ROWS, 16))
    decoded = QuantizedLatents(fours, scales, "v4.1").dequantize()
    assert_array_equal(decoded[0, :128:32], np.float32([2.0**-125, 4, np.nan, 2.0**-124]))


@formats
def test_infinities_saturate_and_nan_stays(implementation, format):
    x = normal(format, ROWS)
    x[0, [0, -1]], x[0, [1, -2]], x[1, [5, -5]] = np.inf, -np.inf, np.nan
    decoded = np.array(quantize_latents(x, format).dequantize())
    assert np.isfinite(decoded[0]).all()
    assert (decoded[0, [0, -1]] >= 6 * 448).all() and (decoded[0, [1, -2]] <= -6 * 448).all()
    is_nan = np.isnan(x)
    if format == "v4.1_fp4":
        is_nan = is_nan.reshape(ROWS, 32, 16).any(-1).repeat(16, -1)
    assert_array_equal(np.isnan(decoded), is_nan)


@formats
def test_rounding_at_any_width_follows_the_format(format):
    x, (_, quantized, block, _) = normal(format, ROWS), latents.FORMATS[format]
    expected = latents.unpack(latents.pack(x, format))
    assert_array_equal(rounded(x, format, 64), expected)
    kept = np.r_[:block, quantized : min(quantized + 6, x.shape[1])]
    assert_array_equal(rounded(x[:, kept], format, 6), expected[:, kept])


def test_writes_drop_invalid_slots(implementation):
    pool, keys = (latents.pack(normal("v4", *rows, seed=rows[0]), "v4") for rows in [(3, 4), (4,)])
    written = jax_dsa.write_keys(pool, keys, np.array([5, -1, 12, 0]))
    for old, new in [(pool.values, keys.values), (pool.scales, keys.scales)]:
        old[1, 1], old[0, 0] = new[0], new[3]
    assert_same_bytes(written, pool)


@pytest.mark.parametrize(
    ("format", "layout", "key_bytes"),
    [
        ("v3.2", None, 656),
        ("v3.2_no_rope", None, 528),
        ("v4.1", "inline", 528),
        ("v4.1_fp4", "inline", 288),
    ],
)
def test_inline_caches_hold_codes_then_scales_then_rotary_channels(format, layout, key_bytes):
    pool = latents.random_bytes(format, 3, 5)
    cache = np.concatenate([pool.values[..., :512], pool.scales, pool.values[..., 512:]], -1)
    cache = cache.reshape(3, 5, 1, key_bytes)
    assert_array_equal(pool_to_bytes(pool, layout=layout), cache, strict=True)
    assert_same_bytes(pool_from_bytes(cache, format=format, layout=layout), pool)


@pytest.mark.parametrize(
    ("format", "layout", "page_size", "stride"),
    [("v4", None, 64, 37440), ("v4.1", "split", 2, 1536), ("v4.1_fp4", "split", 8, 2304)],
)
def test_split_caches_are_padded_and_load_in_any_of_their_shapes(format, layout, page_size, stride):
    pool = latents.random_bytes(format, 3, page_size)
    pages = np.concatenate([pool.values.reshape(3, -1), pool.scales.reshape(3, -1)], 1)
    padding = [(0, 0), (0, stride - pages.shape[1])]
    assert_array_equal(pool_to_bytes(pool, layout=layout), np.pad(pages, padding), strict=True)
    with_garbage = np.pad(pages, padding, constant_values=255)
    for cache in (with_garbage, pages, pages.reshape(3, page_size, 1, -1)):
        assert_same_bytes(pool_from_bytes(cache, format=format, layout=layout), pool)


def test_latents_and_key_sets_survive_exports_and_pickles():
    keys = jax_dsa.KeySet(latents.random_bytes("v4.1", 2), ends=np.int32(2))
    exported = jax.export.export(jax.jit(lambda keys: keys.kv))(keys)
    loaded = jax.export.deserialize(exported.serialize())
    assert_same_bytes(loaded.call(pickle.loads(pickle.dumps(keys))), keys.kv)


POOL = latents.random_bytes("v4.1", 2, 4)
OTHER_528 = latents.random_bytes("v3.2_no_rope", 1)
CACHE = np.zeros((2, 4, 1, 528), np.uint8)
FLOATS = np.zeros((1, 1, 512), np.float32)
from_cache = partial(pool_from_bytes, CACHE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(quantize_latents, FLOATS, "V4"), ValueError, "format must be one of .*got 'V4'"),
        (partial(quantize_latents, FLOATS, "v3.2"), ValueError, r"x must .*576\] for 'v3.2', got"),
        (partial(quantize_latents, CACHE, "v4"), TypeError, "x must be float32 .*got uint8"),
        (partial(rounded, FLOATS, "v4", 8), ValueError, "a multiple of 64 channels, got 504"),
        (
            QuantizedLatents(POOL.values, POOL.scales, "v4").dequantize,
            ValueError,
            r"values must have shape \(2, 4, 576\) for 'v4', got \(2, 4, 512\)",
        ),
        (
            QuantizedLatents(POOL.values, POOL.scales[0], "v4.1").dequantize,
            ValueError,
            r"scales must have shape \(2, 4, 16\)",
        ),
        (QuantizedLatents(FLOATS, POOL.scales, "v4.1").dequantize, TypeError, "must be uint8"),
        (partial(jax_dsa.write_keys, POOL, OTHER_528, [0]), TypeError, "'v4.1' as .*_no_rope'"),
        (partial(jax_dsa.write_keys, POOL, FLOATS[0], [0]), TypeError, "'v4.1' as .*got float32"),
        (partial(pool_to_bytes, POOL), ValueError, "layout for 'v4.1' .*'split'], got None"),
        (partial(pool_to_bytes, OTHER_528), ValueError, r"pool must have shape \[pages, page_size"),
        (from_cache, ValueError, "needs its format"),
        (partial(from_cache, layout="inline"), ValueError, "layout must be one of .*got 'inline'"),
        (partial(from_cache, format="v4.1"), ValueError, "layout for 'v4.1' must be one of"),
        (partial(from_cache, format="v3.2", layout="split"), ValueError, r"\['inline'\], got"),
        (partial(from_cache, format="v3.2"), ValueError, r"1, 656\] for inline 'v3.2', got"),
        (partial(from_cache, format="v3.2_no_rope", channels=64), ValueError, "must be 512"),
        (
            partial(pool_from_bytes, np.zeros((2, 1200), np.uint8), format="v4"),
            ValueError,
            r"padding to a multiple of 576, for split 'v4', got \(2, 1200\)",
        ),
        (
            partial(jax_dsa.indexer_scores, FLOATS, POOL, FLOATS[..., 0]),
            TypeError,
            "keys must be .*got QuantizedLatents",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
