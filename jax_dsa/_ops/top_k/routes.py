"""The axes of `top_k`, and its routes in the order in which they are tried."""

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op import RowOp, Signature
from jax_dsa._core.targets import CPU, NVIDIA
from jax_dsa._ops.top_k import reference
from jax_dsa.ffi.calls import top_k as native
from jax_dsa.kernels import top_k as triton

CUDA = Route("cuda", "native", NVIDIA, native.on_cuda, native.refusal)
TRITON = Route("triton", "triton", NVIDIA, triton.top_k, triton.refusal)
REFERENCE = reference_route(reference.top_k)
# It follows the reference, so that only those who ask for it by name need a compiler.
CPP = Route("cpp", "native", CPU, native.on_cpu, native.refusal)

TOP_K = RowOp(
    "top_k",
    Signature(
        operands={"scores": "t n", "starts": "t", "ends": "t", "offsets": "t"},
        results={"scores": "t k", "indices": "t k"},
        dtypes=lambda scores, index_dtype, **_: {"scores": scores.dtype, "indices": index_dtype},
    ),
    [CUDA, TRITON, REFERENCE, CPP],
)
