"""The axes of attention over indices and over whole windows, and their derivatives."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jax_dsa._core.checkpoint_names import ATTENTION
from jax_dsa._core.routes import Route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.row_op.signature import Arrays
from jax_dsa._formats.key_table import KeyTable

_OPERANDS = {"q": "t g h d", "keys": "n g d", "values": "n g v", "sinks": "t g h"}
_POOLS = {"keys_pool": "pages page_size g d", "values_pool": "pages page_size g v"}
RESULTS = {"out": "t g h value_dim", "lse": "t g h"}


def over_indices(
    name: str, forward: Sequence[Route], backward: Sequence[Route]
) -> tuple[RowOp, RowOp]:
    """The forward and the backward op. Pages never reach them, as indices can name any slot."""
    op = RowOp(name, _signature({"indices": "t k"}), forward)
    return op, _differentiated(op, backward)


def over_windows(
    name: str, forward: Sequence[Route], backward: Sequence[Route]
) -> tuple[RowOp, RowOp]:
    """The same for windows. Their routes take the keys, values and pages as one `table`."""
    operands = _POOLS | {"page_table": "max_pages", "starts": "t", "ends": "t"}
    op = RowOp(name, _signature(operands, unbatched=tuple(_POOLS)), forward, _with_a_table)
    return op, _differentiated(op, backward, *_POOLS)


def result_dtypes(q: Any, **_: Any) -> dict[str, Any]:
    return {"out": q.dtype, "lse": jnp.float32}


def _signature(operands: Mapping[str, str], unbatched: tuple[str, ...] = ()) -> Signature:
    return Signature({**_OPERANDS, **operands}, RESULTS, result_dtypes, ("t", "g", "h"), unbatched)


def _differentiated(op: RowOp, backward: Sequence[Route], *more_operands: str) -> RowOp:
    operands, results = (*_OPERANDS, *more_operands), tuple(RESULTS)
    return define_derivatives(
        op,
        operands=operands,
        results=results,
        saved=results,
        backward=backward,
        checkpoint_name=ATTENTION,
    )


def _with_a_table(operands: Arrays, options: Mapping[str, Any]) -> tuple[Arrays, Mapping[str, Any]]:
    operands = dict(operands)
    dense = KeyTable(operands.pop("keys"), operands.pop("values"))
    paged = KeyTable(*map(operands.pop, (*_POOLS, "page_table")))
    return operands | {"table": dense if paged.page_table is None else paged}, options
