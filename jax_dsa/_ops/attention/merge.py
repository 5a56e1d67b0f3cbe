"""Joins the attention of devices over their own shares of a context that is split between them."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_dsa._core import checks


def merge_attention(
    out: ArrayLike,
    lse: ArrayLike,
    *,
    axis_name: Hashable,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    implementation: str | None = None,
) -> Any:
    """Inside `shard_map`, joins every device's attention over its own keys into one softmax.

    Args:
        out: Floats `[..., T, H, V]`, from `sparse_mla` or `sparse_attention` with no sinks.
        lse: float32 `[..., T, H]`, from the same call.
        axis_name: The mesh axis, or tuple of axes, over which the keys are split.
        sinks: Floats `[H]`. They are counted once.
        return_lse: Whether to return the log-sum-exp over all the keys too.
        implementation: `"xla"` or None.

    Returns:
        `out[..., T, H, V]` over all the keys, or that and float32 `lse[..., T, H]`. They are the
        same on every device, and differentiable.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape is wrong, or `implementation` is another name.
        NameError: `axis_name` is not bound.
    """
    out = checks.array("out", out, checks.FLOATS, "T, H, V")
    lse = checks.array("lse", lse, [jnp.float32])
    if lse.shape != out.shape[:-1]:
        raise ValueError(f"lse must have shape {out.shape[:-1]} to match out, got {lse.shape}")
    checks.plain_jax(implementation)
    top = lax.pmax(lax.stop_gradient(lse), axis_name)
    is_empty = top == -jnp.inf
    top = jnp.where(is_empty, 0, top)
    share = jnp.exp(lse - top)
    weighted, total = lax.psum((share[..., None] * out.astype(jnp.float32), share), axis_name)
    total = jnp.where(is_empty, 1, total)
    merged, lse = weighted / total[..., None], top + jnp.log(total)
    if sinks is not None:
        sinks = checks.array("sinks", sinks, checks.FLOATS).astype(jnp.float32)
        if sinks.shape != lse.shape[-1:]:
            raise ValueError(f"sinks must have shape {lse.shape[-1:]}, got {sinks.shape}")
        merged *= jax.nn.sigmoid(lse - lax.expand_dims(sinks, range(lse.ndim - 1)))[..., None]
    if checks.flag("return_lse", return_lse):
        return merged.astype(out.dtype), jnp.where(is_empty, -jnp.inf, lse)
    return merged.astype(out.dtype)
