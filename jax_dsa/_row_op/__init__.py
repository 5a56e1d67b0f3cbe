"""The one mechanism behind every op.

An op declares its axes and its implementations. `RowOp` turns them into a JAX primitive that picks
an implementation for the platform being lowered for, and supports `vmap`, sharded rows, symbolic
shapes and derivatives.
"""

from jax_dsa._row_op.derivatives import define_derivatives
from jax_dsa._row_op.implementations import Implementation, native, triton, xla
from jax_dsa._row_op.primitive import RowOp
from jax_dsa._row_op.signature import Signature

__all__ = ["Implementation", "RowOp", "Signature", "define_derivatives", "native", "triton", "xla"]
