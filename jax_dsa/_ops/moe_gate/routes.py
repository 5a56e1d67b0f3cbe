"""The axes of `moe_gate`, and its routes in the order in which they are tried."""

import jax.numpy as jnp

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op import RowOp, Signature
from jax_dsa._core.targets import NVIDIA
from jax_dsa._ops.moe_gate import reference
from jax_dsa.kernels import moe_gate as triton

MOE_GATE = RowOp(
    "moe_gate",
    Signature(
        operands={"logits": "t e", "token_ids": "t", "expert_table": "v k", "bias": "e"},
        results={"weights": "t k", "experts": "t k", "scores": "t e"},
        dtypes=lambda logits, **_: {
            "weights": logits.dtype,
            "experts": jnp.int32,
            "scores": jnp.float32,
        },
    ),
    [
        Route("triton", "triton", NVIDIA, triton.moe_gate, triton.refusal),
        reference_route(reference.moe_gate),
    ],
)
