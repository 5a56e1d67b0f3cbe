"""Joins what devices selected from their own shares of a context that is split between them."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._core.numerics import take_chosen
from jax_dsa._ops.top_k.api import Order, top_k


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
    scores = lax.stop_gradient(checks.array("scores", scores, checks.FLOATS, "k"))
    indices = checks.integers("indices", checks.signed("indices", indices), "k")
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
