"""Launches Triton kernels with static or symbolic sizes."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from triton.backends.nvidia import compiler as nvidia_backend

from jax_dsa._core.dims import Dim, as_int32, is_symbolic_dim
from jax_dsa._core.errors import Unsupported
from jax_dsa._core.gpu import compute_capability
from jax_dsa._core.routes import LARGEST_COUNT, too_many

_SYMBOLIC_GRID = 4096

# Triton writes PTX for its own ptxas, but XLA assembles it with the first that it finds, which may
# be a system's older one. So this is the oldest PTX for each chip, from its compute capability on.
_PTX_VERSIONS = {80: 81, 89: 84, 90: 81, 100: 86, 103: 88, 110: 90, 120: 87, 121: 88}

# On Triton 3.6, jax-triton gives up on the whole NVIDIA backend for want of one TMA constant, which
# our kernels do not use.
jax_triton.triton_lib.cb = nvidia_backend


def launch(
    kernel: triton.JITFunction,
    *,
    tasks: Dim,
    inputs: Mapping[str, jax.Array | None],
    sizes: Mapping[str, Dim],
    outputs: Mapping[str, jax.ShapeDtypeStruct | jax.Array | None],
    **constants: Any,
) -> dict[str, jax.Array]:
    """Runs `kernel`, and returns the outputs that are not None.

    A grid cannot be symbolic, so each program loops over `range(tl.program_id(0), tasks,
    tl.num_programs(0))`, and reads its `sizes` with `read_size`. Arguments go by name; the
    kernel declares its `tl.constexpr` parameters last, and its fresh outputs just before those. An
    output that is given as an array is not fresh: it has that array's contents and memory.
    """
    if refusal := too_many(**sizes):
        raise Unsupported(refusal)
    updated = {name: x for name, x in outputs.items() if isinstance(x, jax.Array)}
    arguments = {**inputs, **{name: _size_argument(x) for name, x in sizes.items()}, **updated}
    operands = [name for name in kernel.arg_names if arguments.get(name) is not None]
    fresh = [x for x in kernel.arg_names if outputs.get(x) is not None and x not in updated]
    present = [*fresh, *updated]
    # XLA hands out its buffers in this order, whatever their names.
    if operands + fresh != sorted(operands + fresh, key=kernel.arg_names.index):
        raise TypeError(f"{kernel.__name__} must declare {operands} before {fresh}")
    capability = compute_capability()
    constants["backend_options"] = {
        "enable_fp_fusion": True,  # Triton's default differs between its releases.
        "ptx_version": _PTX_VERSIONS[max(each for each in _PTX_VERSIONS if each <= capability)],
    } | constants.get("backend_options", {})
    with warnings.catch_warnings():
        # Its successor, a Ref, cannot be made while a primitive is being lowered.
        warnings.filterwarnings("ignore", "input_output_aliases is deprecated")
        results = jax_triton.triton_call(
            kernel=kernel,
            name=kernel.__name__,
            grid=grid_size(tasks),
            out_type=[outputs[name] for name in present],
            input_output_aliases={operands.index(name): present.index(name) for name in updated},
            compute_capability=capability,
            **arguments,
            **{name: None for name in outputs if name not in present},
            **constants,
        )
    return dict(zip(present, results, strict=True))


def grid_size(tasks: Dim) -> int:
    return _SYMBOLIC_GRID if is_symbolic_dim(tasks) else min(tasks, LARGEST_COUNT)


def _size_argument(size: Dim) -> int | jax.Array:
    # A static size travels with the launch, which saves short kernels a trip to memory.
    return as_int32(size) if is_symbolic_dim(size) else int(size)


@triton.jit
def read_size(size: tl.tensor, MULTIPLE: tl.constexpr = 1) -> tl.tensor:
    """One of the `sizes` of `launch`. A known `MULTIPLE` lets Triton widen loads and stores."""
    size += tl.zeros([], tl.int32)  # A static 1 arrives as a constant.
    value = tl.load(size) if size.dtype.is_ptr() else size
    return value // MULTIPLE * MULTIPLE


@triton.jit
def read_window(
    starts: tl.tensor, ends: tl.tensor, row: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The window of `row`, clipped so that `0 <= start <= end <= columns`."""
    start = tl.zeros_like(row).to(tl.int32)
    end = start + columns
    if starts is not None:
        start = tl.minimum(tl.maximum(tl.load(starts + row), 0), columns)
    if ends is not None:
        end = tl.minimum(tl.maximum(tl.load(ends + row), start), columns)
    return start, end
