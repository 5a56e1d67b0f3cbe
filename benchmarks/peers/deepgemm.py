"""DeepGEMM's FP8 scorers, alone and followed by SGLang's top-k.

Folding the queries' scales into the weights, and the decode plan, are not timed. Scores outside the
window are left as garbage, which is DeepGEMM's faster mode.
"""

from collections.abc import Callable
from typing import Any

from benchmarks.peers import sglang_kernels

Tensor = Any


def scores(q: Any, keys: Any, weights: Tensor, ends: Tensor) -> Callable[[], Tensor]:
    import deep_gemm

    weights, starts = weights * q.scales[..., 0], ends.new_zeros(len(ends))
    keys_and_scales = keys.values, keys.scales[:, 0]
    return lambda: deep_gemm.fp8_mqa_logits(q.values, keys_and_scales, weights, starts, ends, False)


def prefill(q: Any, keys: Any, weights: Tensor, ends: Tensor, k: int) -> Callable[[], Tensor]:
    score = scores(q, keys, weights, ends)
    select = sglang_kernels.selector("float32", ends, k, prefill=True)
    return lambda: select(score())


def decode(
    q: Any, pool: Any, page_table: Tensor, weights: Tensor, ends: Tensor, k: int
) -> Callable[[], Tensor]:
    """q[B, 1, H, D], weights[B, 1, H] and ends[B, 1] give indices[B, k]."""
    import deep_gemm

    pages, page_size, _ = pool.values.shape
    cache, width = page_bytes(pool).view(pages, page_size, 1, -1), page_table.shape[1] * page_size
    weights = (weights * q.scales[..., 0]).flatten(0, 1)
    plan = deep_gemm.get_paged_mqa_logits_metadata(ends, page_size, deep_gemm.get_num_sms())
    select = sglang_kernels.selector("float32", ends.flatten(), k, prefill=False)
    operands = q.values, cache, weights, ends, page_table, plan, width
    return lambda: select(deep_gemm.fp8_paged_mqa_logits(*operands, False))


def page_bytes(pool: Any) -> Tensor:
    """uint8[pages, bytes]: each page's values, then its scales."""
    import torch

    return torch.cat([part.flatten(1).view(torch.uint8) for part in (pool.values, pool.scales)], 1)
