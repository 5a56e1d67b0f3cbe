"""The calls of the Hopper MLA handlers. The notes in csrc/sm90/attention_* give their format."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats import exact_sums
from jax_dsa._formats.slots import Arrays, SplitKV, merge_batch, split_kv, symbolic_slots
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.operands import in_channel_order, or_empty

type Call = Mapping[str, Any]

FORWARD = "jax_dsa_sparse_mla_v1"
BACKWARD = "jax_dsa_sparse_mla_backward_v1"
EXACT_BACKWARD = "jax_dsa_exact_mla_backward_v1"

TILE, VALUE_DIM = 64, 512
HEAD_OPERANDS = "d_out", "lse", "kept", "d_common"  # They follow the slots in a backward pass.


def refusal(*, q: jax.Array, indices: jax.Array, value_dim: int, **_: Any) -> str | None:
    """bfloat16 or float16, 512 or 576 channels with `value_dim=512`, and any number of heads."""
    return unfit_latents(q, value_dim) or symbolic_slots(indices)


def unfit_latents(q: jax.Array, value_dim: int) -> str | None:
    heads, channels = q.shape[-2:]
    if channels not in (512, 576) or value_dim != VALUE_DIM:
        return f"kv must have 512 or 576 channels and value_dim=512, got {channels} and {value_dim}"
    if q.dtype.itemsize != 2 or is_symbolic_dim(heads):
        return f"q must be bfloat16 or float16 with static heads, got {jax.typeof(q)}"
    return None


def forward(
    *,
    q: jax.Array,
    keys: jax.Array,
    indices: jax.Array,
    sinks: jax.Array | None,
    scale: float,
    value_dim: int,
    **_: Any,
) -> Arrays:
    entries, queries, _groups, heads, _channels = q.shape
    rows = entries * queries
    kv = _split(indices, keys.shape[1], rows, heads)
    load("attention_forward", "cuda")
    out, lse, *_scratch = jax.ffi.ffi_call(FORWARD, forward_results(q, kv.splits))(
        *_leading_operands(q, keys, kv),
        sinks_operand(sinks, heads),
        scale=np.float32(scale),
    )
    return {"out": out.reshape(*q.shape[:-1], value_dim), "lse": lse.reshape(q.shape[:-1])}


def forward_results(q: jax.Array, splits: int) -> list[jax.ShapeDtypeStruct]:
    """`out` and `lse` by rows, and then split-KV's scratch for both."""
    rows, heads = q.shape[0] * q.shape[1], q.shape[3]
    return [
        jax.ShapeDtypeStruct((count, heads, *vector), dtype)
        for count in (rows, rows * splits if splits > 1 else 0)
        for vector, dtype in (([VALUE_DIM], q.dtype), ([], jnp.dtype(jnp.float32)))
    ]


def backward(**call: Any) -> Arrays:
    if call["deterministic"]:
        return exact_backward(call, scratch_words=0, key_cost=0)
    load("attention_backward", "cuda")
    return inexact_backward(BACKWARD, call)


def inexact_backward(
    target: str, call: Call, *scratch: jax.ShapeDtypeStruct, **attributes: Any
) -> Arrays:
    keys = call["keys"]
    results = call["q"], jax.ShapeDtypeStruct(keys.shape, jnp.float32), *scratch
    d_q, d_keys, *_ = jax.ffi.ffi_call(target, results)(
        *_backward_operands(call), scale=np.float32(call["scale"]), **attributes
    )
    return {"d_q": d_q, "d_keys": in_channel_order(d_keys.astype(keys.dtype))}


def exact_backward(call: Call, scratch_words: int, key_cost: float) -> Arrays:
    """With scratch, the queries may share their keys."""
    load("attention_deterministic", "cuda")
    scratch = jax.ShapeDtypeStruct((scratch_words,), jnp.int32)
    results = call["q"], exact_sums.zeros(call["keys"]), scratch
    d_q, sums, _scratch = jax.ffi.ffi_call(EXACT_BACKWARD, results)(
        *_backward_operands(call),
        exact_sums.rounders(**call)["d_keys"][..., 0],
        scale=np.float32(call["scale"]),
        key_cost=np.float32(key_cost),
    )
    return {"d_q": d_q, "d_keys": exact_sums.totals(sums).astype(d_q.dtype)}


def operands_with_whole_rows(call: Call) -> list[jax.Array]:
    keys = call["keys"]
    whole_rows = split_kv(call["indices"], keys.shape[1], TILE, tasks=1, workers=0)  # None is idle.
    return _leading_operands(call["q"], keys, whole_rows)


def sinks_operand(sinks: jax.Array | None, heads: int) -> jax.Array:
    return jnp.zeros((0, heads), jnp.float32) if sinks is None else _by_row(sinks)


def _backward_operands(call: Call) -> list[jax.Array]:
    return [*operands_with_whole_rows(call), *(_by_row(call[name]) for name in HEAD_OPERANDS)]


def _split(indices: jax.Array, keys: Dim, rows: Dim, heads: int) -> SplitKV:
    def for_tasks_of(task_heads: int) -> SplitKV:
        tasks = rows * ceil_div(heads, task_heads)
        return split_kv(indices, keys, TILE, tasks, multiprocessors())

    kv = for_tasks_of(TILE)
    # Half the heads over twice the slots leave half as much to combine, but take more products.
    # Those are to spare if few heads share each key, or if a split is a single tile.
    if kv.splits % 2 == 0 and (heads <= TILE or kv.indices.shape[1] == TILE):
        return for_tasks_of(TILE // 2)
    return kv


def _leading_operands(q: jax.Array, keys: jax.Array, kv: SplitKV) -> list[jax.Array]:
    return [q[:, :, 0], keys[:, :, 0], kv.indices, or_empty(kv.lengths)]


def _by_row(x: jax.Array) -> jax.Array:
    """`[B, T, 1, H, ...]` as `[B * T, H, ...]`."""
    return merge_batch(x[:, :, 0])
