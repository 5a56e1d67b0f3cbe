"""Pools as DeepGEMM and FlashMLA keep them: in one array of bytes."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, ceil_div
from jax_dsa._formats import fp4
from jax_dsa._formats.latent_formats import FORMATS, Format
from jax_dsa._formats.latents import QuantizedLatents, format_named
from jax_dsa._formats.quantized import Quantized
from jax_dsa._formats.raw_bytes import as_bytes, from_bytes

# Those in which FlashMLA reads each format.
_LAYOUTS = {
    "v3.2": ["inline"],
    "v3.2_no_rope": ["inline"],
    "v4": ["split"],
    "v4.1": ["inline", "split"],
    "v4.1_fp4": ["inline", "split"],
}


def to_deepgemm(pool: Quantized, layout: Any) -> jax.Array:
    checks.one_of("layout", layout, [None, "split"])
    return _to_deepgemm(pool)


def from_deepgemm(cache: jax.Array, channels: int, layout: Any) -> Quantized:
    checks.one_of("layout", layout, [None, "split"])
    formats = {channels + 4: (channels, jnp.float8_e4m3fn, jnp.float32)}
    if channels % fp4.BLOCK == 0:
        fp4_bytes = channels // 2 + channels // fp4.BLOCK
        formats[fp4_bytes] = (channels // 2, jnp.uint8, jnp.float8_e8m0fnu)
    if cache.ndim != 4 or cache.shape[2] != 1 or cache.shape[3] not in formats:
        raise ValueError(
            f"cache must have shape [pages, page_size, 1, {' or '.join(map(str, formats))}] "
            f"for {channels} channels, got {cache.shape}. A cache of latents needs its format"
        )
    return _from_deepgemm(cache, *formats[cache.shape[3]])


def to_flashmla(pool: QuantizedLatents, layout: Any) -> jax.Array:
    return _to_flashmla(pool, _checked_layout(layout, pool.format))


def from_flashmla(cache: jax.Array, format: str, layout: Any) -> QuantizedLatents:
    sizes = format_named("format", format)
    layout, key_bytes = _checked_layout(layout, format), sizes.value_bytes + sizes.scale_bytes
    if cache.shape[2:] == (1, key_bytes):
        return _from_flashmla(cache, cache.shape[1], format, layout)
    takes = f"[pages, page_size, 1, {key_bytes}]"
    if layout == "split":
        page_size = cache.shape[1] // key_bytes if cache.ndim == 2 else 0
        if cache.shape[1:] in [(page_size * key_bytes,), (_page_stride(page_size, sizes),)]:
            return _from_flashmla(cache, page_size, format, layout)
        takes += f", or [pages, page_size * {key_bytes}] with or without padding to a multiple "
        takes += f"of {sizes.value_bytes},"
    raise ValueError(f"cache must have shape {takes} for {layout} {format!r}, got {cache.shape}")


def _checked_layout(layout: Any, format: str) -> str:
    layouts = _LAYOUTS[format]
    if layout is None and len(layouts) == 1:
        return layouts[0]
    return checks.one_of(f"layout for {format!r}", layout, layouts)


@partial(jax.jit, inline=True)
def _to_deepgemm(pool: Quantized) -> jax.Array:
    values, scales = as_bytes(pool.values), as_bytes(pool.scales)
    return _joined(values, scales).reshape(*pool.shape[:2], 1, values.shape[2] + scales.shape[2])


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _from_deepgemm(
    cache: jax.Array, value_bytes: int, value_dtype: Any, scale_dtype: Any
) -> Quantized:
    values, scales = _parted(cache, cache.shape[1], value_bytes, cache.shape[3] - value_bytes)
    return Quantized(values.view(value_dtype), from_bytes(scales, scale_dtype))


@partial(jax.jit, static_argnames="layout", inline=True)
def _to_flashmla(pool: QuantizedLatents, layout: str) -> jax.Array:
    sizes = FORMATS[pool.format]
    if layout == "inline":
        codes, rotary = jnp.split(pool.values, [sizes.code_bytes], axis=-1)
        return jnp.concatenate([codes, pool.scales, rotary], axis=-1)[:, :, None]
    pages = _joined(pool.values, pool.scales)
    return jnp.pad(pages, [(0, 0), (0, _page_stride(pool.shape[1], sizes) - pages.shape[1])])


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _from_flashmla(cache: jax.Array, page_size: Dim, format: str, layout: str) -> QuantizedLatents:
    sizes = FORMATS[format]
    if layout == "inline":
        borders = [sizes.code_bytes, sizes.code_bytes + sizes.scale_bytes]
        codes, scales, rotary = jnp.split(cache[:, :, 0], borders, axis=-1)
        return QuantizedLatents(jnp.concatenate([codes, rotary], axis=-1), scales, format)
    values, scales = _parted(cache, page_size, sizes.value_bytes, sizes.scale_bytes)
    return QuantizedLatents(values, scales, format)


def _page_stride(page_size: Dim, sizes: Format) -> Dim:
    """FlashMLA addresses a split pool in rows of values, so a page is a whole number of those."""
    rows = page_size + ceil_div(page_size * sizes.scale_bytes, sizes.value_bytes)
    return rows * sizes.value_bytes


def _joined(values: jax.Array, scales: jax.Array) -> jax.Array:
    """Split pages `[pages, bytes]`: all of a page's values, and then all of its scales."""
    return jnp.concatenate([_by_page(values), _by_page(scales)], axis=1)


def _parted(
    cache: jax.Array, page_size: Dim, value_bytes: int, scale_bytes: int
) -> tuple[jax.Array, jax.Array]:
    """The inverse of `_joined`. It ignores what follows a page's scales."""
    cache, border = _by_page(cache), page_size * value_bytes
    values, scales = cache[:, :border], cache[:, border : border + page_size * scale_bytes]
    slots = cache.shape[0], page_size
    return values.reshape(*slots, value_bytes), scales.reshape(*slots, scale_bytes)


def _by_page(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))
