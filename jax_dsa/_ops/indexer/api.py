"""The public `indexer_scores`, `indexer_top_k` and `indexer_candidates`, and their checks."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._core.checkpoint_names import SELECTION
from jax_dsa._core.dims import Shape
from jax_dsa._formats import windows
from jax_dsa._formats.candidates import Candidates, checked_candidates
from jax_dsa._formats.pages import PagedKeys, checked_pages
from jax_dsa._formats.quantized import Quantized, checked_vectors
from jax_dsa._ops.indexer.routes import CANDIDATES, SCORES, TOP_K
from jax_dsa._ops.top_k.api import ORDERS, Order, check_width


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
    return SCORES(operands, implementation=implementation, **options)["scores"]


def indexer_top_k(
    q: ArrayLike | Quantized,
    keys: ArrayLike | Quantized | PagedKeys,
    weights: ArrayLike,
    k: int,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    candidates: Candidates | None = None,
    order: Order = "index",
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
    operands["offsets"] = windows.checked_offsets(offsets, starts, rows)
    k, check = checks.count("k", k), checks.flag("check", check)
    results = TOP_K(
        operands,
        k=max(k, 1) if check else k,  # A NaN ranks first, so one slot is enough to show it.
        order=checks.one_of("order", order, ORDERS),
        implementation=implementation,
        **options,
    )
    scores, indices = (checkpoint_name(results[name], SELECTION) for name in ("scores", "indices"))
    if check:
        windows.check_rows(jnp.isnan(scores).any(-1), operands["starts"], operands["ends"])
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
    operands["origins"] = windows.per_row("origins", origins, rows)
    block_size = checks.count("block_size", block_size, least=1)
    results = CANDIDATES(
        jax.lax.stop_gradient(operands),
        k=checks.count("k", k),
        block_size=block_size,
        wanted=["blocks"] if origins is None else ["blocks", "origins"],
        implementation=implementation,
        **options,
    )
    results = {name: checkpoint_name(x, SELECTION) for name, x in results.items()}
    return Candidates(results["blocks"], block_size, is_sorted=True, origins=results.get("origins"))


def _checked(
    q: Any, keys: Any, weights: Any, starts: Any, ends: Any, candidates: Any, memory_budget: Any
) -> tuple[dict[str, Any], Shape, dict[str, Any]]:
    """The operands of scoring, the shape of the row axes, and the options."""
    q = checked_vectors("q", q, "T, H, D")
    if isinstance(keys, PagedKeys):
        if ends is None:
            raise ValueError("ends must give the lengths of PagedKeys, got None")
        keys = checked_pages("keys", keys)
        operands = {"pool": keys.pool, "page_table": keys.page_table}
    else:
        keys = checked_vectors("keys", keys, "N, D")
        operands = {"keys": keys}
    *batch, positions, channels = keys.shape
    weights = checks.array("weights", weights, checks.FLOATS, "T, H")
    if channels != q.shape[-1]:
        raise ValueError(f"keys must have q's {q.shape[-1]} channels, got shape {keys.shape}")
    if weights.shape != q.shape[:-1]:
        raise ValueError(f"weights must have shape {q.shape[:-1]} to match q, got {weights.shape}")
    check_width("keys", positions)
    rows = (*checks.batch_shape(q=q.shape[:-3], keys=tuple(batch)), q.shape[-3])
    operands |= {
        "q": q,
        "weights": weights,
        "starts": windows.per_row("starts", starts, rows),
        "ends": windows.per_row("ends", ends, rows),
    }
    if candidates := checked_candidates(candidates, rows):
        operands["candidates"] = replace(candidates, origins=None)
        operands["candidate_origins"] = candidates.origins
    budget = checks.memory_budget(memory_budget)
    return operands, rows, {"n": positions, "d": channels, "memory_budget": budget}
