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
from jax_dsa._ops.indexer_loss.routes import DENSE, SLOT_ATTENTION, SPARSE, WINDOW_LSE

_PAST_EVERY_KEY = 2**31 - 1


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
    lse: ArrayLike | None = None,
    scale: float | None = None,
    deterministic: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The KL divergence from attention's distribution over keys to the indexer's, for each query.

    Attention's is the sum of its heads' weights, normalised, and the indexer's is the softmax of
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
        lse: Floats `[..., T, H]`: each head's log-sum-exp over all that it attended to, other
            keys and sinks included. A weight is then `exp(logit - lse)`, which saves a pass. The
            default is a softmax over these keys alone.
        scale: Attention's scale. The default is `D ** -0.5`.
        deterministic: Whether the gradient of `index_keys` is summed in a fixed order.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest. `"native"` names
            the kernel for attention's weights, and the rest is then Triton's.

    Returns:
        float32 `[..., T]`, with 0 for a query that has no key, or no weight on its keys.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    q = floats("q", q, "T, H, D")
    k = like_q("k", k, "N, G, D", q)
    indexer = _checked_indexer(index_q, index_keys, weights, q, k)
    batches = {"index_q": indexer["index_q"].shape[:-3], "q": q.shape[:-3], "k": k.shape[:-3]}
    batches["index_keys"] = indexer["index_keys"].shape[:-2]
    attention: dict[str, Any] = {"q": in_groups(q, k.shape[-2]), "keys": k}
    if lse is not None:
        attention["lse"] = _checked_lse(lse, q, k)
        batches["lse"] = attention["lse"].shape[:-3]
    attention = jax.lax.stop_gradient(attention)
    scale = checked_scale(scale, q.shape[-1])
    common: dict[str, Any] = {
        "memory_budget": checks.memory_budget(memory_budget),
        "implementation": implementation,
    }
    settings: dict[str, Any] = common | {
        "deterministic": checks.flag("deterministic", deterministic),
        "wanted": ["loss"],
    }
    if indices is None:
        rows = (*checks.batch_shape(**batches), q.shape[-3])
        attention["starts"] = per_row("starts", 0 if starts is None else starts, rows)
        attention["ends"] = per_row("ends", _PAST_EVERY_KEY if ends is None else ends, rows)
        if lse is None:
            attention |= WINDOW_LSE(attention, scale=scale, **common)
        return DENSE(indexer | attention, scale=scale, **settings)["loss"]
    if starts is not None or ends is not None:
        raise ValueError("starts and ends are for the dense loss: pass them or indices, got both")
    slots = {"indices": checked_indices(indices, q.shape[-3])}
    checks.batch_shape(**batches, indices=slots["indices"].shape[:-2])
    slots |= SLOT_ATTENTION(attention | slots, scale=scale, **common)
    if implementation == "native":
        settings["implementation"] = "triton"
    return SPARSE(indexer | slots, **settings)["loss"]


def _checked_lse(lse: Any, q: jax.Array, k: jax.Array) -> jax.Array:
    lse = floats("lse", lse, "T, H")
    if lse.shape[-2:] != q.shape[-3:-1]:
        raise ValueError(
            f"lse must have q's {q.shape[-3]} queries and {q.shape[-2]} heads, got {lse.shape}"
        )
    return in_groups(lse.astype(jnp.float32)[..., None], k.shape[-2])[..., 0]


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
