"""Sparse MLA for few heads on Hopper, where neighbouring queries share a task and their keys.

csrc/sm90/attention_unions/README.md has the design and the formats of the calls.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats import slots
from jax_dsa._formats.slots import Arrays
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls import attention as one_query

FORWARD = "jax_dsa_union_mla_v1"
BACKWARD = "jax_dsa_union_mla_backward_v1"

_HEADS_PER_OWNER_BIT = 8
_KEY_BITS = 24
_SPARE_WORDS = 64
_FEWEST_QUERIES = 16
_FEWEST_SLOTS = 2**21  # A shorter call cannot win back the plan.
_KEY_COST = 1.1  # Of a key in a union, beside that of one query's own.


def refusal(
    *, q: jax.Array, keys: jax.Array, indices: jax.Array, memory_budget: int, **call: Any
) -> str | None:
    """What `hopper` takes, with up to 32 heads, static shapes and fewer than 2^24 keys. At least 16
    queries for each sequence, 2^21 indices in all, and a memory budget for a copy of the indices.
    The budget must also hold a copy of the queries and results, unless the heads are a multiple of
    8 and the queries a multiple of `64 // heads`.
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
    if memory_budget < (needed := _temporary_bytes(q, indices)):
        return f"the unions and any padding need a budget of {needed} bytes"
    return too_many(slots=indices.size)


def forward(**call: Any) -> Arrays:
    return _unpadded(_forward(_padded(call))[0], call["q"])


def backward(**call: Any) -> Arrays:
    padded = _padded(call)
    scratch, key_cost = _scratch(padded), _key_cost(padded["q"])
    if call["deterministic"]:
        results = one_query.exact_backward(padded, scratch.size, key_cost)
    else:
        load("attention_unions", "cuda")
        results = one_query.inexact_backward(
            BACKWARD, padded, scratch, key_cost=np.float32(key_cost)
        )
    return results | _unpadded({"d_q": results["d_q"]}, call["q"])


def _forward(call: one_query.Call) -> tuple[Arrays, jax.Array]:
    """The results, and the scratch."""
    load("attention_unions", "cuda")
    q, value_dim = call["q"], call["value_dim"]
    results = *one_query.forward_results(q, splits=1)[:2], _scratch(call)
    out, lse, scratch = jax.ffi.ffi_call(FORWARD, results)(
        *one_query.operands_with_whole_rows(call),
        one_query.sinks_operand(call["sinks"], q.shape[3]),
        scale=np.float32(call["scale"]),
        key_cost=np.float32(_key_cost(q)),
    )
    return {"out": out.reshape(*q.shape[:-1], value_dim), "lse": lse.reshape(q.shape[:-1])}, scratch


def _padded(call: one_query.Call) -> one_query.Call:
    """Fills up the heads of each owner bit, the last task of each entry, and the last tile."""
    _entries, queries, _groups, heads, _channels = call["q"].shape
    more_heads = -heads % _HEADS_PER_OWNER_BIT
    more_queries = -queries % (one_query.TILE // (heads + more_heads))

    def pad(x: jax.Array) -> jax.Array:
        extras = (0, more_queries, 0, more_heads, 0)[: x.ndim]
        return jnp.pad(x, [(0, extra) for extra in extras])

    by_head = {name: call.get(name) for name in ("q", "sinks", *one_query.HEAD_OPERANDS)}
    indices = jnp.pad(call["indices"], [(0, 0), (0, more_queries), (0, 0)], constant_values=-1)
    return {**call, **jax.tree.map(pad, by_head), "indices": slots.padded(indices, one_query.TILE)}


def _temporary_bytes(q: jax.Array, indices: jax.Array) -> int:
    padded = jax.eval_shape(_padded, {"q": q, "indices": indices})
    copies = 0 if padded["q"].shape == q.shape else 3  # q, d_q and d_out.
    return 4 * padded["indices"].size + copies * padded["q"].size * q.dtype.itemsize


def _unpadded(results: Arrays, q: jax.Array) -> Arrays:
    return {name: x[:, : q.shape[1], :, : q.shape[3]] for name, x in results.items()}


def _scratch(call: one_query.Call) -> jax.ShapeDtypeStruct:
    entries, queries, k = call["indices"].shape
    return jax.ShapeDtypeStruct((entries * queries * (k + 1) + _SPARE_WORDS,), jnp.int32)


def _key_cost(q: jax.Array) -> float:
    """Longer tasks leave more of the GPU idle in the last wave."""
    tasks = q.shape[0] * q.shape[1] // (one_query.TILE // q.shape[3])
    return _KEY_COST * ceil_div(tasks, multiprocessors()) * multiprocessors() / tasks
