"""The axes that the indexer's three ops share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jax.typing import DTypeLike

from jax_dsa._core.row_op import Signature
from jax_dsa._core.row_op.signature import Arrays
from jax_dsa._formats.pages import PagedKeys

_OPERANDS = {
    "q": "t h d",
    "keys": "n d",
    "pool": "pages page_size d",
    "page_table": "max_pages",
    "weights": "t h",
    "starts": "t",
    "ends": "t",
    "candidates": "t c",
    "candidate_origins": "t",
}


def signature(results: Mapping[str, tuple[str, DTypeLike]], **more_operands: str) -> Signature:
    """`results` gives the axes and the dtype of each."""
    return Signature(
        _OPERANDS | more_operands,
        {name: axes for name, (axes, _) in results.items()},
        lambda **_: {name: dtype for name, (_, dtype) in results.items()},
        unbatched=("pool",),
    )


def regroup(operands: Arrays, options: Mapping[str, Any]) -> tuple[Arrays, Mapping[str, Any]]:
    """Joins a pool and its table as `keys`, and blocks and their origins as `candidates`."""
    operands = dict(operands)
    pool, page_table = operands.pop("pool"), operands.pop("page_table")
    if pool is not None:
        operands["keys"] = PagedKeys(pool, page_table)
    if (origins := operands.pop("candidate_origins")) is not None:
        operands["candidates"] = replace(operands["candidates"], origins=origins)
    # These two only give the shapes of results, which no array of paged FP4 has.
    return operands, {name: value for name, value in options.items() if name not in ("n", "d")}
