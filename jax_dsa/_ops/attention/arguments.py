"""Checks of the arguments that attention and its loss share."""

from typing import Any

import jax

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._formats.pages import PagedKeys, checked_pages
from jax_dsa._formats.quantized import Quantized


def keys_like_q(name: str, x: Any, axes: str, q: jax.Array) -> Any:
    """`like_q` for what may have pages."""
    if not isinstance(x, PagedKeys):
        return like_q(name, x, axes, q)
    x = checked_pages(name, x, axes.removeprefix("N, "))
    like_q(f"{name}.pool", x.pool, axes, q)
    _check_count(name, x.page_table.shape[-1] * x.pool.shape[1])
    _check_count(f"{name}.pool", x.pool.shape[0] * x.pool.shape[1])
    return x


def floats(name: str, x: Any, axes: str) -> jax.Array:
    if isinstance(x, Quantized):
        raise TypeError(f"{name} must be a float array, got Quantized: pass {name}.dequantize()")
    return checks.array(name, x, checks.FLOATS, axes)


def like_q(name: str, x: Any, axes: str, q: jax.Array) -> jax.Array:
    """Checks that keys or values have the dtype of `q`, and fit its heads `H` and channels `D`."""
    x = floats(name, x, axes)
    heads, channels = q.shape[-2:]
    if x.dtype != q.dtype:
        raise TypeError(f"{name} must be {q.dtype}, as q is, got {x.dtype}")
    if axes.endswith("D") and x.shape[-1] != channels:
        raise ValueError(f"{name} must have q's {channels} channels, got shape {x.shape}")
    if "G" in axes and (x.shape[-2] == 0 or heads % x.shape[-2] != 0):
        raise ValueError(f"{name} must have groups that divide q's {heads} heads, got {x.shape}")
    _check_count(name, x.shape[-axes.count(",") - 1])
    return x


def _check_count(name: str, keys: Dim) -> None:
    if not is_symbolic_dim(keys) and keys >= 2**31:
        raise ValueError(f"{name} must have fewer than 2**31 keys, got {keys}")


def checked_indices(indices: Any, queries: Dim) -> jax.Array:
    indices = checks.integers("indices", indices, "T, k")
    if indices.shape[-2] != queries:
        raise ValueError(f"indices must have a row for q's {queries} queries, got {indices.shape}")
    return indices


def checked_scale(scale: Any, channels: Dim) -> float:
    if scale is None:
        return max(channels, 1) ** -0.5
    return checks.number("scale", scale)


def in_groups(x: jax.Array, groups: Dim) -> jax.Array:
    """Turns `[..., H, D]` into `[..., G, H / G, D]`."""
    *rows, heads, channels = x.shape
    return x.reshape(*rows, groups, heads // groups, channels)
