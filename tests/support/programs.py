"""What a lowered or compiled program holds."""

import re

import jax

TRITON_TARGET = "triton_kernel_call_ffi"
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")


def kernel_targets(text):
    """The custom calls to our kernels in a lowered program."""
    return set(re.findall(r'custom_call @"?(triton_kernel_call\w*|jax_dsa\w*)', text))


def gpu_targets(f, *arguments):
    """The kernels that `f` calls when it is lowered for a GPU, which need not be present."""
    traced = jax.jit(f).trace(*arguments)
    return kernel_targets(traced.lower(lowering_platforms=("cuda",)).as_text())


def collectives(f, *arguments):
    text = jax.jit(f).lower(*arguments).compile().as_text()
    return {name for name in COLLECTIVES if re.search(rf" {name}(-start)?\(", text)}
