"""The routes of `sparse_mla` over key sets, in the order in which they are tried."""

import functools

from jax_dsa._core.routes import Route, reference_route
from jax_dsa._core.row_op import RowOp
from jax_dsa._core.targets import ANYWHERE, HOPPER, NVIDIA
from jax_dsa._ops.key_sets import reference
from jax_dsa._ops.key_sets.backward import set_by_set
from jax_dsa._ops.key_sets.signature import over_sets
from jax_dsa.ffi.calls import key_sets as hopper
from jax_dsa.kernels import key_sets as triton

_FORWARD = [
    Route("hopper", "native", HOPPER, hopper.forward, hopper.refusal),
    Route("triton", "triton", NVIDIA, triton.forward, triton.refusal),
    reference_route(reference.attention),
]
_BACKWARD = [
    set_by_set("hopper", "native", HOPPER),
    set_by_set("triton", "triton", NVIDIA),
    set_by_set("reference", "xla", ANYWHERE),
]


@functools.cache
def ops_for(count: int) -> tuple[RowOp, RowOp]:
    """The forward and the backward op for so many sets. All counts have the same routes."""
    return over_sets("sparse_mla (key sets)", count, _FORWARD, _BACKWARD)


KEY_SETS, KEY_SETS_BACKWARD = ops_for(2)
