"""The call of the native sparse MLA handler. docs/attention.md gives its format."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._dims import ceil_div, is_symbolic_dim
from jax_dsa._errors import Unsupported
from jax_dsa._slots import merge_batch, split_rows

TARGET = "jax_dsa_sparse_mla_v1"

_TILE = 64
_MULTIPROCESSORS = 132


def check_supported(q: jax.Array, values: jax.Array | None, value_dim: int) -> None:
    heads, channels = q.shape[-2:]
    if values is not None or channels not in (512, 576) or value_dim != 512:
        raise Unsupported(
            f"kv must have 512 or 576 channels and value_dim=512, got {channels} and {value_dim}"
        )
    if q.dtype.itemsize != 2 or is_symbolic_dim(heads):
        raise Unsupported(f"q must be bfloat16 or float16 with static heads, got {jax.typeof(q)}")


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
) -> dict[str, jax.Array]:
    check_supported(q, values, value_dim)
    entries, queries, _groups, heads, _channels = q.shape
    rows = entries * queries
    split = split_rows(
        indices, keys.shape[1], _TILE, rows * ceil_div(heads, _TILE), _MULTIPROCESSORS
    )
    results = [
        jax.ShapeDtypeStruct(shape, dtype)
        for count in (rows, rows * split.parts if split.parts > 1 else 0)
        for shape, dtype in (((count, heads, value_dim), q.dtype), ((count, heads), jnp.float32))
    ]
    out, lse, *_scratch = jax.ffi.ffi_call(TARGET, results)(
        q[:, :, 0],
        keys[:, :, 0],
        split.indices,
        jnp.zeros(0, jnp.int32) if split.lengths is None else split.lengths,
        jnp.zeros((0, heads), jnp.float32) if sinks is None else merge_batch(sinks[:, :, 0]),
        scale=np.float32(scale),
    )
    return {"out": out.reshape(*q.shape[:-1], value_dim), "lse": lse.reshape(q.shape[:-1])}
