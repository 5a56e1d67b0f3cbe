"""The public `sparse_mla` and `sparse_attention`, and their checks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_dsa._core import checks
from jax_dsa._core.row_op import RowOp
from jax_dsa._formats import windows
from jax_dsa._formats.key_sets import KeySet
from jax_dsa._formats.latents import QuantizedLatents
from jax_dsa._formats.pages import PagedKeys, slots_of, stored
from jax_dsa._formats.slots import merge_batch
from jax_dsa._ops.attention.arguments import (
    checked_indices,
    checked_options,
    checked_sinks,
    floats,
    in_groups,
    keys_like_q,
)
from jax_dsa._ops.attention.routes import GROUPED, GROUPED_WINDOWS, MLA, MLA_WINDOWS
from jax_dsa._ops.key_sets.api import attend_to_sets, sets_in

type OutAndLse = tuple[jax.Array, jax.Array]


def sparse_mla(
    q: ArrayLike,
    kv: ArrayLike | QuantizedLatents | PagedKeys | Sequence[KeySet],
    indices: ArrayLike | None = None,
    *,
    value_dim: int,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> Any:
    """Latent attention over chosen keys: all heads share one vector for each key.

    Args:
        q: `[..., T, H, D]`: float32, bfloat16 or float16. No kernel takes float32.
        kv: `[..., N, D]`, of the same dtype or as `QuantizedLatents`, or `PagedKeys` of either. Its
            batch axes broadcast with no copy. Indices and windows count positions in a sequence,
            also with pages. It may also be a list of `KeySet`, whose keys all share one softmax.
            Each set then has its own `indices`, `starts` and `ends`.
        indices: Integers `[..., T, k]`. One that is negative or at least `N` means no key, anywhere
            in a row. A repeated one counts each time. With None, each query attends to its whole
            window.
        value_dim: The values are this many first channels of `kv`.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`. An index
            outside the window means no key.
        ends: One past the last key that each query sees, likewise. It is needed without `indices`.
        scale: A static number that multiplies the logits. The default is `D ** -0.5`.
        sinks: Floats `[H]`: for each head, an unscaled logit that takes weight and has no value.
        return_lse: Whether to return the log-sum-exp of the logits too. It leaves out the sinks.
        deterministic: Whether the gradients of keys and values repeat bit for bit, which is
            slower. All else does so whenever the call repeats.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `out[..., T, H, value_dim]` in the dtype of `q`, or that and float32 `lse[..., T, H]`. A
        query with no key gives 0 and `-inf`. Both are differentiable.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    q = floats("q", q, "T, H, D")
    sets = sets_in(kv, indices, starts, ends)
    kv = kv if sets else keys_like_q("kv", kv, "N, D", q)
    if checks.count("value_dim", value_dim, least=1) > q.shape[-1]:
        raise ValueError(f"value_dim must be at most kv's {q.shape[-1]} channels, got {value_dim}")
    options = {
        "sinks": sinks,
        "value_dim": int(value_dim),
        "scale": scale,
        "return_lse": return_lse,
        "deterministic": deterministic,
        "memory_budget": memory_budget,
        "implementation": implementation,
    }
    if sets:
        return attend_to_sets(q, sets, **options)
    stores = {"kv": _as_one_group(kv)}
    return _attend((MLA, MLA_WINDOWS), q, stores, indices, starts, ends, **options)


def sparse_attention(
    q: ArrayLike,
    k: ArrayLike | PagedKeys,
    v: ArrayLike | PagedKeys,
    indices: ArrayLike | None = None,
    *,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    scale: float | None = None,
    sinks: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    memory_budget: int | None = None,
    implementation: str | None = None,
) -> Any:
    """Grouped-query attention over chosen keys. All heads of a query read the same `indices`.

    Args:
        q: `[..., T, H, D]`: float32, bfloat16 or float16. No kernel takes float32.
        k: `[..., N, G, D]`, of the same dtype, where `G` divides `H`. Consecutive heads share a
            group. Its batch axes broadcast with no copy. It may be `PagedKeys`, whose positions the
            indices and windows then count.
        v: `[..., N, G, V]`, likewise. If `k` has pages, `v` must have the same ones: a sequence
            whose two page tables differ gets NaN.
        indices: Integers `[..., T, k]`. One that is negative or at least `N` means no key, anywhere
            in a row. A repeated one counts each time. With None, each query attends to its whole
            window.
        starts: The first key that each query sees: a scalar, or integers `[..., T]`. An index
            outside the window means no key.
        ends: One past the last key that each query sees, likewise. It is needed without `indices`.
        scale: A static number that multiplies the logits. The default is `D ** -0.5`.
        sinks: Floats `[H]`: for each head, an unscaled logit that takes weight and has no value.
        return_lse: Whether to return the log-sum-exp of the logits too. It leaves out the sinks.
        deterministic: Whether the gradients of keys and values repeat bit for bit, which is
            slower. All else does so whenever the call repeats.
        memory_budget: The bytes of temporary memory to stay within, 256 MiB by default.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `out[..., T, H, V]` in the dtype of `q`, or that and float32 `lse[..., T, H]`. A query with
        no key gives 0 and `-inf`. Both are differentiable.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
    """
    q = floats("q", q, "T, H, D")
    k, v = keys_like_q("k", k, "N, G, D", q), keys_like_q("v", v, "N, G, V", q)
    if v.shape[-3:-1] != k.shape[-3:-1]:
        raise ValueError(f"v must have k's keys and groups {k.shape[-3:-1]}, got shape {v.shape}")
    if _layout(v) != _layout(k):
        raise ValueError(f"v must be laid out as k is, {_layout(k)}, got {_layout(v)}")
    return _attend(
        (GROUPED, GROUPED_WINDOWS),
        q,
        {"k": k, "v": v},
        indices,
        starts,
        ends,
        sinks=sinks,
        value_dim=v.shape[-1],
        scale=scale,
        return_lse=return_lse,
        deterministic=deterministic,
        memory_budget=memory_budget,
        implementation=implementation,
    )


def _attend(
    ops: tuple[RowOp, RowOp],
    q: jax.Array,
    stores: dict[str, Any],
    indices: Any,
    starts: Any,
    ends: Any,
    *,
    sinks: Any,
    return_lse: Any,
    **options: Any,
) -> jax.Array | OutAndLse:
    """`ops` take indices and windows. `stores` holds the keys and any values, by argument name."""
    keys, values = next(iter(stores.values())), stores.get("v")
    (queries, heads), groups = q.shape[-3:-1], keys.shape[-2]
    batches = {"q": q.shape[:-3]} | {name: x.shape[:-3] for name, x in stores.items()}
    if indices is not None:
        indices = checked_indices(indices, queries)
        batches["indices"] = indices.shape[:-2]
    elif ends is None:
        raise ValueError("ends must give each query's window when indices is None, got None")
    rows = (*checks.batch_shape(**batches), queries)
    starts, ends = windows.per_row("starts", starts, rows), windows.per_row("ends", ends, rows)
    if indices is None:
        op, operands = ops[1], _over_windows(keys, values) | {"starts": starts, "ends": ends}
    else:
        op, operands = ops[0], _over_indices(keys, values, indices, starts, ends)
    operands |= {"q": in_groups(q, groups), "sinks": checked_sinks(sinks, heads, groups)}
    results = op(operands, **checked_options(q, **options))
    out = jax.lax.collapse(results["out"], -3, -1)
    if isinstance(values, PagedKeys) and values.page_table is not keys.page_table:
        out = _nan_where_tables_differ(out, keys.page_table, values.page_table)
    if checks.flag("return_lse", return_lse):
        return out, jax.lax.collapse(results["lse"], -2)
    return out


def _over_windows(keys: Any, values: Any) -> dict[str, Any]:
    if not isinstance(keys, PagedKeys):
        return {"keys": keys, "values": values}
    return {"keys_pool": keys.pool, "values_pool": stored(values), "page_table": keys.page_table}


@partial(jax.jit, inline=True)
def _over_indices(keys: Any, values: Any, indices: jax.Array, starts: Any, ends: Any) -> Any:
    """Drops the indices outside the windows, and turns positions in pages into rows of the pool."""
    if starts is not None or ends is not None:
        indices = jnp.where(windows.inside(indices, starts, ends), indices, -1)
    if isinstance(keys, PagedKeys):
        rank = max(indices.ndim, keys.page_table.ndim + 1)
        indices, table = jnp.array(indices, ndmin=rank), jnp.array(keys.page_table, ndmin=rank - 1)
        indices = slots_of(indices, table, keys.pool.shape[1])
        keys, values = jax.tree.map(merge_batch, (keys.pool, stored(values)))
    return {"keys": keys, "values": values, "indices": indices}


@partial(jax.jit, inline=True)
def _nan_where_tables_differ(out: jax.Array, table: jax.Array, other: jax.Array) -> jax.Array:
    differs = jnp.array((table != other).any(-1)[..., None, None, None], ndmin=out.ndim)
    return jnp.where(differs, jnp.nan, out)


def _as_one_group(kv: Any) -> Any:
    if isinstance(kv, PagedKeys):
        return replace(kv, pool=jax.tree.map(_as_one_group, kv.pool))
    return kv[..., None, :]


def _layout(x: Any) -> str:
    if not isinstance(x, PagedKeys):
        return "a dense array"
    return f"PagedKeys with {x.pool.shape[:2]} slots and a table {x.page_table.shape}"
