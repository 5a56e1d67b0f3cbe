"""The calls of the Hopper MLA handlers. The notes in csrc/sm90/attention_* give their format."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats.slots import Arrays, SplitKV, merge_batch, split_kv, symbolic_slots
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.operands import or_empty

FORWARD = "jax_dsa_sparse_mla_v1"
BACKWARD = "jax_dsa_sparse_mla_backward_v1"

TILE = 64


def forward_refusal(*, q: jax.Array, indices: jax.Array, value_dim: int, **_: Any) -> str | None:
    """bfloat16 or float16, 512 or 576 channels with `value_dim=512`, and any number of heads."""
    heads, channels = q.shape[-2:]
    if channels not in (512, 576) or value_dim != 512:
        return f"kv must have 512 or 576 channels and value_dim=512, got {channels} and {value_dim}"
    if q.dtype.itemsize != 2 or is_symbolic_dim(heads):
        return f"q must be bfloat16 or float16 with static heads, got {jax.typeof(q)}"
    return symbolic_slots(indices)


def backward_refusal(*, deterministic: bool, **call: Any) -> str | None:
    """What the forward route takes, unless `deterministic=True`."""
    if deterministic:
        return "it adds to the keys in no fixed order, so it is not deterministic"
    return forward_refusal(**call)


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
    scratch_rows = rows * kv.splits if kv.splits > 1 else 0
    results = (
        jax.ShapeDtypeStruct((rows, heads, value_dim), q.dtype),
        jax.ShapeDtypeStruct((rows, heads), jnp.float32),
        jax.ShapeDtypeStruct((scratch_rows, heads, value_dim), q.dtype),
        jax.ShapeDtypeStruct((scratch_rows, heads), jnp.float32),
    )
    out, lse, _split_out, _split_lse = jax.ffi.ffi_call(FORWARD, results)(
        *_leading_operands(q, keys, kv),
        jnp.zeros((0, heads), jnp.float32) if sinks is None else _by_row(sinks),
        scale=np.float32(scale),
    )
    return {"out": out.reshape(*q.shape[:-1], value_dim), "lse": lse.reshape(q.shape[:-1])}


def backward(
    *,
    q: jax.Array,
    keys: jax.Array,
    indices: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    kept: jax.Array,
    d_common: jax.Array,
    scale: float,
    **_: Any,
) -> Arrays:
    whole_rows = split_kv(indices, keys.shape[1], TILE, tasks=1, workers=0)  # None is idle.
    load("attention_backward", "cuda")
    results = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct(keys.shape, jnp.float32)
    d_q, d_keys = jax.ffi.ffi_call(BACKWARD, results)(
        *_leading_operands(q, keys, whole_rows),
        _by_row(d_out),
        _by_row(lse),
        _by_row(kept),
        _by_row(d_common),
        scale=np.float32(scale),
    )
    return {"d_q": d_q, "d_keys": in_channel_order(d_keys.astype(keys.dtype))}


def in_channel_order(d_keys: jax.Array) -> jax.Array:
    """The kernel leaves channel 8a + 2b + c of every 16 at 4b + 2a + c."""
    parts = d_keys.reshape(*d_keys.shape[:2], d_keys.shape[3] // 16, 4, 2, 2)
    return parts.swapaxes(3, 4).reshape(d_keys.shape)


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
