"""Joins what devices found in their own parts of a context that is split between them."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_dsa import _checks
from jax_dsa._top_k import Order, top_k
from jax_dsa._xla.top_k import take_chosen


def merge_top_k(
    scores: ArrayLike,
    indices: ArrayLike,
    *,
    axis_name: Hashable,
    order: Order = "index",
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Inside `shard_map`, keeps the best `k` of every device's best `k`.

    The result is exactly what one device selects from all the scores, ties and NaNs included.

    Args:
        scores: Floats `[..., k]`, as `top_k` or `indexer_top_k` returns them, in either order.
        indices: Integers `[..., k]`: positions in the whole context (see `offsets`), or -1. They
            must be below `2**31`.
        axis_name: The mesh axis, or tuple of axes, over which the keys are split.
        order: `"index"` or `"score"`, as in `top_k`.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `(scores, indices)`, `[..., k]`, the same on every device. The scores keep their dtype and
        carry no gradient, and the indices are int32.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
        NameError: `axis_name` is not bound.
    """
    scores = lax.stop_gradient(_checks.array("scores", scores, _checks.FLOATS, "k"))
    indices = _checks.integers("indices", _checks.signed("indices", indices), "k")
    if indices.shape != scores.shape:
        raise ValueError(
            f"indices must have the shape {scores.shape} of scores, got {indices.shape}"
        )
    if (k := scores.shape[-1]) == 0:
        return jnp.zeros(scores.shape, scores.dtype), jnp.zeros(indices.shape, indices.dtype)
    all_indices, all_scores = lax.all_gather(
        (indices, scores), axis_name, axis=scores.ndim - 1, tiled=True, to="invarying"
    )
    # In index order, with the padding last, the lower column is the lower index.
    unsigned, all_scores = lax.sort_key_val(all_indices.view(jnp.uint32), all_scores)
    all_indices = unsigned.view(jnp.int32)
    ends = jnp.sum(all_indices >= 0, axis=-1, dtype=jnp.int32)
    best, columns = top_k(all_scores, k, ends=ends, order=order, implementation=implementation)
    return best, take_chosen(all_indices, columns, -1)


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
    out = _checks.array("out", out, _checks.FLOATS, "T, H, V")
    lse = _checks.array("lse", lse, [jnp.float32])
    if lse.shape != out.shape[:-1]:
        raise ValueError(f"lse must have shape {out.shape[:-1]} to match out, got {lse.shape}")
    _checks.plain_jax(implementation)
    top = lax.pmax(lax.stop_gradient(lse), axis_name)
    is_empty = top == -jnp.inf
    top = jnp.where(is_empty, 0, top)
    share = jnp.exp(lse - top)
    weighted, total = lax.psum((share[..., None] * out.astype(jnp.float32), share), axis_name)
    total = jnp.where(is_empty, 1, total)
    merged, lse = weighted / total[..., None], top + jnp.log(total)
    if sinks is not None:
        sinks = _checks.array("sinks", sinks, _checks.FLOATS).astype(jnp.float32)
        if sinks.shape != lse.shape[-1:]:
            raise ValueError(f"sinks must have shape {lse.shape[-1:]}, got {sinks.shape}")
        merged *= jax.nn.sigmoid(lse - lax.expand_dims(sinks, range(lse.ndim - 1)))[..., None]
    if _checks.flag("return_lse", return_lse):
        return merged.astype(out.dtype), jnp.where(is_empty, -jnp.inf, lse)
    return merged.astype(out.dtype)
