"""The one mechanism behind every op.

An op declares its axes and its routes. `RowOp` turns them into a JAX primitive that picks a route
for the target being lowered for, and supports `vmap`, sharded rows, symbolic shapes and
derivatives.
"""

from jax_dsa._core.row_op.derivatives import define_derivatives
from jax_dsa._core.row_op.primitive import RowOp
from jax_dsa._core.row_op.signature import Signature

__all__ = ["RowOp", "Signature", "define_derivatives"]
