"""The axes of attention over some number of key sets. Each set's names end in its number."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.checkpoint_names import ATTENTION
from jax_dsa._core.routes import Route
from jax_dsa._core.row_op import RowOp, Signature, define_derivatives
from jax_dsa._core.row_op.signature import Arrays
from jax_dsa._formats.key_sets import FoldedSet
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._ops.attention.signature import RESULTS, result_dtypes

_SET = {
    "keys#": "n# d#",
    "pool#": "pages# page_size# d#",
    "page_table#": "max_pages#",
    "indices#": "t k#",
    "starts#": "t",
    "ends#": "t",
}


def over_sets(
    name: str, count: int, forward: Sequence[Route], backward: Sequence[Route]
) -> tuple[RowOp, RowOp]:
    """The forward and the backward op. Their routes take a tuple `sets` of `FoldedSet`."""
    operands = {"q": "t g h d", "sinks": "t g h"}
    for number in map(str, range(count)):
        operands |= {x.replace("#", number): axes.replace("#", number) for x, axes in _SET.items()}
    keys, pools = (tuple(f"{x}{number}" for number in range(count)) for x in ("keys", "pool"))
    signature = Signature(
        operands, RESULTS, result_dtypes, ("t", "h"), unbatched=pools, uncopied=keys
    )
    op = RowOp(name, signature, forward, partial(_with_sets, count))
    varied, results = ("q", "sinks", *keys, *pools), tuple(RESULTS)
    return op, define_derivatives(
        op,
        operands=varied,
        results=results,
        saved=results,
        backward=backward,
        checkpoint_name=ATTENTION,
    )


def _with_sets(
    count: int, operands: Arrays, options: Mapping[str, Any]
) -> tuple[Arrays, Mapping[str, Any]]:
    operands, sets = dict(operands), []
    entries = operands["q"].shape[0]
    for number in range(count):
        keys, pool, table, *chosen = (operands.pop(x.replace("#", str(number))) for x in _SET)
        if keys is not None and keys.shape[0] != entries:  # All sequences share these keys.
            if f"d_keys{number}" in options.get("wanted", ()):  # Each has its own gradient.
                keys = jnp.broadcast_to(keys, (entries, *keys.shape[1:]))
            else:
                table = jnp.zeros((entries, 1), jnp.int32)
        sets.append(FoldedSet(*_parts(pool if keys is None else keys), table, *chosen))
    return operands | {"sets": tuple(sets)}, options


def _parts(x: jax.Array | QuantizedLatents) -> tuple[jax.Array, jax.Array | None, str | None]:
    return (x.values, x.scales, x.format) if isinstance(x, QuantizedLatents) else (x, None, None)
