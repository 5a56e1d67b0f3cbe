"""SGLang's FP4 indexer on Hopper, followed by its top-k v2.

Prefill widens queries and keys to FP8 on every call and runs DeepGEMM. Decode is a Triton kernel
that unpacks the keys to bfloat16.
"""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks.peers import deepgemm, sglang_kernels
from benchmarks.peers.sglang_files import E2M1, load_file

Tensor = Any


def prefill(q: Any, keys: Any, weights: Tensor, ends: Tensor, k: int) -> Callable[[], Tensor]:
    import deep_gemm
    import torch

    widen = load_file("quantization/fp4_to_fp8.py").widen_fp4_to_fp8
    packed_q, packed_keys = (
        (x.values.view(torch.int8), x.scales.view(torch.int32)[..., 0]) for x in (q, keys)
    )
    starts = ends.new_zeros(len(ends))
    select = sglang_kernels.selector("float32", ends, k, prefill=True)

    def call() -> Tensor:
        (wide_q, q_scales), wide_keys = widen(*packed_q), widen(*packed_keys)
        scaled = weights * q_scales
        return select(deep_gemm.fp8_mqa_logits(wide_q, wide_keys, scaled, starts, ends, False))

    return call


def decode(
    q: Any, pool: Any, page_table: Tensor, weights: Tensor, ends: Tensor, k: int
) -> Callable[[], Tensor]:
    """Takes bfloat16 queries and a slot for every position; making those is not timed."""
    import torch

    score = load_file("attention/dsv4/fp4_indexer.py").fp4_index_logits_paged
    page_size, ends = pool.values.shape[1], ends.flatten()
    count = functools.partial(torch.arange, dtype=torch.int32, device=ends.device)
    slots = (page_table[..., None] * page_size + count(page_size)).flatten(1)
    operands = _to_bfloat16(q)[:, 0], weights[:, 0].bfloat16(), count(len(ends)), slots, ends
    cache = deepgemm.page_bytes(pool)
    select = sglang_kernels.selector("float32", ends, k, prefill=False)
    return lambda: select(score(*operands, cache, page_size, slots.shape[1], 1))


def _to_bfloat16(x: Any) -> Tensor:
    import torch

    codes = torch.stack([x.values & 15, x.values >> 4], -1).flatten(-2).long()
    scales = torch.exp2(x.scales.view(torch.uint8).float() - 127).repeat_interleave(32, -1)
    return (scales.new_tensor(E2M1)[codes] * scales).bfloat16()
