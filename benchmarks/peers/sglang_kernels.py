"""SGLang's CUDA kernels: top-k v2, DeepSelect and the fused gates, called as SGLang calls them."""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks import peers
from benchmarks.cases import Skipped
from benchmarks.peers.sglang_build import CLUSTER_SIZES, LIBRARIES, build

Tensor = Any


@functools.cache
def _library(name: str) -> Any:
    import tvm_ffi

    return tvm_ffi.load_module(str(build(name, peers.library_folder)))


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def selector(dtype: str, ends: Tensor, k: int, prefill: bool) -> Callable[[Tensor], Tensor]:
    """Top-k v2 in deterministic mode, as a function of the scores. Its plan is made here, untimed.

    It gives int32 indices in no fixed order. SGLang has one entry for prefill and one for decode.
    """
    if k > 2048:
        raise Skipped("k is at most 2048")
    library, rows = _library(f"sglang_deterministic_{dtype}"), len(ends)
    offsets, plan = ends.new_zeros(rows), ends.new_zeros(rows + 1, 2)
    if not prefill:
        library.plan(ends, plan, -1)

    def select(scores: Tensor) -> Tensor:
        indices = ends.new_empty(rows, k)
        if prefill:
            library.ragged(scores, ends, None, offsets, indices)
        else:
            library.paged(scores, ends, None, indices, 1, plan, None)
        return indices

    return select


def top_k(scores: Tensor, ends: Tensor | None, k: int) -> Callable[[], Tensor]:
    import torch

    rows, columns = scores.shape
    lengths = scores.new_full((rows,), columns, dtype=torch.int32) if ends is None else ends
    select = selector(_dtype_name(scores), lengths, k, prefill=ends is not None)
    return lambda: select(scores)


def deep_select(
    scores: Tensor, ends: Tensor | None, k: int, order: str, index_dtype: str, with_scores: bool
) -> Callable[[], Any]:
    """Gives indices, or (scores, indices). `order` is "score", "index" or "any"."""
    import torch

    dtype, (rows, columns) = _dtype_name(scores), scores.shape
    name = f"deep_select_{dtype}_{order}_{index_dtype}" + "_scores" * with_scores
    if name not in LIBRARIES:
        raise Skipped(f"it does not list {dtype} by {order}")
    kernel = _library(name)[_deep_select_entry(dtype, rows, columns, k)]
    # Its rows must start at multiples of 128 bytes. Any copy for that is not timed.
    if padding := -columns % (128 // scores.element_size()):
        scores = torch.nn.functional.pad(scores, (0, padding))[:, :columns]
    storage_bytes = rows * scores.stride(0) * scores.element_size()

    def call() -> Any:
        values = scores.new_empty(rows, k) if with_scores else None
        indices = scores.new_empty(rows, k, dtype=getattr(torch, index_dtype))
        no_page_table, fills = (None, 0), (-1, float("-inf"))
        window = (None, ends, None)
        kernel(scores, values, indices, *window, *no_page_table, k, storage_bytes, *fills, False)
        return (values, indices) if with_scores else indices

    return call


def _deep_select_entry(dtype: str, rows: int, columns: int, k: int) -> str:
    """Long bfloat16 rows take the widest cluster with which they all run at once."""
    if dtype == "bfloat16" and k <= 1024 and columns > 16384:
        for size in CLUSTER_SIZES:
            if rows <= _library("sglang_occupancy").max_clusters(size, 1):
                return f"cluster_{size}"
    return f"up_to_{next(limit for limit in (512, 1024, 4096) if k <= limit)}"


def top_k_gate(logits: Tensor, bias: Tensor | None, k: int, scale: float) -> Callable[[], Any]:
    """Renormalised sqrt-softplus routing: float32 weights and int32 experts, best first.

    This is the warp-a-token kernel that SGLang's `moe_fused_gate` picks. It always reads a bias.
    """
    import torch

    tokens, experts = logits.shape
    if (_dtype_name(logits), k) != ("bfloat16", 6) or experts not in (256, 384):
        raise Skipped("it is built for bfloat16, k=6, and 256 or 384 experts")
    kernel = _library("sglang_gate")[f"experts_{experts}"]
    bias = logits.new_zeros(experts, dtype=torch.float32) if bias is None else bias

    def call() -> Any:
        weights = logits.new_empty(tokens, k, dtype=torch.float32)
        chosen = logits.new_empty(tokens, k, dtype=torch.int32)
        scaling = (float(scale), 0.0, True, True, 1.0)  # Scale, epsilon, renormalise, apply, gain.
        kernel(logits, bias, weights, chosen, None, None, 0, *scaling, None, None, None, 0, None)
        return weights, chosen

    return call


def hash_gate(logits: Tensor, token_ids: Tensor, table: Tensor, scale: float) -> Callable[[], Any]:
    """Hash routing. The weights sum to 1: SGLang applies `scale` later, to the experts' output.

    The kernel takes float32 logits and int64 ids; converting is not timed.
    """
    kernel, shape = _library("sglang_hash_gate").run, (len(logits), table.shape[1])
    logits, token_ids = logits.float(), token_ids.long()

    def call() -> Any:
        weights, chosen = logits.new_empty(shape), table.new_empty(shape)
        kernel(logits, token_ids, table, weights, chosen, float(scale))
        return weights, chosen

    return call
