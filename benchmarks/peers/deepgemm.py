"""DeepGEMM's FP8 scorers, alone and followed by SGLang's top-k.

Folding the queries' scales into the weights, and the decode plan, are not timed. Scores outside the
window are left as garbage, which is DeepGEMM's faster mode.
"""

from collections.abc import Callable
from typing import Any

from benchmarks.peers import sglang_kernels

Tensor = Any

_FEWEST_HEADS = 16


def scores(q: Any, keys: Any, weights: Tensor, ends: Tensor) -> Callable[[], Tensor]:
    import deep_gemm

    (values, weights), starts = _queries(q, weights), ends.new_zeros(len(ends))
    keys_and_scales = keys.values, keys.scales[:, 0]
    return lambda: deep_gemm.fp8_mqa_logits(values, keys_and_scales, weights, starts, ends, False)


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
    values, weights = _queries(q, weights)
    plan = deep_gemm.get_paged_mqa_logits_metadata(ends, page_size, deep_gemm.get_num_sms())
    select = sglang_kernels.selector("float32", ends.flatten(), k, prefill=False)
    operands = values, cache, weights.flatten(0, 1), ends, page_table, plan, width
    return lambda: select(deep_gemm.fp8_paged_mqa_logits(*operands, False))


def _queries(q: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The values and the scaled weights, with zeros up to the fewest heads that DeepGEMM takes."""
    import torch
    from torch.nn.functional import pad

    missing = max(_FEWEST_HEADS - weights.shape[-1], 0)
    values = pad(q.values.view(torch.uint8), (0, 0, 0, missing)).view(q.values.dtype)
    return values, pad(weights * q.scales[..., 0], (0, missing))


def page_bytes(pool: Any) -> Tensor:
    """uint8[pages, bytes]: each page's values, then its scales."""
    import torch

    return torch.cat([part.flatten(1).view(torch.uint8) for part in (pool.values, pool.scales)], 1)
