"""The lightning indexer: scores every visible key for every query, and keeps the best."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_dsa import _checks, _quantize, _top_k, _windows
from jax_dsa._chunks import Span, map_chunks
from jax_dsa._dims import Shape
from jax_dsa._quantize import Quantized
from jax_dsa._row_op import Implementation, RowOp, Signature, define_derivatives, triton, xla
from jax_dsa._xla import indexer as reference

_OPERANDS = {"q": "t h d", "keys": "n d", "weights": "t h", "starts": "t", "ends": "t"}

_SCORES = RowOp(
    "indexer_scores",
    Signature(_OPERANDS, {"scores": "t n"}, lambda **_: {"scores": jnp.float32}),
    [triton("indexer.indexer_scores"), xla(reference.indexer_scores)],
)
define_derivatives(
    _SCORES,
    operands=("q", "keys", "weights"),
    results=("scores",),
    backward=[xla(reference.indexer_scores_backward)],
)


def _scoring_then(selector: Implementation) -> Implementation:
    """Scores a chunk of queries and selects from it, chunk after chunk."""

    def load(platform: str) -> Any:
        select = selector.load(platform)
        on_kernels = selector.name != "xla" and (platform, selector.name) != ("cpu", "native")
        score = triton("indexer.chunk_scores").load(platform) if on_kernels else None

        def run(
            *, keys: Any, k: int, order: str, memory_budget: int, wanted: Any, **rows: Any
        ) -> Any:
            def select_chunk(chunk: dict[str, Any], entries: Span) -> dict[str, jax.Array]:
                offsets = chunk.pop("offsets")
                results = select(
                    scores=(score or reference.chunk_scores)(keys, entries, **chunk),
                    starts=chunk["starts"],
                    ends=chunk["ends"],
                    offsets=offsets,
                    k=k,
                    order=order,
                    index_dtype=np.dtype(np.int32),
                    wanted=wanted,
                )
                return {name: results[name] for name in wanted}

            heads, channels = rows["q"].shape[2:]
            kernel_bytes = 4 * (keys.shape[1] + heads * channels + 6 * max(k, 512))
            row_bytes = kernel_bytes if on_kernels else reference.row_bytes(rows["q"], keys)
            return map_chunks(select_chunk, rows, row_bytes, memory_budget)

        return run

    return Implementation(selector.name, load)


_TOP_K = RowOp(
    "indexer_top_k",
    Signature(
        {**_OPERANDS, "offsets": "t"},
        {"scores": "t k", "indices": "t k"},
        lambda **_: {"scores": jnp.float32, "indices": jnp.int32},
    ),
    [_scoring_then(selector) for selector in (_top_k.NATIVE, _top_k.TRITON, _top_k.XLA)],
)


def indexer_scores(
    q: ArrayLike | Quantized,
    keys: ArrayLike | Quantized,
    weights: ArrayLike,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `score[t, n] = sum over h of weights[t, h] * relu(q[t, h] . keys[n])`.

    Nothing is quantized implicitly, and plain float operands are differentiable.

    Args:
        q: `[..., T, H, D]`: `Quantized`, or float32, bfloat16 or float16.
        keys: `[..., N, D]`, likewise. Their batch axes broadcast against those of `q` with no copy.
        weights: Floats `[..., T, H]`, of either sign.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`.
        ends: One past the last key that each query sees, likewise. See `causal_ends`.
        memory_budget: The bytes of temporary memory to stay within.
        implementation: `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        float32 `[..., T, N]`, with `-inf` outside the windows.
    """
    operands, _ = _checked(q, keys, weights, starts, ends)
    budget = _checks.memory_budget(memory_budget)
    return _SCORES(operands, memory_budget=budget, implementation=implementation)["scores"]


def indexer_top_k(
    q: ArrayLike | Quantized,
    keys: ArrayLike | Quantized,
    weights: ArrayLike,
    k: int,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    order: _top_k.Order = "index",
    offsets: ArrayLike | None = None,
    check: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Chooses the `k` best keys for each query: `top_k` of `indexer_scores`, in bounded memory.

    The arguments are those of `indexer_scores` and `top_k`. The default order is by index, in which
    attention reads the keys fastest.

    Returns:
        `(scores, indices)`, float32 and int32 `[..., T, k]`. Unused slots come last, and hold
        `-inf` and -1. The scores carry no gradient.
    """
    operands, rows = _checked(q, keys, weights, starts, ends)
    operands = jax.lax.stop_gradient(operands)
    operands["offsets"] = _windows.per_row("offsets", offsets, rows)
    k, check = _checks.count("k", k), _checks.flag("check", check)
    results = _TOP_K(
        operands,
        k=max(k, 1) if check else k,  # A NaN ranks first, so one slot is enough to show it.
        order=_checks.one_of("order", order, _top_k.ORDERS),
        memory_budget=_checks.memory_budget(memory_budget),
        implementation=implementation,
    )
    scores, indices = results["scores"], results["indices"]
    if check:
        _windows.check_rows(jnp.isnan(scores).any(-1), operands["starts"], operands["ends"])
    return (scores, indices) if k else (scores[..., :0], indices[..., :0])


def _checked(
    q: Any, keys: Any, weights: Any, starts: Any, ends: Any
) -> tuple[dict[str, Any], Shape]:
    """The operands of scoring, and the shape of the row axes."""
    q, keys = _quantize.checked("q", q, "T, H, D"), _quantize.checked("keys", keys, "N, D")
    weights = _checks.array("weights", weights, _checks.FLOATS, "T, H")
    if keys.shape[-1] != q.shape[-1]:
        raise ValueError(f"keys must have q's {q.shape[-1]} channels, got shape {keys.shape}")
    if weights.shape != q.shape[:-1]:
        raise ValueError(f"weights must have shape {q.shape[:-1]} to match q, got {weights.shape}")
    _top_k.check_width("keys", keys.shape[-2])
    rows = (*_checks.batch_shape(q=q.shape[:-3], keys=keys.shape[:-2]), q.shape[-3])
    starts, ends = _windows.per_row("starts", starts, rows), _windows.per_row("ends", ends, rows)
    return {"q": q, "keys": keys, "weights": weights, "starts": starts, "ends": ends}, rows
