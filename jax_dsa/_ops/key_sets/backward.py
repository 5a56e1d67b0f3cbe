"""The gradients of attention over key sets, one set at a time.

Given the `lse` of the whole softmax, a set's gradients do not depend on the other sets. So a plain
set goes through the backward routes of a single pool.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span
from jax_dsa._core.routes import Route, no_refusal, run_first_fit
from jax_dsa._core.row_op import RowOp
from jax_dsa._core.targets import Target, Targets
from jax_dsa._formats.key_sets import FoldedSet
from jax_dsa._formats.slots import Arrays, merge_batch
from jax_dsa._ops.attention.reference import head_terms
from jax_dsa._ops.attention.routes import MLA_BACKWARD, MLA_WINDOWS_BACKWARD
from jax_dsa._ops.key_sets.reference import query_gradient, rows_named

type RunOp = Callable[..., Mapping[str, jax.Array]]

_ROWS = "q", "sinks", "out", "lse", "d_out", "d_lse"


def set_by_set(name: str, implementation: str, targets: Targets) -> Route:
    def run_op(op: RowOp, operands: Mapping[str, Any], **options: Any) -> Mapping[str, jax.Array]:
        target = Target.on(targets.platform or targets.description)
        return run_first_fit(op.name, op.routes, implementation, target, operands, options)

    takes = no_refusal if implementation == "xla" else _takes
    return Route(name, implementation, targets, partial(_backward, run_op), takes)


def _takes(**_: Any) -> None:
    """Plain sets that this implementation takes on their own, as indices or as windows. A quantized
    set adds to the gradient of `q` in plain JAX.
    """


def _backward(
    run_op: RunOp, *, sets: Sequence[FoldedSet], wanted: frozenset[str], **options: Any
) -> Arrays:
    rows = {name: options.pop(name) for name in _ROWS}
    kept, d_common, d_sinks = head_terms(*(rows[name] for name in _ROWS[1:]))
    results, d_q_parts = {"d_sinks": d_sinks}, []
    for number, keys in enumerate(sets):
        name = f"d_keys{number}" if keys.page_table is None else f"d_pool{number}"
        if keys.format is not None or wanted.isdisjoint({"d_q", name}):
            continue
        op, operands, name_there = _as_one_pool(keys, rows)
        wanted_there = wanted & {"d_q"} | ({name_there} if name in wanted else set())
        parts = run_op(op, operands, wanted=wanted_there, **options)
        if name in wanted:
            results[name] = parts[name_there].reshape(keys.values.shape)
        if "d_q" in wanted:
            d_q_parts.append(parts["d_q"].reshape(rows["q"].shape))

    if "d_q" not in wanted:
        return results
    if quantized := [keys for keys in sets if keys.format is not None]:
        terms = {x: rows[x] for x in ("q", "d_out", "lse")} | {"kept": kept, "d_common": d_common}
        scale, budget = options["scale"], options["memory_budget"]
        d_q_parts.append(query_gradient(quantized, scale=scale, memory_budget=budget, **terms))
    d_q = jnp.asarray(sum(part.astype(jnp.float32) for part in d_q_parts), rows["q"].dtype)
    return results | {"d_q": d_q}


def _as_one_pool(keys: FoldedSet, rows: dict[str, Any]) -> tuple[RowOp, dict[str, Any], str]:
    """The backward op that takes a plain set, its operands, and its name for the keys' gradient."""
    if keys.indices is None:
        operands = rows | {"table": keys.table, "starts": keys.starts, "ends": keys.ends}
        name = "d_keys" if keys.page_table is None else "d_keys_pool"
        return MLA_WINDOWS_BACKWARD, operands, name
    every_entry = Span(jnp.int32(0), keys.indices.shape[0], 0)
    indices = rows_named(keys, every_entry, keys.indices, keys.starts, keys.ends)
    operands = rows | {"indices": indices, "keys": keys.table.keys, "values": None}
    return MLA_BACKWARD, jax.tree.map(lambda x: merge_batch(x)[None], operands), "d_keys"
