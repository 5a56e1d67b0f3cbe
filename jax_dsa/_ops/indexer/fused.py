"""Scoring and selection in one Hopper kernel, which writes no score to memory.

The kernel gives index order. This route adds the order by score.
"""

from typing import Any

from jax_dsa._core.numerics import take_chosen
from jax_dsa._ops.indexer import in_turns
from jax_dsa._ops.top_k import routes as top_k
from jax_dsa.ffi.calls import indexer_prefill as hopper


def best_keys(*, k: int, order: str, wanted: frozenset[str], **call: Any) -> in_turns.Results:
    if order == "index":
        return hopper.best_keys(k=k, wanted=wanted, **call)
    winners = hopper.best_keys(k=k, wanted=frozenset({"scores", "indices"}), **call)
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
