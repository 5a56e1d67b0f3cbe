"""Loads SGLang's Python kernels from its wheel, without the serving engine."""

import functools
import importlib.util
import sys
from typing import Any
from unittest import mock

from benchmarks.peers.sglang_build import package_folder

E2M1 = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_ENGINE_MODULES = (
    "sglang.kernels.arch",
    "sglang.kernels.jit.utils",
    "sglang.kernels.ops.attention.deep_select",
    "sglang.kernels.ops.quantization.fp4_fake_quant",
    "sglang.kernels.ops.quantization.fp4_indexer_quant",
    "sglang.srt.layers.quantization.fp8",
)


@functools.cache
def load_file(path: str) -> Any:
    """One file of the wheel. Importing it by name would bring in the whole serving engine, so a
    stand-in answers for the few facts that it takes from there."""
    import torch

    engine = mock.Mock(DSV4_DEQUANT_FP4_TABLE=torch.tensor(E2M1))
    engine.current_arch().num_sms = torch.cuda.get_device_properties(0).multi_processor_count
    engine.current_arch().cuda.capability = torch.cuda.get_device_capability()
    engine.current_arch().is_sm_at_least = lambda major: (
        torch.cuda.get_device_capability()[0] >= major
    )
    # Our contexts are multiples of a page, so their rows are aligned as they are.
    engine.aligned_new_empty = lambda shape, alignment_bytes, **kind: torch.empty(shape, **kind)
    for name in _ENGINE_MODULES:
        sys.modules.setdefault(name, engine)
    file = package_folder("sglang") / "kernels/ops" / path
    spec: Any = importlib.util.spec_from_file_location(f"sglang_{file.stem}", file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
