"""Attention over whole windows on the sparse kernels: a chunk of queries lists all that it sees.

The kernels skip trailing padding, so the cost follows the windows. It suits latent attention, in
which the heads of one query already fill a tile.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, chunk_sizes, for_each_span, map_spans, put, take
from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._core.routes import Route
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays, merge_batch
from jax_dsa._formats.windows import clipped
from jax_dsa._ops.attention.reference import vector_bytes


def forward_as_slots(route: Route) -> Route:
    return _over_windows(_forward, route)


def backward_as_slots(route: Route) -> Route:
    return _over_windows(_backward, route)


def _over_windows(run: Any, route: Route) -> Route:
    def refusal(*, table: KeyTable, **call: Any) -> str | None:
        if is_symbolic_dim(table.positions):
            return f"it needs a static number of keys, got {table.positions}"
        indices = jax.ShapeDtypeStruct((*call["q"].shape[:2], table.positions), jnp.int32)
        return route.refusal(**call, keys=table.keys, values=table.values, indices=indices)

    refusal.__doc__ = f"{route.takes} A static number of keys."
    return replace(route, name=f"{route.name}_slots", run=partial(run, route), refusal=refusal)


def _forward(route: Route, *, table: KeyTable, **call: Any) -> Arrays:
    rows = {name: call.pop(name) for name in ("q", "sinks", "starts", "ends")}

    def attend(chunk: Arrays, entries: Span) -> Arrays:
        results = route.run(**_sparse_call(table, chunk, entries), **call)
        return {name: _unflattened(x, chunk) for name, x in results.items()}

    return map_spans(attend, rows, _chunk_sizes(table, rows["q"], **call))


def _backward(route: Route, *, table: KeyTable, wanted: frozenset[str], **call: Any) -> Arrays:
    names = "q", "sinks", "starts", "ends", "out", "lse", "d_out", "d_lse"
    rows = {name: call.pop(name) for name in names}

    def add_chunk(carry: tuple[Arrays, Arrays], entries: Span, queries: Span) -> Any:
        results, sums = carry
        chunk = take(rows, entries, queries)
        is_new = entries.is_new[:, None] & queries.is_new
        chunk["ends"] = jnp.where(is_new, chunk["ends"], 0)
        parts = route.run(
            **_sparse_call(table, chunk, entries), **call, wanted=frozenset({*results, *sums})
        )

        def keep_new(name: str, old: jax.Array) -> jax.Array:
            mask = jnp.expand_dims(is_new, range(2, old.ndim))
            return jnp.where(mask, _unflattened(parts[name], chunk), old)

        new = {name: keep_new(name, x) for name, x in take(results, entries, queries).items()}
        sums = {name: total + parts[name][0] for name, total in sums.items()}
        return put(results, new, entries, queries), sums

    like = {"d_q": rows["q"], "d_sinks": rows["lse"]}
    results = {name: jnp.zeros_like(x) for name, x in like.items() if name in wanted}
    shape, sizes = rows["q"].shape[:2], _chunk_sizes(table, rows["q"], **call)
    results, sums = for_each_span(shape, sizes, add_chunk, (results, table.zero_sums(wanted)))
    return results | table.gradients(sums)


def _sparse_call(table: KeyTable, chunk: Arrays, entries: Span) -> dict[str, Any]:
    """The operands of a sparse route: one batch entry, whose keys are the whole table."""
    rows = dict(chunk)
    starts, ends = clipped(rows.pop("starts"), rows.pop("ends"), table.positions)
    steps = jnp.arange(table.positions, dtype=jnp.int32)
    positions = jnp.where(steps < (ends - starts)[..., None], starts[..., None] + steps, -1)
    slots = table.rows_of(entries, jax.lax.collapse(positions, 1)).reshape(positions.shape)
    keys, values = table.rows
    rows = jax.tree.map(merge_batch, rows | {"indices": slots})
    return jax.tree.map(lambda x: x[None], rows | {"keys": keys, "values": values})


def _unflattened(x: jax.Array, chunk: Arrays) -> jax.Array:
    return x.reshape(*chunk["q"].shape[:2], *x.shape[2:])


def _chunk_sizes(
    table: KeyTable, q: jax.Array, *, value_dim: int, memory_budget: int, **_: Any
) -> tuple[Dim, Dim]:
    entries, queries = q.shape[:2]
    index_bytes = 4 * table.positions
    all_bytes = entries * queries * index_bytes
    if not is_symbolic_dim(all_bytes) and all_bytes <= memory_budget:
        return entries, queries  # A lone chunk copies no query.
    return chunk_sizes(entries, queries, index_bytes + vector_bytes(q, value_dim), memory_budget)
