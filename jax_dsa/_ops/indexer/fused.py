"""Scoring and selection in one Hopper kernel, which writes no score to memory.

The kernel takes FP8 and gives index order. This route adds FP4, and the order by score.
"""

from functools import partial
from typing import Any

import jax

from jax_dsa._core.numerics import take_chosen
from jax_dsa._formats.pages import stored
from jax_dsa._formats.quantized import is_fp4
from jax_dsa._ops.indexer import in_turns
from jax_dsa._ops.indexer.in_turns import Results, Scorer
from jax_dsa._ops.top_k import routes as top_k
from jax_dsa.ffi.calls import indexer_prefill as hopper
from jax_dsa.kernels import indexer as triton
from jax_dsa.kernels.common.toolchain import require_triton

_BOTH = frozenset({"scores", "indices"})


def refusal(*, q: Any, keys: Any, k: int, memory_budget: int, **call: Any) -> str | None:
    """Static shapes with enough queries to fill the GPU, and no candidates. Heads of 128 channels:
    64 with `k` up to 2048, or 32 with `k` up to 512. FP8 on dense keys or pages of a power of
    two from 64, or quantized queries on FP4 keys if an FP8 copy of both fits the memory budget.
    """
    if not is_fp4(stored(keys)):
        return hopper.refusal(q=q, keys=keys, **call) or hopper.fusing_refusal(q, k)
    if call["candidates"] or not triton.can_unpack(q, keys):
        return "it takes static shapes, quantized queries of 128 channels, and no candidates"
    if 8 * _copied_bytes(q, keys) > 7 * memory_budget:
        return "an FP8 copy of the queries and keys would not fit the memory budget"
    return hopper.fusing_refusal(q, k)


def best_keys(
    *, keys: Any, k: int, order: str, memory_budget: int, wanted: frozenset[str], **rows: Any
) -> Results:
    del rows["candidates"]
    select = partial(_from_fp4, memory_budget) if is_fp4(stored(keys)) else hopper.best_keys
    if order == "index":
        return select(keys=keys, k=k, wanted=wanted | {"indices"}, **rows)
    winners = select(keys=keys, k=k, wanted=_BOTH, **rows)
    ranked = in_turns.select_with(
        top_k.CUDA,
        scores=winners["scores"],
        starts=None,
        ends=None,
        offsets=None,
        k=k,
        order="score",
        wanted=wanted | {"indices"},
    )
    return ranked | {"indices": take_chosen(winners["indices"], ranked["indices"], -1)}


def _from_fp4(budget: int, *, keys: Any, q: Any, ends: jax.Array | None, **rest: Any) -> Results:
    """Selects from an FP8 copy. Queries for which that is inexact are scored the slow way first."""
    require_triton()
    from jax_dsa.kernels.indexer import scorer, unpack

    fp8_keys, keys_fit = unpack.unpack_keys(keys, rest["starts"], ends)
    fp8_q, exact_ends, slow_ends = unpack.split_queries(q, keys, keys_fit, ends)
    slow = in_turns.best_keys(
        Scorer(scorer.streaming_chunk_scorer, triton.select_present),
        top_k.CUDA,
        keys=keys,
        q=q,
        ends=slow_ends,
        candidates=None,
        order="index",
        memory_budget=budget - _copied_bytes(q, keys),
        **rest,
    )
    return hopper.best_keys(keys=fp8_keys, q=fp8_q, ends=exact_ends, onto=slow, **rest)


def _copied_bytes(q: Any, keys: Any) -> int:
    return triton.unpacked_bytes(q) + triton.unpacked_bytes(keys)
