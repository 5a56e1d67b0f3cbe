"""The public `indexer_loss`, and its checks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._formats.windows import per_row
from jax_dsa._ops.attention.arguments import (
    checked_indices,
    checked_scale,
    floats,
    in_groups,
    like_q,
)
from jax_dsa._ops.indexer_loss.routes import DENSE, SPARSE


def indexer_loss(
    index_q: ArrayLike,
    index_keys: ArrayLike,
    weights: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    indices: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The KL divergence from attention's distribution over keys to the indexer's, for each query.

    Attention's is the mean of its heads' softmaxes, and the indexer's is the softmax of
    `indexer_scores`. Both run over the keys in `indices` (the sparse stage), or else over each
    query's window (the dense warm-up). Gradients reach only the first three arguments.

    Args:
        index_q: The indexer's queries, floats `[..., T, heads, channels]`.
        index_keys: Its keys, floats `[..., N, channels]`.
        weights: Its head weights, floats `[..., T, heads]`.
        q: Attention's queries `[..., T, H, D]`: float32, bfloat16 or float16.
        k: Attention's keys `[..., N, G, D]`, of the same dtype. For latent attention, pass
            `kv[..., None, :]`.
        indices: Integers `[..., T, k]`, as attention takes them.
        starts: Without `indices`, the first key that each query sees: a scalar, or integers
            `[..., T]`. With `indices`, it must be None.
        ends: Likewise, one past the last.
        scale: Attention's scale. The default is `D ** -0.5`.
        deterministic: Whether the sparse loss sums the gradient of `index_keys` in a fixed order.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"triton"` (sparse alone), `"xla"`, or None for the fastest.

    Returns:
        float32 `[..., T]`, with 0 for a query that has no key.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    q = floats("q", q, "T, H, D")
    k = like_q("k", k, "N, G, D", q)
    operands = _checked_indexer(index_q, index_keys, weights, q, k)
    batches = {"index_q": operands["index_q"].shape[:-3], "q": q.shape[:-3], "k": k.shape[:-3]}
    batches["index_keys"] = operands["index_keys"].shape[:-2]
    operands |= jax.lax.stop_gradient({"q": in_groups(q, k.shape[-2]), "keys": k})
    deterministic = checks.flag("deterministic", deterministic)
    settings: dict[str, Any] = {
        "scale": checked_scale(scale, q.shape[-1]),
        "memory_budget": checks.memory_budget(memory_budget),
        "implementation": implementation,
        "wanted": ["loss"],
    }
    if indices is None:
        rows = (*checks.batch_shape(**batches), q.shape[-3])
        windows = {"starts": starts, "ends": ends}
        windows = {name: per_row(name, x, rows) for name, x in windows.items()}
        return DENSE(operands | windows, **settings)["loss"]
    if starts is not None or ends is not None:
        raise ValueError("starts and ends are for the dense loss: pass them or indices, got both")
    indices = checked_indices(indices, q.shape[-3])
    checks.batch_shape(**batches, indices=indices.shape[:-2])
    return SPARSE(operands | {"indices": indices}, deterministic=deterministic, **settings)["loss"]


def _checked_indexer(
    index_q: Any, index_keys: Any, weights: Any, q: jax.Array, k: jax.Array
) -> dict[str, jax.Array]:
    index_q = floats("index_q", index_q, "T, heads, channels")
    index_keys = floats("index_keys", index_keys, "N, channels")
    weights = floats("weights", weights, "T, heads")
    if index_q.shape[-3] != q.shape[-3]:
        raise ValueError(f"index_q must have q's {q.shape[-3]} queries, got shape {index_q.shape}")
    if index_keys.shape[-2:] != (k.shape[-3], index_q.shape[-1]):
        raise ValueError(
            f"index_keys must have k's {k.shape[-3]} keys and index_q's {index_q.shape[-1]} "
            f"channels, got shape {index_keys.shape}"
        )
    if weights.shape != index_q.shape[:-1]:
        raise ValueError(
            f"weights must have shape {index_q.shape[:-1]} to match index_q, got {weights.shape}"
        )
    dtype = index_q.dtype if index_q.dtype == index_keys.dtype else jnp.float32
    return {
        "index_q": index_q.astype(dtype),
        "index_keys": index_keys.astype(dtype),
        "weights": weights,
    }
