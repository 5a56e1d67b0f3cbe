"""Turns a contender into one launch that makes several calls, one after the other."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from benchmarks.cases import Jax
from benchmarks.clock import Launch

_OUR_KERNELS = re.compile(r"custom_call @\"?(triton_kernel_call\w*|jax_dsa[\w.]*)")


def compile_function(function: Callable[..., Any], shapes: Any, device: Any) -> jax.stages.Compiled:
    """For code that is not timed, and so is not worth tuning."""
    with jax.default_device(device):
        return jax.jit(function).lower(*shapes).compile({"xla_gpu_autotune_level": 0})


def compile_jax(contender: Jax, shapes: Any, calls: int, device: Any) -> jax.stages.Compiled:
    """An executable that takes `calls` sets of inputs and returns the outputs of every call."""
    function = jax.jit(contender.function)

    # Separate parameters stop XLA from merging the calls, returning every output stops it from
    # dropping any, and the barriers stop it from fusing or overlapping them.
    def chain(input_sets: list[Any]) -> list[Any]:
        outputs = [function(*input_sets[0])]
        for inputs in input_sets[1:]:
            inputs, outputs[-1] = jax.lax.optimization_barrier((inputs, outputs[-1]))
            outputs.append(function(*inputs))
        return outputs

    with jax.default_device(device), jax.enable_x64(contender.x64):
        lowered = jax.jit(chain).lower([shapes] * calls)
        if contender.ours and not contender.reference and device.platform == "gpu":
            check_kernels(lowered.as_text(), contender.replaced_ops)
        return lowered.compile(dict(contender.compiler_options))


def check_kernels(lowered_text: str, replaced_ops: Sequence[str]) -> None:
    assert _OUR_KERNELS.search(lowered_text), "the program calls none of our kernels"
    for op in replaced_ops:
        assert op not in lowered_text, f"the program holds the reference's {op}"


def capture_torch(call: Callable[[], Any], calls: int, stream: int) -> tuple[Launch, Any]:
    """A launch that replays a CUDA graph of `calls` calls on `stream`, and the last's output."""
    import torch

    call()  # Compiles and loads, which a capture cannot hold.
    torch.cuda.synchronize()
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()  # The graph has a pool of its own.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            # Kept alive, so that each call writes memory of its own, as in JAX.
            outputs = [call() for _ in range(calls)]
        finally:
            graph.capture_end()
    timed_stream = torch.cuda.ExternalStream(stream)

    def launch() -> None:
        with torch.cuda.stream(timed_stream):
            graph.replay()

    launch()
    torch.cuda.synchronize()
    return launch, outputs[-1]
