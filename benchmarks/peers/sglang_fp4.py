"""SGLang's FP4 indexer on Hopper, followed by its top-k v2.

Prefill widens queries and keys to FP8 on every call and runs DeepGEMM. Decode is a Triton kernel
that unpacks the keys to bfloat16.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks.peers import deepgemm, sglang_kernels
from benchmarks.peers.sglang_build import package_folder

Tensor = Any

_E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_ENGINE_MODULES = (
    "sglang.kernels.arch",
    "sglang.kernels.jit.utils",
    "sglang.kernels.ops.attention.deep_select",
    "sglang.kernels.ops.quantization.fp4_fake_quant",
    "sglang.kernels.ops.quantization.fp4_indexer_quant",
    "sglang.srt.layers.quantization.fp8",
)


@functools.cache
def _load(path: str) -> Any:
    """One file of the wheel. Importing it by name would bring in the whole serving engine, so a
    stand-in answers for the few facts that it takes from there."""
    import torch

    engine = mock.Mock(DSV4_DEQUANT_FP4_TABLE=torch.tensor(_E2M1))
    engine.current_arch().num_sms = torch.cuda.get_device_properties(0).multi_processor_count
    # Our contexts are multiples of a page, so their rows are aligned as they are.
    engine.aligned_new_empty = lambda shape, alignment_bytes, **kind: torch.empty(shape, **kind)
    for name in _ENGINE_MODULES:
        sys.modules.setdefault(name, engine)
    file = package_folder("sglang") / "kernels/ops" / path
    spec: Any = importlib.util.spec_from_file_location(f"sglang_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def prefill(q: Any, keys: Any, weights: Tensor, ends: Tensor, k: int) -> Callable[[], Tensor]:
    import deep_gemm
    import torch

    widen = _load("quantization/fp4_to_fp8.py").widen_fp4_to_fp8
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

    score = _load("attention/dsv4/fp4_indexer.py").fp4_index_logits_paged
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
    return (scales.new_tensor(_E2M1)[codes] * scales).bfloat16()
