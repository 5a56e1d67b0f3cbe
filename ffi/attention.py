"""The calls of the native sparse MLA handlers. docs/native-attention.md gives their format."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._errors import Unsupported
from jax_dsa._gpu import multiprocessors
from jax_dsa._slots import Arrays, Split, merge_batch, split_rows
from jax_dsa._xla.attention import head_terms
from jax_dsa.ffi import load

FORWARD = "jax_dsa_sparse_mla_v1"
BACKWARD = "jax_dsa_sparse_mla_backward_v1"

_TILE = 64


def attention(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    sinks: jax.Array | None,
    scale: float,
    value_dim: int,
    **_: Any,
) -> Arrays:
    _check_call(q, values, value_dim)
    entries, queries, _groups, heads, _channels = q.shape
    rows = entries * queries
    split = _split(indices, keys.shape[1], rows, heads)
    load("sparse_mla", "cuda")
    scratch_rows = rows * split.parts if split.parts > 1 else 0
    results = (
        jax.ShapeDtypeStruct((rows, heads, value_dim), q.dtype),
        jax.ShapeDtypeStruct((rows, heads), jnp.float32),
        jax.ShapeDtypeStruct((scratch_rows, heads, value_dim), q.dtype),
        jax.ShapeDtypeStruct((scratch_rows, heads), jnp.float32),
    )
    out, lse, _split_out, _split_lse = jax.ffi.ffi_call(FORWARD, results)(
        *_leading_operands(q, keys, split),
        jnp.zeros((0, heads), jnp.float32) if sinks is None else _by_row(sinks),
        scale=np.float32(scale),
    )
    return {"out": out.reshape(*q.shape[:-1], value_dim), "lse": lse.reshape(q.shape[:-1])}


def attention_backward(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    sinks: jax.Array | None,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array,
    scale: float,
    value_dim: int,
    deterministic: bool,
    **_: Any,
) -> Arrays:
    _check_call(q, values, value_dim)
    if deterministic:
        raise Unsupported("it adds to the keys in no fixed order, so it is not deterministic")
    whole_rows = split_rows(indices, keys.shape[1], _TILE, tasks=1, workers=0)  # None is idle.
    load("sparse_mla_backward", "cuda")
    kept, d_common, d_sinks = head_terms(sinks, out, lse, d_out, d_lse)
    results = jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct(keys.shape, jnp.float32)
    d_q, d_keys = jax.ffi.ffi_call(BACKWARD, results)(
        *_leading_operands(q, keys, whole_rows),
        _by_row(d_out),
        _by_row(lse),
        _by_row(kept),
        _by_row(d_common),
        scale=np.float32(scale),
    )
    # The kernel leaves channel 8a + 2b + c of every 16 at 4b + 2a + c.
    d_keys = d_keys.astype(keys.dtype).reshape(*keys.shape[:2], keys.shape[3] // 16, 4, 2, 2)
    return {"d_q": d_q, "d_keys": d_keys.swapaxes(3, 4).reshape(keys.shape), "d_sinks": d_sinks}


def _check_call(q: jax.Array, values: jax.Array | None, value_dim: int) -> None:
    heads, channels = q.shape[-2:]
    if values is not None or channels not in (512, 576) or value_dim != 512:
        raise Unsupported(
            f"kv must have 512 or 576 channels and value_dim=512, got {channels} and {value_dim}"
        )
    if q.dtype.itemsize != 2 or is_symbolic_dim(heads):
        raise Unsupported(f"q must be bfloat16 or float16 with static heads, got {jax.typeof(q)}")


def _split(indices: jax.Array, keys: Dim, rows: Dim, heads: int) -> Split:
    def for_tasks_of(task_heads: int) -> Split:
        tasks = rows * ceil_div(heads, task_heads)
        return split_rows(indices, keys, _TILE, tasks, multiprocessors())

    split = for_tasks_of(_TILE)
    # Half the heads over twice the slots leave half as much to merge, but take more products.
    # Those are to spare if few heads share each key, or if a part is a single tile.
    if split.parts % 2 == 0 and (heads <= _TILE or split.indices.shape[1] == _TILE):
        return for_tasks_of(_TILE // 2)
    return split


def _leading_operands(q: jax.Array, keys: jax.Array, split: Split) -> list[jax.Array]:
    lengths = jnp.zeros(0, jnp.int32) if split.lengths is None else split.lengths
    return [q[:, :, 0], keys[:, :, 0], split.indices, lengths]


def _by_row(x: jax.Array) -> jax.Array:
    """`[B, T, 1, H, ...]` as `[B * T, H, ...]`."""
    return merge_batch(x[:, :, 0])
