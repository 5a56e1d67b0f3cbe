"""Launches the kernels in which neighbouring queries share keys, over windows and over unions."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax import ShapeDtypeStruct

from jax_dsa._core.chunks import even_size
from jax_dsa._core.dims import Dim, ceil_div
from jax_dsa._formats import exact_sums
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa.kernels.attention import one_query
from jax_dsa.kernels.attention.key_tiles import differentiate_keys, plan_walks
from jax_dsa.kernels.attention.overlap import sharing_pays
from jax_dsa.kernels.attention.tile_backward import Heads, differentiate_tiles
from jax_dsa.kernels.attention.tile_forward import attend_in_tiles
from jax_dsa.kernels.attention.tiling import Kernel, Tiling, tiling_of
from jax_dsa.kernels.attention.unions import find_unions
from jax_dsa.kernels.common.launch import launch


def over_windows(
    *,
    q: jax.Array,
    table: KeyTable,
    sinks: Any,
    starts: Any,
    ends: Any,
    scale: float,
    value_dim: int,
    **_: Any,
) -> Arrays:
    tiling = tiling_of("windows", q, value_dim)
    inputs = {
        "q": q,
        "sinks": sinks,
        "keys": table.keys,
        "values": table.values,
        "starts": starts,
        "ends": ends,
    }
    return _launch(attend_in_tiles, tiling, scale, inputs, _results(q, value_dim))


def over_windows_backward(
    *,
    table: KeyTable,
    starts: Any,
    ends: jax.Array,
    scale: float,
    value_dim: int,
    wanted: frozenset[str],
    **call: Any,
) -> Arrays:
    q, keys, values = call["q"], table.keys, table.values
    inputs = _heads(call) | {
        "keys": keys,
        "values": values,
        "starts": starts,
        "ends": ends,
    }
    outputs = {"d_keys": None, "d_values": None, "d_q": _like(q)}
    results = _launch(
        differentiate_tiles,
        tiling_of("windows_d_q", q, value_dim),
        scale,
        inputs | _rounders(),
        outputs,
    )
    tiling = tiling_of("windows_d_keys", q, value_dim)
    tasks = keys.shape[0] * ceil_div(keys.shape[1], tiling.KEYS) * tiling.GROUPS
    inputs["walks"] = plan_walks(starts, ends, keys.shape[1], tiling)

    def differentiate(**outputs: ShapeDtypeStruct) -> Arrays:
        if wanted.isdisjoint(outputs):
            return {}
        return launch(
            differentiate_keys,
            tasks=tasks,
            inputs=inputs,
            sizes={"queries": q.shape[1], "key_count": keys.shape[1], "tasks": tasks},
            outputs={"d_keys": None, "d_values": None} | outputs,
            **_constants(tiling, scale),
        )

    if tiling.holds_both_gradients:
        return results | differentiate(d_keys=_like(keys), d_values=_like(values))
    return results | differentiate(d_keys=_like(keys)) | differentiate(d_values=_like(values))


def over_unions(**call: Any) -> Arrays:
    """Both kernels are launched, and the device decides which does the work, so no host waits."""
    tiling = tiling_of("unions", call["q"], call["value_dim"])
    pays = sharing_pays(call["indices"], call["keys"].shape[1], tiling)
    unshared = one_query.attention(**call, is_needed=~pays)
    inputs = {name: call[name] for name in ("q", "sinks", "keys", "values")}
    return _in_chunks(attend_in_tiles, tiling, inputs, unshared, pays, **call)


def over_unions_backward(*, wanted: frozenset[str], deterministic: bool, **call: Any) -> Arrays:
    q, keys, values = call["q"], call["keys"], call["values"]
    stored = {"d_keys": keys, "d_values": values}
    zeros = exact_sums.zeros if deterministic else partial(jnp.zeros_like, dtype=jnp.float32)
    sums = {name: zeros(x) for name, x in stored.items() if name in wanted}
    # Without the barrier, XLA makes one array of the two, and logs a warning about it.
    outputs = dict.fromkeys(stored) | jax.lax.optimization_barrier(sums) | {"d_q": _like(q)}
    rounders = exact_sums.rounders(**call) if deterministic else {}
    inputs = _heads(call) | {"keys": keys, "values": values} | _rounders(**rounders)
    kernel: Kernel = "unions_exact_backward" if deterministic else "unions_backward"
    tiling = tiling_of(kernel, q, call["value_dim"])
    results = _in_chunks(differentiate_tiles, tiling, inputs, outputs, True, **call)
    if deterministic:
        results |= {name: exact_sums.totals(results[name]) for name in sums}
    return {name: x.astype(q.dtype) for name, x in results.items()}


def _rounders(d_keys: jax.Array | None = None, d_values: jax.Array | None = None) -> dict[str, Any]:
    return {"key_rounders": d_keys, "value_rounders": d_values}


def _in_chunks(
    kernel: triton.JITFunction,
    tiling: Tiling,
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    is_needed: jax.Array | bool,
    *,
    indices: jax.Array,
    scale: float,
    memory_budget: int,
    **_: Any,
) -> Arrays:
    """Finds as many unions as half the budget holds, and runs `kernel` on their tiles in place."""
    tiles, capacity = tiling.query_tiles(inputs["q"]), tiling.QUERIES * indices.shape[2]
    size, keys = even_size(tiles, memory_budget // 2 // (8 * capacity)), inputs["keys"].shape[1]

    def run(number: jax.Array, results: dict[str, Any]) -> Arrays:
        first = number * size
        chunk = jnp.stack([first, jnp.where(is_needed, jnp.minimum(first + size, tiles), first)])
        unions = find_unions(indices, keys, tiling.QUERIES, chunk, size, memory_budget // 2)
        chunk_inputs = inputs | unions | {"chunk": chunk}
        return _launch(kernel, tiling, scale, chunk_inputs, outputs | results, size, capacity)

    results, chunks = run(jnp.int32(0), {}), ceil_div(tiles, size)
    if chunks == 1:
        return results
    return jax.lax.fori_loop(jnp.int32(1), jnp.int32(chunks), run, results)


def _launch(
    kernel: triton.JITFunction,
    tiling: Tiling,
    scale: float,
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    chunk_tiles: Dim | None = None,
    capacity: int = 0,
) -> Arrays:
    """Runs a task for each group of each tile of queries, or of each tile of a chunk."""
    q = inputs["q"]
    tiles = tiling.query_tiles(q) if chunk_tiles is None else chunk_tiles
    optional = "starts", "ends", "unions", "owners", "union_sizes", "chunk"
    return launch(
        kernel,
        tasks=tiles * tiling.GROUPS,
        inputs=dict.fromkeys(optional) | inputs,
        sizes={
            "capacity": capacity,
            "queries": q.shape[1],
            "key_count": inputs["keys"].shape[1],
            "tiles": tiles,
        },
        outputs=outputs,
        **_constants(tiling, scale),
    )


def _heads(call: dict[str, Any]) -> dict[str, Any]:
    return {name: call[name] for name in Heads._fields}


def _constants(tiling: Tiling, scale: float) -> dict[str, Any]:
    return {"SCALE": scale, "TILING": tiling, "num_warps": tiling.WARPS, "num_stages": 1}


def _results(q: jax.Array, value_dim: int) -> dict[str, ShapeDtypeStruct]:
    return {
        "out": ShapeDtypeStruct((*q.shape[:-1], value_dim), q.dtype),
        "lse": ShapeDtypeStruct(q.shape[:-1], jnp.float32),
    }


def _like(x: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(x.shape, x.dtype)
