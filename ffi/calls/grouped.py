"""Attention with grouped heads on Hopper, where a tile of neighbouring queries shares its keys.

csrc/sm90/grouped_common/README.md has the design and the formats of the calls.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim, max_dim, min_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats import exact_sums
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays, symbolic_slots
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.operands import in_channel_order, or_empty

FORWARD = "jax_dsa_grouped_v1"
BACKWARD = "jax_dsa_grouped_backward_v1"

_FORWARD_ROWS = 128
_SLOTS_PER_MASK = 128
_MOST_HEADS, MOST_GROUPS = 64, 2**16 - 1
_MOST_PLANNED_KEYS, _MOST_UNION_KEYS = 2**20, 2**18
_FEWEST_QUERIES = 16
_LEAST_WAVES = 1  # With fewer tasks, the kernel that splits each query's slots may be quicker.


def unions_refusal(
    *, q: jax.Array, keys: jax.Array, indices: jax.Array, memory_budget: int, **call: Any
) -> str | None:
    """bfloat16 or float16, up to 64 heads a group, keys and values that both have 64, 128 or 256
    channels, and a positive scale. At least 16 queries for each sequence, and enough in all to fill
    the GPU. Up to 2^20 keys in a sequence or a pool, and a memory budget for the unions of enough
    tiles to fill the GPU.
    """
    return _refusal(q=q, keys=keys, **call) or plan_refusal(
        q, keys.shape[1], indices, memory_budget
    )


def plan_refusal(q: jax.Array, count: Dim, indices: jax.Array, memory_budget: int) -> str | None:
    """Why the tiles of `q` should get no unions among `count` keys."""
    if reason := symbolic_slots(indices):
        return reason
    tiles = _count_tiles(q, _FORWARD_ROWS)
    if not is_symbolic_dim(count) and count > _MOST_PLANNED_KEYS:
        return f"it finds unions among at most 2**20 keys, got {count}"
    fewest_tiles = ceil_div(_LEAST_WAVES * multiprocessors(), q.shape[2])
    if not is_symbolic_dim(tiles) and tiles < fewest_tiles:
        return f"{q.shape[0] * q.shape[1]} queries would leave much of the GPU idle"
    needed = 4 * max(fewest_tiles, 1) * _tile_words(q, count, indices, _FORWARD_ROWS)
    if memory_budget < needed:
        return f"the unions need a budget of {needed} bytes"
    return too_many(slots=256 * indices.shape[2])


def windows_refusal(*, table: KeyTable, **call: Any) -> str | None:
    """bfloat16 or float16, up to 64 heads a group, keys and values that both have 64, 128 or 256
    channels, a positive scale, and at least 16 queries for each sequence.
    """
    pooled = 1 if table.page_table is None else table.keys.shape[0] * table.keys.shape[1]
    return _refusal(keys=table.keys, **call) or too_many(positions=table.positions, slots=pooled)


def windows_backward_refusal(*, deterministic: bool, **call: Any) -> str | None:
    """What the forward route takes, without `deterministic`."""
    return "it adds to the keys in no fixed order" if deterministic else windows_refusal(**call)


def forward(
    *, q: jax.Array, sinks: jax.Array | None, scale: float, memory_budget: int, **call: Any
) -> Arrays:
    load("grouped_forward", "cuda")
    table, indices = _table_of(**call), call.get("indices")
    scratch = plan_scratch(q, table, indices, _FORWARD_ROWS, memory_budget)
    results = q, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32), scratch
    out, lse, _scratch_out = jax.ffi.ffi_call(FORWARD, results)(
        q, *_key_operands(**call), or_empty(sinks, jnp.float32), scale=np.float32(scale)
    )
    return {"out": out, "lse": lse}


def backward(*, wanted: frozenset[str], deterministic: bool, **call: Any) -> Arrays:
    load("grouped_backward", "cuda")
    q, table = call["q"], _table_of(**call)
    rounders = exact_sums.rounders(**call) if deterministic else {}
    names, sums = ("d_keys", "d_values"), table.zero_sums(wanted)
    if deterministic:
        sums = jax.tree.map(exact_sums.zeros, sums)
    rows = _FORWARD_ROWS * (2 if q.shape[-1] <= 128 else 1)
    scratch = plan_scratch(q, table, call.get("indices"), rows, call["memory_budget"])
    results = q, *(or_empty(sums.get(name), jnp.float32) for name in names), scratch
    d_q, *totals, _scratch_out = jax.ffi.ffi_call(BACKWARD, results)(
        q,
        *_key_operands(**call),
        *(call[name] for name in ("d_out", "shift", "bias")),
        *(or_empty(rounders.get(name), jnp.float32) for name in names),
        scale=np.float32(call["scale"]),
    )
    finish = exact_sums.totals if deterministic else in_channel_order
    finished = {name: finish(x) for name, x in zip(names, totals, strict=True) if name in sums}
    return {"d_q": d_q} | table.gradients(finished)


def _refusal(
    *, q: jax.Array, keys: jax.Array, value_dim: int, scale: float, **_: Any
) -> str | None:
    entries, queries, groups, heads, channels = q.shape
    if q.dtype.itemsize != 2 or any(map(is_symbolic_dim, (groups, heads))):
        return f"q must be bfloat16 or float16 with static heads, got {jax.typeof(q)}"
    if channels not in (64, 128, 256) or value_dim != channels:
        return f"k and v must both have 64, 128 or 256 channels, got {channels} and {value_dim}"
    if heads > _MOST_HEADS or groups > MOST_GROUPS:
        return f"it takes {MOST_GROUPS} groups of {_MOST_HEADS} heads, got {groups} of {heads}"
    if not np.float32(scale) > 0:
        return f"scale must be positive, got {scale}"
    if not is_symbolic_dim(queries) and queries < _FEWEST_QUERIES:
        return f"it needs {_FEWEST_QUERIES} queries for each sequence to share keys, got {queries}"
    return too_many(rows=entries * queries * groups, keys=keys.shape[1])


def _table_of(*, table: KeyTable | None = None, **call: Any) -> KeyTable:
    return KeyTable(call["keys"], call["values"]) if table is None else table


def _key_operands(**call: Any) -> list[Any]:
    table, windows = _table_of(**call), (or_empty(call.get(x)) for x in ("starts", "ends"))
    indices = or_empty(call.get("indices"), rank=3)
    return [table.keys, table.values, indices, *windows, or_empty(table.page_table, rank=2)]


def _count_tiles(q: jax.Array, rows: int) -> Dim:
    return q.shape[0] * ceil_div(q.shape[1], rows // q.shape[3])


def _tile_words(q: jax.Array, keys: Dim, indices: jax.Array, rows: int) -> int:
    """Room for the largest union, for a mask of each query over it, and for its size."""
    queries = rows // q.shape[3]
    most = min(queries * indices.shape[2], _MOST_UNION_KEYS if is_symbolic_dim(keys) else keys)
    capacity = ceil_div(min(most, _MOST_UNION_KEYS), _SLOTS_PER_MASK) * _SLOTS_PER_MASK
    return capacity + queries * capacity // 32 + 32


def plan_scratch(
    q: jax.Array, table: KeyTable, indices: jax.Array | None, rows: int, memory_budget: int
) -> jax.ShapeDtypeStruct:
    if indices is None:
        return jax.ShapeDtypeStruct((0, 0), jnp.int32)
    words = min(_tile_words(q, table.positions, indices, rows), memory_budget // 4)
    tiles = max_dim(min_dim(_count_tiles(q, rows), memory_budget // 4 // words), 1)
    return jax.ShapeDtypeStruct((tiles, words), jnp.int32)
