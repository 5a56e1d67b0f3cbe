"""Sparse MLA for few heads on Hopper, where neighbouring queries share a task and their keys.

csrc/sm90/attention_unions/README.md has the design and the formats of the calls.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats.slots import Arrays, merge_batch
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls import attention as one_query

PLAN = "jax_dsa_unions_v1"
FORWARD = "jax_dsa_union_mla_v1"
BACKWARD = "jax_dsa_union_mla_backward_v1"

_HEADS_PER_OWNER_BIT = 8
_KEY_BITS = 24
_FEWEST_QUERIES = 16
_FEWEST_SLOTS = 2**21  # A shorter call cannot win back the plan and the checks.
_KEY_COST = 1.1  # Of a key in a union, beside that of one query's own.


def refusal(
    *, q: jax.Array, keys: jax.Array, indices: jax.Array, memory_budget: int, **call: Any
) -> str | None:
    """What `hopper` takes, with up to 32 heads, static shapes and fewer than 2^24 keys. At least 16
    queries for each sequence, 2^21 indices in all, and a memory budget that would hold the indices.
    """
    if reason := one_query.refusal(q=q, indices=indices, **call):
        return reason
    heads, count = q.shape[3], keys.shape[1]
    if 2 * heads > one_query.TILE:
        return f"a task has room for two queries of {one_query.TILE // 2} heads, got {heads}"
    if any(map(is_symbolic_dim, (*indices.shape, count))) or count >= 2**_KEY_BITS:
        return f"it takes static shapes and under 2**24 keys, got {indices.shape} and {count}"
    if indices.shape[1] < _FEWEST_QUERIES or indices.size < _FEWEST_SLOTS:
        return f"indices {indices.shape} are too few to gain from sharing keys"
    if memory_budget < 4 * indices.size:
        return f"the unions need a budget of {4 * indices.size} bytes"
    return too_many(slots=indices.size)


def forward(**call: Any) -> Arrays:
    tasks, sinks = _Tasks.of(call["q"]), call["sinks"]
    q, kv = tasks.join(call["q"]), call["keys"][:, :, 0]
    plan, rows = _plan(tasks, call["indices"], kv.shape[1]), merge_batch(q).shape[:2]
    results = (
        jax.ShapeDtypeStruct((*rows, call["value_dim"]), q.dtype),
        jax.ShapeDtypeStruct(rows, jnp.float32),
    )
    out, lse = jax.ffi.ffi_call(FORWARD, results)(
        q,
        kv,
        plan.unions,
        plan.sizes,
        jnp.zeros((0, rows[1]), jnp.float32) if sinks is None else merge_batch(tasks.join(sinks)),
        scale=np.float32(call["scale"]),
    )
    shared = {"out": tasks.split(out), "lse": tasks.split(lse)}
    return _unless_spoilt(shared, plan.pays, lambda: one_query.forward(**call))


def backward(**call: Any) -> Arrays:
    tasks, keys = _Tasks.of(call["q"]), call["keys"]
    q, plan = tasks.join(call["q"]), _plan(tasks, call["indices"], keys.shape[1])
    heads = (merge_batch(tasks.join(call[name])) for name in one_query.HEAD_OPERANDS)
    operands = q, keys[:, :, 0], plan.unions, plan.sizes, *heads
    if call["deterministic"]:
        d_q, d_keys = one_query.gradients_by_exact_sums(operands, has_unions=True, **call)
    else:
        d_q, d_keys = one_query.gradients(BACKWARD, operands, **call)
    shared = {"d_q": tasks.split(merge_batch(d_q[:, :, 0])), "d_keys": d_keys}
    return _unless_spoilt(shared, plan.pays, lambda: one_query.backward(**call))


class _Tasks(NamedTuple):
    """How a call's queries and heads make up tasks. Both are padded if they do not fit."""

    entries: int
    queries: int
    heads: int
    padded_heads: int
    task_queries: int
    per_entry: int

    @classmethod
    def of(cls, q: jax.Array) -> "_Tasks":
        entries, queries, _groups, heads, _channels = q.shape
        padded_heads = heads + -heads % _HEADS_PER_OWNER_BIT
        task_queries = one_query.TILE // padded_heads
        per_entry = -(-queries // task_queries)
        return cls(entries, queries, heads, padded_heads, task_queries, per_entry)

    def pad_queries(self, x: jax.Array, fill: int) -> jax.Array:
        extra = (0, self.per_entry * self.task_queries - self.queries)
        return jnp.pad(x, [(0, 0), extra, *[(0, 0)] * (x.ndim - 2)], constant_values=fill)

    def join(self, x: jax.Array) -> jax.Array:
        """`[B, T, 1, H, ...]` as `[B, tasks, all the heads of a task, ...]`."""
        widths = [(0, self.padded_heads - self.heads if axis == 3 else 0) for axis in range(x.ndim)]
        x = jnp.pad(self.pad_queries(x, 0), widths)
        return x.reshape(self.entries, self.per_entry, -1, *x.shape[4:])

    def split(self, x: jax.Array) -> jax.Array:
        """`[B * tasks, all the heads of a task, ...]` as `[B, T, 1, H, ...]`."""
        x = x.reshape(self.entries, -1, 1, self.padded_heads, *x.shape[2:])
        return x[:, : self.queries, :, : self.heads]


class _Plan(NamedTuple):
    unions: jax.Array
    sizes: jax.Array  # All zero unless sharing pays, so that the kernel ends at once.
    pays: jax.Array


def _plan(tasks: _Tasks, indices: jax.Array, keys: int) -> _Plan:
    unions, sizes, chosen = _find_unions(tasks, indices, keys)
    busy_share = len(sizes) / (ceil_div(len(sizes), multiprocessors()) * multiprocessors())
    pays = (chosen.min() >= 0) & (sizes.sum() * (_KEY_COST / busy_share) < chosen.sum())
    return _Plan(unions, jnp.where(pays, sizes, 0), pays)


def _find_unions(tasks: _Tasks, indices: jax.Array, keys: int) -> Sequence[jax.Array]:
    load("attention_unions", "cuda")
    count, slots = tasks.entries * tasks.per_entry, tasks.task_queries * indices.shape[2]
    counts = jax.ShapeDtypeStruct((count,), jnp.int32)
    lists = jax.ShapeDtypeStruct((count, slots + -slots % one_query.TILE), jnp.int32)
    return jax.ffi.ffi_call(PLAN, (lists, counts, counts))(
        tasks.pad_queries(indices, -1).reshape(count, tasks.task_queries, -1),
        heads=np.int32(tasks.padded_heads),
        keys=np.int32(keys),
    )


def _unless_spoilt(shared: Arrays, pays: jax.Array, alone: Callable[[], Arrays]) -> Arrays:
    """A NaN may have come from a neighbour, through a weight of 0. Then each query goes alone."""
    has_nan = jnp.stack([jnp.isnan(x).any() for x in shared.values()]).any()
    return jax.lax.cond(pays & ~has_nan, lambda: shared, alone)
