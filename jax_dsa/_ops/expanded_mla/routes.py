"""The routes of latent attention's expanded form, in the order in which they are tried."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax_dsa._core.checkpoint_names import ATTENTION
from jax_dsa._core.routes import Route, Run, reference_route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.targets import HOPPER, NVIDIA
from jax_dsa._ops.attention.signature import result_dtypes
from jax_dsa._ops.expanded_mla import absorbed, hopper
from jax_dsa.ffi.calls import attention_expanded


def _routes(on_hopper: Run, as_absorbed: Callable[..., Any]) -> list[Route]:
    return [
        Route("hopper", "native", HOPPER, on_hopper, attention_expanded.refusal),
        Route("absorbed", "triton", NVIDIA, partial(as_absorbed, None)),
        reference_route(partial(as_absorbed, "xla")),
    ]


EXPANDED_MLA = RowOp(
    "expanded_mla",
    Signature(
        operands={"q": "t h d", "latents": "n l", "up": "c h e", "rotation": "t pairs"}
        | {"indices": "t k", "starts": "t", "ends": "t"},
        results={"out": "t h value_dim", "lse": "t h"},
        dtypes=result_dtypes,
        split=("t", "h"),
    ),
    _routes(hopper.forward, absorbed.forward),
)
EXPANDED_MLA_BACKWARD = define_derivatives(
    EXPANDED_MLA,
    operands=("q", "latents", "up"),
    results=("out", "lse"),
    saved=("out", "lse"),
    backward=_routes(hopper.backward, absorbed.backward),
    checkpoint_name=ATTENTION,
)
