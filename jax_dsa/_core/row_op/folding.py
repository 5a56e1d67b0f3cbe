"""Folds any batch shape into the single batch axis that routes see."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.row_op.signature import ROWS, Arrays, Signature, map_leaves


def call_folded(run: Callable[[Arrays], Arrays], signature: Signature, operands: Arrays) -> Arrays:
    """Calls `run` on row operands `[B, T, ...]` and shared operands `[B, ...]`.

    Batch axes along which no shared operand varies become more rows, so keys are never copied for
    the queries that share them.
    """
    batch = signature.batch_shape(operands)
    shared_batch = signature.shared_batch_shape(operands)
    row_shape = (*batch, signature.sizes(operands)[ROWS])
    kept = [axis for axis, size in enumerate(shared_batch) if size != 1]
    folded = [axis for axis in range(len(row_shape)) if axis not in kept]
    entries, rows = (math.prod(row_shape[axis] for axis in axes) for axes in (kept, folded))
    order = kept + folded

    def fold(name: str, x: jax.Array) -> jax.Array:
        if name in signature.unbatched:
            return x
        if signature.is_shared(name):
            core = x.shape[len(batch) :]
            if name in signature.uncopied and math.prod(x.shape[: len(batch)]) == 1:
                return x.reshape(1, *core)
            return jnp.broadcast_to(x, (*shared_batch, *core)).reshape(entries, *core)
        core = x.shape[len(row_shape) :]
        x = jnp.broadcast_to(x, (*row_shape, *core))
        return jnp.moveaxis(x, order, range(len(order))).reshape(entries, rows, *core)

    def unfold(name: str, x: jax.Array) -> jax.Array:
        if name in signature.unbatched:
            return x
        if signature.is_shared(name, result=True):
            return x.reshape(*shared_batch, *x.shape[1:])
        x = x.reshape(*(row_shape[axis] for axis in order), *x.shape[2:])
        return jnp.moveaxis(x, np.argsort(order).tolist(), range(len(order)))

    return map_leaves(unfold, run(map_leaves(fold, operands)))
