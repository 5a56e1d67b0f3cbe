"""The smallest kernel that goes through the whole toolchain."""

from typing import Any

import jax
import numpy as np
import triton
import triton.language as tl

from jax_dsa._core.gpu import local_gpus
from jax_dsa._core.routes import Route
from jax_dsa._core.row_op import RowOp, Signature
from jax_dsa._core.targets import NVIDIA
from jax_dsa.kernels.common.launch import launch


def try_a_kernel() -> None:
    """Raises unless the kernel compiles and, if there is a GPU, gives the right answer there."""
    x = np.arange(32, dtype=np.int32)
    traced = jax.jit(lambda x: _DOUBLE({"x": x}, implementation="triton")["out"]).trace
    if not (gpus := local_gpus()):
        traced(x).lower(lowering_platforms=("cuda",))
        return
    # XLA looks for ptxas, and runs it, only when the kernel is first launched.
    on_gpu = jax.device_put(x, gpus[0])
    if not np.array_equal(jax.device_get(traced(on_gpu).lower().compile()(on_gpu)), 2 * x):
        raise RuntimeError("a kernel that doubles numbers gave a wrong answer")


def _launch(*, x: jax.Array, **_: Any) -> dict[str, jax.Array]:
    outputs = {"out": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    return launch(double, tasks=1, inputs={"x": x}, sizes={}, outputs=outputs, COUNT=x.size)


# It must be lowered as the ops are: a bare call of jax-triton 0.4.1 fails on jax 0.12.
_DOUBLE = RowOp(
    "a trial kernel",
    Signature({"x": "t"}, {"out": "t"}, lambda x, **_: {"out": x.dtype}),
    [Route("triton", "triton", NVIDIA, _launch)],
)


@triton.jit
def double(x: tl.tensor, out: tl.tensor, COUNT: tl.constexpr) -> None:
    tl.store(out + tl.arange(0, COUNT), 2 * tl.load(x + tl.arange(0, COUNT)))
