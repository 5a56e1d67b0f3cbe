"""The axes of `sparse_mla` and `sparse_attention`, and their routes in the order they are tried."""

import jax.numpy as jnp

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.targets import HOPPER, NVIDIA
from jax_dsa._ops.attention import backward, reference
from jax_dsa.ffi.calls import attention as hopper
from jax_dsa.kernels import attention as triton

_FORWARD = [
    Route("triton", "triton", NVIDIA, triton.forward, triton.forward_refusal),
    reference_route(reference.attention),
]
_BACKWARD = [
    Route("triton", "triton", NVIDIA, backward.on_triton, triton.backward_refusal),
    reference_route(backward.on_reference),
]
_LATENT_FORWARD = [
    Route("hopper", "native", HOPPER, hopper.forward, hopper.forward_refusal),
    *_FORWARD,
]
_LATENT_BACKWARD = [
    Route("hopper", "native", HOPPER, backward.on_hopper, hopper.backward_refusal),
    *_BACKWARD,
]

_SIGNATURE = Signature(
    {"q": "t g h d", "keys": "n g d", "values": "n g v", "indices": "t k", "sinks": "t g h"},
    {"out": "t g h value_dim", "lse": "t g h"},
    lambda q, **_: {"out": q.dtype, "lse": jnp.float32},
    split=("t", "g", "h"),
)


def _both_ways(name: str, forward: list[Route], backward: list[Route]) -> tuple[RowOp, RowOp]:
    op = RowOp(name, _SIGNATURE, forward)
    operands, results = ("q", "keys", "values", "sinks"), ("out", "lse")
    return op, define_derivatives(
        op, operands=operands, results=results, saved=results, backward=backward
    )


MLA, MLA_BACKWARD = _both_ways("sparse_mla", _LATENT_FORWARD, _LATENT_BACKWARD)
GROUPED, GROUPED_BACKWARD = _both_ways("sparse_attention", _FORWARD, _BACKWARD)
