"""The lightning indexer: scores every visible key for every query, and keeps the best."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dsa import _candidates, _checks, _pages, _quantize, _top_k, _windows
from jax_dsa._candidates import Candidates
from jax_dsa._dims import Shape
from jax_dsa._fused import FUSED
from jax_dsa._pages import PagedKeys
from jax_dsa._quantize import Quantized
from jax_dsa._row_op import (
    Implementation,
    RowOp,
    Signature,
    define_derivatives,
    native,
    triton,
    xla,
)
from jax_dsa._score_and_select import best_blocks, best_keys, joined
from jax_dsa._xla import indexer as reference
from jax_dsa.ffi.indexer import is_decode

_OPERANDS = {
    "q": "t h d",
    "keys": "n d",
    "pool": "pages page_size d",
    "page_table": "max_pages",
    "weights": "t h",
    "starts": "t",
    "ends": "t",
    "candidates": "t c",
    "candidate_origins": "t",
}
_SCORERS_AND_SELECTORS = (
    (native("decode.chunk_scorer"), _top_k.NATIVE),
    (native("indexer.chunk_scorer"), _top_k.NATIVE),
    (triton("indexer.chunk_scorer"), _top_k.NATIVE),
    (triton("indexer.chunk_scorer"), _top_k.TRITON),
    (xla(reference.chunk_scorer), _top_k.XLA),
)


def _signature(results: dict[str, tuple[str, Any]], **more_operands: str) -> Signature:
    """`results` gives the axes and the dtype of each."""
    return Signature(
        _OPERANDS | more_operands,
        {name: axes for name, (axes, _) in results.items()},
        lambda **_: {name: dtype for name, (_, dtype) in results.items()},
        unbatched=("pool",),
    )


def _on_keys(*implementations: Implementation) -> list[Implementation]:
    """Joins what travels apart as its axes differ: a pool and its table, blocks and origins."""

    def adapted(implementation: Implementation) -> Implementation:
        def load(platform: str) -> Callable[..., Any]:
            inner = implementation.load(platform)

            def run(*, keys: Any, pool: Any, page_table: Any, n: Any, d: Any, **rest: Any) -> Any:
                del n, d  # They give the shapes of results, which no array of paged FP4 has.
                if (origins := rest.pop("candidate_origins")) is not None:
                    rest["candidates"] = replace(rest["candidates"], origins=origins)
                return inner(keys=keys if pool is None else PagedKeys(pool, page_table), **rest)

            return run

        return replace(implementation, load=load)

    return list(map(adapted, implementations))


_SCORES = RowOp(
    "indexer_scores",
    _signature({"scores": ("t n", jnp.float32)}),
    _on_keys(
        native("indexer.indexer_scores", by_default=lambda q, **_: not is_decode(q)),
        triton("indexer.indexer_scores"),
        xla(reference.indexer_scores),
    ),
)
define_derivatives(
    _SCORES,
    operands=("q", "keys", "pool", "weights"),
    results=("scores",),
    backward=_on_keys(xla(reference.indexer_scores_backward)),
)
_TOP_K = RowOp(
    "indexer_top_k",
    _signature({"scores": ("t k", jnp.float32), "indices": ("t k", jnp.int32)}, offsets="t"),
    _on_keys(
        native("decode.best_keys"),
        FUSED,
        *(joined(best_keys, *stages) for stages in _SCORERS_AND_SELECTORS),
    ),
)
_CANDIDATES = RowOp(
    "indexer_candidates",
    _signature({"blocks": ("t k", jnp.int32), "origins": ("t", jnp.int32)}, origins="t"),
    _on_keys(*(joined(best_blocks, *stages) for stages in _SCORERS_AND_SELECTORS)),
)


def indexer_scores(
    q: ArrayLike | Quantized,
    keys: ArrayLike | Quantized | PagedKeys,
    weights: ArrayLike,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    candidates: Candidates | None = None,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `score[t, n] = sum over h of weights[t, h] * relu(q[t, h] . keys[n])`.

    Nothing is quantized implicitly, and plain float operands are differentiable, pools too.

    Args:
        q: `[..., T, H, D]`: `Quantized`, or float32, bfloat16 or float16.
        keys: `[..., N, D]`, likewise, or `PagedKeys`. Their batch axes broadcast against those of
            `q` with no copy.
        weights: Floats `[..., T, H]`, of either sign.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`.
        ends: One past the last key that each query sees, likewise. See `causal_ends`.
            `PagedKeys` need it.
        candidates: The only keys that each query sees. See `indexer_candidates`.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        float32 `[..., T, N]`, with `-inf` outside the windows, and for absent keys: those on no
        page and those that are not candidates.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    operands, _, options = _checked(q, keys, weights, starts, ends, candidates, memory_budget)
    return _SCORES(operands, implementation=implementation, **options)["scores"]


def indexer_top_k(
    q: ArrayLike | Quantized,
    keys: ArrayLike | Quantized | PagedKeys,
    weights: ArrayLike,
    k: int,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    candidates: Candidates | None = None,
    order: _top_k.Order = "index",
    offsets: ArrayLike | None = None,
    check: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Chooses the `k` best keys for each query: `top_k` of `indexer_scores`, in bounded memory.

    An absent key, which is on no page or is not a candidate, is never returned.

    Args:
        q: `[..., T, H, D]`: `Quantized`, or float32, bfloat16 or float16.
        keys: `[..., N, D]`, likewise, or `PagedKeys`. Their batch axes broadcast with no copy.
        weights: Floats `[..., T, H]`, of either sign.
        k: The static number of slots. It may exceed the length of the window.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`.
        ends: One past the last key that each query sees, likewise. `PagedKeys` need it.
        candidates: The only keys that each query sees. See `indexer_candidates`.
        order: `"index"` lists the winners by ascending index, in which attention reads them
            fastest. `"score"` lists them best first.
        offsets: A number to add to the real indices of each row: a scalar, or integers `[..., T]`.
            `offsets=-starts` makes them relative, for unsigned types too.
        check: Whether a NaN in a window, or `0 <= end < start`, is an error. Jitted code must then
            be wrapped in `checkify.checkify`.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `(scores, indices)`, float32 and int32 `[..., T, k]`. Unused slots come last, and hold
        `-inf` and -1. The scores carry no gradient.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
        checkify.JaxRuntimeError: `check` found a fault in an eager call. It names the row.
    """
    operands, rows, options = _checked(q, keys, weights, starts, ends, candidates, memory_budget)
    operands = jax.lax.stop_gradient(operands)
    operands["offsets"] = _windows.checked_offsets(offsets, starts, rows)
    k, check = _checks.count("k", k), _checks.flag("check", check)
    results = _TOP_K(
        operands,
        k=max(k, 1) if check else k,  # A NaN ranks first, so one slot is enough to show it.
        order=_checks.one_of("order", order, _top_k.ORDERS),
        implementation=implementation,
        **options,
    )
    scores, indices = results["scores"], results["indices"]
    if check:
        _windows.check_rows(jnp.isnan(scores).any(-1), operands["starts"], operands["ends"])
    return (scores, indices) if k else (scores[..., :0], indices[..., :0])


def indexer_candidates(
    q: ArrayLike | Quantized,
    keys: ArrayLike | Quantized | PagedKeys,
    weights: ArrayLike,
    k: int,
    *,
    block_size: int = 8,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    origins: ArrayLike | None = None,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> Candidates:
    """Chooses the `k` best blocks of `block_size` keys for each query, as DeepSeek-V4.1 does.

    A block scores as its best key in the window, and the one that holds the window's last position
    scores `+inf`. Blocks rank by the rules of `top_k`, and one that scores `-inf` is left out.

    Args:
        q: `[..., T, H, D]`: `Quantized`, or float32, bfloat16 or float16.
        keys: `[..., N, D]`, likewise, or `PagedKeys`. Their batch axes broadcast with no copy.
        weights: Floats `[..., T, H]`, of either sign.
        k: The static number of blocks.
        block_size: The static number of keys in a block.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`.
        ends: One past the last key that each query sees, likewise. `PagedKeys` need it.
        origins: The position at which each query's block 0 starts, likewise, 0 by default. With
            `origins=starts`, a packed sequence gets the same keys wherever it lies. Keys before
            the origin, or `2**31` or more past it, count as outside the window.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        The `candidates` of later calls. Their `blocks` are int32 `[..., T, k]`, ascending, with -1
        in unused slots. Their `origins` are int32 `[..., T]`, or None if none were given.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    operands, rows, options = _checked(q, keys, weights, starts, ends, None, memory_budget)
    operands["origins"] = _windows.per_row("origins", origins, rows)
    block_size = _checks.count("block_size", block_size, least=1)
    results = _CANDIDATES(
        jax.lax.stop_gradient(operands),
        k=_checks.count("k", k),
        block_size=block_size,
        wanted=["blocks"] if origins is None else ["blocks", "origins"],
        implementation=implementation,
        **options,
    )
    return Candidates(results["blocks"], block_size, is_sorted=True, origins=results.get("origins"))


def _checked(
    q: Any, keys: Any, weights: Any, starts: Any, ends: Any, candidates: Any, memory_budget: Any
) -> tuple[dict[str, Any], Shape, dict[str, Any]]:
    """The operands of scoring, the shape of the row axes, and the options."""
    q = _quantize.checked("q", q, "T, H, D")
    if isinstance(keys, PagedKeys):
        if ends is None:
            raise ValueError("ends must give the lengths of PagedKeys, got None")
        keys = _pages.checked("keys", keys)
        operands = {"pool": keys.pool, "page_table": keys.page_table}
    else:
        keys = _quantize.checked("keys", keys, "N, D")
        operands = {"keys": keys}
    *batch, positions, channels = keys.shape
    weights = _checks.array("weights", weights, _checks.FLOATS, "T, H")
    if channels != q.shape[-1]:
        raise ValueError(f"keys must have q's {q.shape[-1]} channels, got shape {keys.shape}")
    if weights.shape != q.shape[:-1]:
        raise ValueError(f"weights must have shape {q.shape[:-1]} to match q, got {weights.shape}")
    _top_k.check_width("keys", positions)
    rows = (*_checks.batch_shape(q=q.shape[:-3], keys=tuple(batch)), q.shape[-3])
    operands |= {
        "q": q,
        "weights": weights,
        "starts": _windows.per_row("starts", starts, rows),
        "ends": _windows.per_row("ends", ends, rows),
    }
    if candidates := _candidates.checked(candidates, rows):
        operands["candidates"] = replace(candidates, origins=None)
        operands["candidate_origins"] = candidates.origins
    budget = _checks.memory_budget(memory_budget)
    return operands, rows, {"n": positions, "d": channels, "memory_budget": budget}
