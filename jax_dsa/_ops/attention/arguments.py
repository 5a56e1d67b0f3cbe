"""Checks of the arguments that attention and its loss share."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._formats.latents import QuantizedLatents, checked_latents
from jax_dsa._formats.pages import PagedKeys, checked_pages, stored
from jax_dsa._formats.quantized import Quantized


def keys_like_q(name: str, x: Any, axes: str, q: jax.Array) -> Any:
    """`like_q` for what may have pages."""
    if not isinstance(x, PagedKeys):
        return like_q(name, x, axes, q)
    x = checked_pages(name, x, axes.removeprefix("N, "))
    like_q(f"{name}.pool", x.pool, axes, q)
    _check_page_counts(name, x)
    return x


def latents_like_q(name: str, x: Any, q: jax.Array) -> Any:
    """`keys_like_q` for latents, which may be quantized."""
    if not isinstance(stored(x), QuantizedLatents):
        return keys_like_q(name, x, "N, D", q)
    if isinstance(x, PagedKeys):
        x = checked_pages(name, x, check=checked_latents)
        _check_page_counts(name, x)
    else:
        x = checked_latents(name, x, "N, D")
        _check_count(name, x.shape[-2])
    if x.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"{name} must have q's {q.shape[-1]} channels, "
            f"got {x.shape[-1]} in the format {stored(x).format!r}"
        )
    return x


def floats(name: str, x: Any, axes: str) -> jax.Array:
    if isinstance(x, Quantized | QuantizedLatents):
        kind = type(x).__name__
        raise TypeError(f"{name} must be a float array, got {kind}: pass {name}.dequantize()")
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


def _check_page_counts(name: str, x: PagedKeys) -> None:
    _check_count(name, x.page_table.shape[-1] * x.pool.shape[1])
    _check_count(f"{name}.pool", x.pool.shape[0] * x.pool.shape[1])


def _check_count(name: str, keys: Dim) -> None:
    if not is_symbolic_dim(keys) and keys >= 2**31:
        raise ValueError(f"{name} must have fewer than 2**31 keys, got {keys}")


def checked_indices(indices: Any, queries: Dim, name: str = "indices") -> jax.Array:
    indices = checks.integers(name, indices, "T, k")
    if indices.shape[-2] != queries:
        raise ValueError(f"{name} must have a row for q's {queries} queries, got {indices.shape}")
    return indices


def checked_sinks(sinks: Any, heads: Dim, groups: Dim) -> jax.Array | None:
    """Returns float32 `[1, G, H / G]`, which all queries share."""
    if sinks is None:
        return None
    sinks = checks.array("sinks", sinks, checks.FLOATS)
    if sinks.shape != (heads,):
        raise ValueError(f"sinks must have shape ({heads},), one a head, got {sinks.shape}")
    return in_groups(sinks.astype(jnp.float32)[None, :, None], groups)[..., 0]


def checked_options(
    q: jax.Array, *, scale: Any, deterministic: Any, memory_budget: Any, **others: Any
) -> dict[str, Any]:
    return others | {
        "scale": checked_scale(scale, q.shape[-1]),
        "deterministic": checks.flag("deterministic", deterministic),
        "memory_budget": checks.memory_budget(memory_budget),
    }


def checked_scale(scale: Any, channels: Dim) -> float:
    if scale is None:
        return max(channels, 1) ** -0.5
    return checks.number("scale", scale)


def in_groups(x: jax.Array, groups: Dim) -> jax.Array:
    """Turns `[..., H, D]` into `[..., G, H / G, D]`."""
    *rows, heads, channels = x.shape
    return x.reshape(*rows, groups, heads // groups, channels)
