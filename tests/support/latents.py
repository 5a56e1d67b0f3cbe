"""The formats of quantized latents in NumPy, written from their description alone."""

import numpy as np
from ml_dtypes import bfloat16, finfo, float4_e2m1fn, float8_e4m3fn, float8_e8m0fnu

from jax_dsa import QuantizedLatents

# The channels, how many of them are quantized, the block, and the type of a scale.
FORMATS = {
    "v3.2": (576, 512, 128, np.float32),
    "v3.2_no_rope": (512, 512, 128, np.float32),
    "v4": (512, 448, 64, float8_e8m0fnu),
    "v4.1": (512, 512, 32, float8_e8m0fnu),
    "v4.1_fp4": (512, 512, 16, float8_e4m3fn),
}


def channels_of(format):
    return FORMATS[format][0]


def pack(x, format, power_of_two=True):
    """Finite `x[..., D]` as `QuantizedLatents`."""
    _, quantized, block, scale_type = FORMATS[format]
    x, rows = np.asarray(x, np.float32), x.shape[:-1]
    blocks = x[..., :quantized].reshape(*rows, quantized // block, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    if format == "v4.1_fp4":
        scales = (largest / 6).clip(2.0**-9, 448).astype(scale_type)
        codes = (blocks / scales.astype(np.float32)).clip(-6, 6).astype(float4_e2m1fn)
        codes = codes.view(np.uint8).reshape(*rows, quantized)
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    else:
        scales = np.maximum(largest, np.float32(1e-4)).astype(np.float64) / 448
        scales = np.float32(2 ** np.ceil(np.log2(scales)) if power_of_two else scales)
        codes = (blocks / scales).clip(-448, 448).astype(float8_e4m3fn).reshape(*rows, quantized)
    most = float(finfo(bfloat16).max)
    rotary = x[..., quantized:].clip(-most, most).astype(bfloat16)
    padding = np.zeros((*rows, int(format == "v4")), np.uint8)
    scales = _joined(scales[..., 0].astype(scale_type), padding)
    return QuantizedLatents(_joined(codes, rotary), scales, format)


def unpack(latents):
    """float64 `[..., D]`."""
    _, quantized, block, scale_type = FORMATS[latents.format]
    values, scales = np.array(latents.values), np.array(latents.scales)
    scales = scales.view(scale_type)[..., : quantized // block].astype(np.float64).repeat(block, -1)
    if latents.format == "v4.1_fp4":
        codes = np.stack([values & 15, values >> 4], -1).reshape(scales.shape)
        return codes.view(float4_e2m1fn).astype(np.float64) * scales
    codes = values[..., :quantized].view(float8_e4m3fn).astype(np.float64)
    rotary = values[..., quantized:].view(bfloat16).astype(np.float64)
    return np.concatenate([codes * scales, rotary], -1)


def random_bytes(format, *rows):
    """Every code but NaN, under scales that are powers of two, or in FP4 under every scale."""
    rng = np.random.default_rng(0)
    channels, quantized, block, _ = FORMATS[format]
    sizes = 2.0 ** rng.integers(-12, 12, (*rows, channels // block + 1)).repeat(block, -1)
    latents = pack(rng.standard_normal((*rows, channels)) * sizes[..., :channels], format)
    codes = rng.integers(0, 256, latents.values[..., :quantized].shape, np.uint8)
    if format == "v4.1_fp4":
        return QuantizedLatents(codes, rng.integers(0, 127, (*rows, 32), np.uint8), format)
    latents.values[..., :quantized] = np.where(codes & 127 == 127, 0, codes)
    return latents


def _joined(*parts):
    return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], -1)
