"""The routes of the up-projection, in the order in which they are tried."""

from dataclasses import replace

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.targets import NVIDIA
from jax_dsa._ops.up_projection import reference
from jax_dsa.kernels import up_projection as triton

UP_PROJECTION = RowOp(
    "up_projection",
    Signature(
        operands={"x": "t h d", "up": "c h e", "rotation": "t pairs"},
        results={"out": "t h width"},
        dtypes=lambda x, **_: {"out": x.dtype},
        split=("t", "h"),
    ),
    [
        Route("triton", "triton", NVIDIA, triton.project, triton.refusal),
        reference_route(reference.project),
    ],
)
UP_PROJECTION_BACKWARD = define_derivatives(
    UP_PROJECTION,
    operands=("x", "up"),
    results=("out",),
    backward=[replace(each, run=reference.backward_of(each.run)) for each in UP_PROJECTION.routes],
)
