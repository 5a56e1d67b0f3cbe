"""The axes of the sparse and the dense loss, and their routes in the order they are tried."""

import jax.numpy as jnp

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.targets import NVIDIA
from jax_dsa._ops.indexer_loss import reference, sparse
from jax_dsa.kernels import indexer_loss as triton

_INDEXER = {"index_q": "t i c", "index_keys": "n c", "weights": "t i"}
_OPERANDS = {**_INDEXER, "q": "t g h d", "keys": "n g d"}


def _signature(operands: dict[str, str], saved: dict[str, str]) -> Signature:
    results = {"loss": "t", **saved}
    return Signature(_OPERANDS | operands, results, lambda **_: dict.fromkeys(results, jnp.float32))


SPARSE = RowOp(
    "indexer_loss (sparse)",
    _signature({"indices": "t k"}, {"slopes": "t k"}),
    [
        Route("triton", "triton", NVIDIA, sparse.on_triton, triton.refusal),
        reference_route(sparse.on_reference),
    ],
)
SPARSE_BACKWARD = define_derivatives(
    SPARSE,
    operands=tuple(_INDEXER),
    results=("loss",),
    saved=("slopes",),
    backward=[
        Route("triton", "triton", NVIDIA, sparse.backward_on_triton, triton.backward_refusal),
        reference_route(sparse.backward_on_reference),
    ],
)

DENSE = RowOp(
    "indexer_loss (dense)",
    _signature({"starts": "t", "ends": "t"}, {"lse": "t g h", "index_lse": "t"}),
    [reference_route(reference.dense_loss)],
)
DENSE_BACKWARD = define_derivatives(
    DENSE,
    operands=tuple(_INDEXER),
    results=("loss",),
    saved=("lse", "index_lse"),
    backward=[reference_route(reference.dense_loss_backward)],
)
