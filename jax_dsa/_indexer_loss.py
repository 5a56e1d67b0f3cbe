"""The losses that teach the indexer where attention looks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dsa import _attention, _checks, _windows
from jax_dsa._row_op import RowOp, Signature, define_derivatives, xla
from jax_dsa._xla import indexer_loss as reference

_INDEXER = {"index_q": "t i c", "index_keys": "n c", "weights": "t i"}
_OPERANDS = {**_INDEXER, "q": "t g h d", "keys": "n g d"}


def _signature(operands: dict[str, str], saved: dict[str, str]) -> Signature:
    results = {"loss": "t", **saved}
    return Signature(_OPERANDS | operands, results, lambda **_: dict.fromkeys(results, jnp.float32))


_SPARSE = RowOp(
    "sparse_indexer_loss",
    _signature({"indices": "t k"}, {"slopes": "t k"}),
    _attention.on_gathered_products(reference.sparse_loss),
)
define_derivatives(
    _SPARSE,
    operands=tuple(_INDEXER),
    results=("loss",),
    saved=("slopes",),
    backward=_attention.on_gathered_products(reference.sparse_loss_backward),
)

_DENSE = RowOp(
    "dense_indexer_loss",
    _signature({"starts": "t", "ends": "t"}, {"lse": "t g h", "index_lse": "t"}),
    [xla(reference.dense_loss)],
)
define_derivatives(
    _DENSE,
    operands=tuple(_INDEXER),
    results=("loss",),
    saved=("lse", "index_lse"),
    backward=[xla(reference.dense_loss_backward)],
)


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
    q = _attention.floats("q", q, "T, H, D")
    k = _attention.like_q("k", k, "N, G, D", q)
    operands = _checked_indexer(index_q, index_keys, weights, q, k)
    batches = {"index_q": operands["index_q"].shape[:-3], "q": q.shape[:-3], "k": k.shape[:-3]}
    batches["index_keys"] = operands["index_keys"].shape[:-2]
    operands |= jax.lax.stop_gradient({"q": _attention.in_groups(q, k.shape[-2]), "keys": k})
    deterministic = _checks.flag("deterministic", deterministic)
    settings: dict[str, Any] = {
        "scale": _attention.checked_scale(scale, q.shape[-1]),
        "memory_budget": _checks.memory_budget(memory_budget),
        "implementation": implementation,
        "wanted": ["loss"],
    }
    if indices is None:
        rows = (*_checks.batch_shape(**batches), q.shape[-3])
        windows = {"starts": starts, "ends": ends}
        windows = {name: _windows.per_row(name, x, rows) for name, x in windows.items()}
        return _DENSE(operands | windows, **settings)["loss"]
    if starts is not None or ends is not None:
        raise ValueError("starts and ends are for the dense loss: pass them or indices, got both")
    indices = _attention.checked_indices(indices, q.shape[-3])
    _checks.batch_shape(**batches, indices=indices.shape[:-2])
    return _SPARSE(operands | {"indices": indices}, deterministic=deterministic, **settings)["loss"]


def _checked_indexer(
    index_q: Any, index_keys: Any, weights: Any, q: jax.Array, k: jax.Array
) -> dict[str, jax.Array]:
    index_q = _attention.floats("index_q", index_q, "T, heads, channels")
    index_keys = _attention.floats("index_keys", index_keys, "N, channels")
    weights = _attention.floats("weights", weights, "T, heads")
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
