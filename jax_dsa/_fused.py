"""Scoring and selection in one Hopper kernel, which writes no score to memory."""

import importlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa import _score_and_select, _top_k
from jax_dsa._errors import Unsupported
from jax_dsa._pages import stored
from jax_dsa._quantize import is_fp4
from jax_dsa._row_op import Implementation, triton
from jax_dsa._score_and_select import Results, Stages, select_present_on_gpu
from jax_dsa._xla.top_k import take_chosen
from jax_dsa.ffi import indexer as hopper

_BOTH = frozenset({"scores", "indices"})


def _load(platform: str) -> Any:
    if platform != "cuda":
        raise Unsupported(f"it runs on NVIDIA GPUs, not on {platform}")
    return _best_keys


FUSED = Implementation("native", _load)


def _best_keys(
    *, keys: Any, k: int, order: str, memory_budget: int, wanted: frozenset[str], **rows: Any
) -> Results:
    hopper.check_fusing(rows["q"].shape, k)
    select = partial(_from_fp4, memory_budget) if is_fp4(stored(keys)) else hopper.best_keys
    if order == "index":
        return select(keys=keys, k=k, wanted=wanted | {"indices"}, **rows)
    winners = select(keys=keys, k=k, wanted=_BOTH, **rows)
    ranked = _native_top_k()(
        scores=winners["scores"],
        starts=None,
        ends=None,
        offsets=None,
        k=k,
        order="score",
        wanted=wanted | {"indices"},
    )
    return ranked | {"indices": take_chosen(winners["indices"], ranked["indices"], -1)}


def _from_fp4(
    budget: int, *, keys: Any, q: Any, ends: jax.Array | None, candidates: Any, **rest: Any
) -> Results:
    """Selects from an FP8 copy. Queries for which that is inexact are scored the slow way first."""
    scorer = triton("indexer.streaming_chunk_scorer").load("cuda")
    unpack = importlib.import_module("jax_dsa.kernels.unpack")
    if candidates or not unpack.can_unpack(q, keys):
        raise Unsupported("fusing takes static shapes, quantized queries and no candidates")
    copies = unpack.unpacked_bytes(q) + unpack.unpacked_bytes(keys)
    if 8 * copies > 7 * budget:
        raise Unsupported("an FP8 copy of the queries and keys would not fit the memory budget")

    fp8_keys, keys_fit = unpack.unpack_keys(keys, rest["starts"], ends)
    fp8_q, q_fits = unpack.unpack_queries(q, keys)
    fits, end = q_fits & keys_fit[:, None], keys.shape[1] if ends is None else ends
    fast_ends, slow_ends = (jnp.where(x, end, 0).astype(jnp.int32) for x in (fits, ~fits))
    slow = _score_and_select.best_keys(
        Stages(scorer, _native_top_k(), select_present_on_gpu),
        keys=keys,
        q=q,
        ends=slow_ends,
        candidates=None,
        order="index",
        memory_budget=budget - copies,
        **rest,
    )
    return hopper.best_keys(keys=fp8_keys, q=fp8_q, ends=fast_ends, onto=slow, **rest)


def _native_top_k() -> Any:
    return partial(_top_k.NATIVE.load("cuda"), index_dtype=np.dtype(np.int32))
