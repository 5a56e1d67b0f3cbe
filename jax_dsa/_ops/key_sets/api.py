"""The checks of `sparse_mla` for quantized keys and for lists of `KeySet`."""

from collections.abc import Mapping
from typing import Any

import jax

from jax_dsa._core import checks
from jax_dsa._core.dims import Shape
from jax_dsa._formats import windows
from jax_dsa._formats.key_sets import KeySet
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._formats.pages import PagedKeys, stored
from jax_dsa._ops.attention.arguments import (
    checked_indices,
    checked_options,
    checked_sinks,
    in_groups,
    latents_like_q,
)
from jax_dsa._ops.key_sets.routes import ops_for


def sets_in(kv: Any, indices: Any, starts: Any, ends: Any) -> dict[str, KeySet] | None:
    """The call's key sets, each under the prefix that errors give its fields.

    It returns None for one pool of plain floats, which has ops of its own.
    """
    if isinstance(stored(kv), QuantizedLatents):
        return {"": KeySet(kv, indices, starts, ends)}
    if isinstance(kv, KeySet):
        raise TypeError("kv must be keys or a list of KeySet, got a bare KeySet: pass [kv]")
    if not isinstance(kv, list | tuple):
        return None
    if not kv:
        raise ValueError(f"kv must hold at least one KeySet, got {kv!r}")
    if not any(isinstance(x, KeySet | PagedKeys | QuantizedLatents) for x in kv):
        return None  # An array may be written as a list.
    for number, x in enumerate(kv):
        if not isinstance(x, KeySet):
            raise TypeError(f"kv[{number}] must be a KeySet, got {type(x).__name__}")
    for name, x in {"indices": indices, "starts": starts, "ends": ends}.items():
        if x is not None:
            raise ValueError(
                f"{name} must be None when kv is a list, as each KeySet has its own, "
                f"got {type(x).__name__}"
            )
    return {f"kv[{number}].": x for number, x in enumerate(kv)}


def attend_to_sets(
    q: jax.Array, sets: Mapping[str, KeySet], *, sinks: Any, return_lse: Any, **options: Any
) -> jax.Array | tuple[jax.Array, jax.Array]:
    checked = {prefix: _checked_keys(prefix, each, q) for prefix, each in sets.items()}
    rows = _row_shape(q, checked)
    for prefix, each in checked.items():
        each["starts"] = windows.per_row(f"{prefix}starts", sets[prefix].starts, rows)
        each["ends"] = windows.per_row(f"{prefix}ends", sets[prefix].ends, rows)
    # An empty operand would send the whole call to the reference.
    filled = {prefix: each for prefix, each in checked.items() if not _is_empty(each)}
    if filled and _row_shape(q, filled) == rows:
        checked = filled

    operands = {"q": in_groups(q, 1), "sinks": checked_sinks(sinks, q.shape[-2], 1)}
    for number, each in enumerate(checked.values()):
        kv = each.pop("kv")
        is_paged = isinstance(kv, PagedKeys)
        each |= {"pool": kv.pool, "page_table": kv.page_table} if is_paged else {"keys": kv}
        operands |= {f"{name}{number}": x for name, x in each.items()}
    results = ops_for(len(checked))[0](operands, **checked_options(q, **options))
    out, lse = jax.lax.collapse(results["out"], -3, -1), jax.lax.collapse(results["lse"], -2)
    return (out, lse) if checks.flag("return_lse", return_lse) else out


def _checked_keys(prefix: str, keys: KeySet, q: jax.Array) -> dict[str, Any]:
    kv = latents_like_q(f"{prefix}kv", keys.kv, q)
    if keys.indices is not None:
        return {"kv": kv, "indices": checked_indices(keys.indices, q.shape[-3], f"{prefix}indices")}
    if keys.ends is None:
        raise ValueError(
            f"{prefix}ends must give each query's window when {prefix}indices is None, got None"
        )
    return {"kv": kv}


def _row_shape(q: jax.Array, sets: Mapping[str, Mapping[str, Any]]) -> Shape:
    batches = {
        prefix + name: each[name].shape[:-2]
        for prefix, each in sets.items()
        for name in ("kv", "indices")
        if name in each
    }
    return (*checks.batch_shape(q=q.shape[:-3], **batches), q.shape[-3])


def _is_empty(operands: Mapping[str, Any]) -> bool:
    return any(0 in x.shape for x in jax.tree.leaves(operands))
