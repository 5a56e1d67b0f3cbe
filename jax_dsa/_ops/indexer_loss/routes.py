"""The axes of the loss's ops, and their routes in the order in which they are tried.

The sparse loss is given its keys' attention, which is no larger than its indices. The dense loss
is given only each head's `lse`, and works out the attention as it goes.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp

from jax_dsa._core.routes import Route, Run, first_of, reference_route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.targets import HOPPER, NVIDIA
from jax_dsa._ops.indexer_loss import dense, reference, sparse
from jax_dsa.ffi.calls import indexer_loss as hopper
from jax_dsa.kernels import indexer_loss as triton

_INDEXER = {"index_q": "t i c", "index_keys": "n c", "weights": "t i"}
_ATTENTION = {"q": "t g h d", "keys": "n g d"}
_LSE, _INDICES, _WINDOWS = {"lse": "t g h"}, {"indices": "t k"}, {"starts": "t", "ends": "t"}
_HEADS = "g", "h"


def _signature(operands: Mapping[str, str], results: Mapping[str, str], **more: Any) -> Signature:
    dtypes = dict.fromkeys(results, jnp.float32)
    return Signature(operands, results, lambda **_: dtypes, ("t", *_HEADS), **more)


def _dense_routes(on_kernels: Callable[..., Any], on_reference: Run) -> list[Route]:
    on_hopper = partial(on_kernels, hopper.window_attention)
    on_triton = partial(on_kernels, triton.window_attention)
    return [
        Route(
            "hopper", "native", HOPPER, on_hopper, first_of(hopper.refusal, triton.unfit_indexer)
        ),
        Route(
            "triton", "triton", NVIDIA, on_triton, first_of(triton.refusal, triton.unfit_indexer)
        ),
        reference_route(on_reference),
    ]


SLOT_ATTENTION = RowOp(
    "indexer_loss (sparse target)",
    _signature(_ATTENTION | _LSE | _INDICES, {"attention": "t k"}),
    [
        Route("hopper", "native", HOPPER, hopper.slot_attention, hopper.refusal),
        Route("triton", "triton", NVIDIA, sparse.attention_on_triton, triton.refusal),
        reference_route(sparse.attention_on_reference),
    ],
)

SPARSE = RowOp(
    "indexer_loss (sparse)",
    _signature(_INDEXER | _INDICES | {"attention": "t k"}, {"loss": "t", "slopes": "t k"}),
    [
        Route("triton", "triton", NVIDIA, sparse.on_triton, triton.unfit_indexer),
        reference_route(sparse.on_reference),
    ],
)
SPARSE_BACKWARD = define_derivatives(
    SPARSE,
    operands=tuple(_INDEXER),
    results=("loss",),
    saved=("slopes",),
    backward=[
        Route("triton", "triton", NVIDIA, sparse.backward_on_triton, triton.unfit_indexer),
        reference_route(sparse.backward_on_reference),
    ],
)

WINDOW_LSE = RowOp(
    "indexer_loss (dense lse)",
    _signature(_ATTENTION | _WINDOWS, _LSE),
    [
        Route("hopper", "native", HOPPER, hopper.window_lse, hopper.refusal),
        Route("triton", "triton", NVIDIA, triton.window_lse, triton.refusal),
        reference_route(reference.window_lse),
    ],
)

DENSE = RowOp(
    "indexer_loss (dense)",
    _signature(_INDEXER | _ATTENTION | _LSE | _WINDOWS, {"loss": "t"}, summed_by_routes=_HEADS),
    _dense_routes(dense.loss, reference.dense_loss),
)
DENSE_BACKWARD = define_derivatives(
    DENSE,
    operands=tuple(_INDEXER),
    results=("loss",),
    backward=_dense_routes(dense.gradients, reference.dense_loss_backward),
)
