"""The calls of the Hopper handler of the loss. csrc/sm90/indexer_loss/README.md has the format."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import as_int32, is_symbolic_dim
from jax_dsa._core.routes import too_many
from jax_dsa._formats.slots import Arrays, row_lengths
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.operands import or_empty

_MOST_HEADS = 128


def refusal(*, q: jax.Array, keys: jax.Array, scale: float, **_: Any) -> str | None:
    """Latent attention in bfloat16 or float16: one group of up to 128 heads, 512 or 576 channels
    and a positive scale.
    """
    entries, queries, groups, heads, channels = q.shape
    if q.dtype.itemsize != 2 or is_symbolic_dim(heads) or heads > _MOST_HEADS:
        return f"q must be bfloat16 or float16 with up to 128 heads, got {jax.typeof(q)}"
    if groups != 1 or channels not in (512, 576):
        return f"k must be one group of 512 or 576 channels, got {groups} of {channels}"
    if not scale > 0:
        return f"scale must be positive, got {scale}"
    return too_many(queries=entries * queries, keys=keys.shape[1])


def slot_attention(
    *,
    q: jax.Array,
    keys: jax.Array,
    lse: jax.Array | None,
    indices: jax.Array,
    scale: float,
    **_: Any,
) -> Arrays:
    """It is undefined for the slots that name no key."""
    slots = {
        "indices": indices,
        "ends": row_lengths((indices >= 0) & (indices < as_int32(keys.shape[1]))),
    }
    if lse is None:
        lse = _call(q.shape[:-1], q, keys, scale, **slots)
    return {"attention": _call(indices.shape, q, keys, scale, lse=lse, **slots)}


def window_lse(
    *, q: jax.Array, keys: jax.Array, starts: jax.Array, ends: jax.Array, scale: float, **_: Any
) -> Arrays:
    return {"lse": _call(q.shape[:-1], q, keys, scale, starts=starts, ends=ends)}


def window_attention(
    q: jax.Array, keys: jax.Array, corner: jax.Array, scale: float, **chunk: jax.Array
) -> jax.Array:
    """A `_ops.indexer_loss.dense.Weigh`. Its result is undefined outside the windows."""
    return _call((*chunk["ends"].shape, keys.shape[1]), q, keys, scale, corner=corner, **chunk)


def _call(
    shape: tuple[Any, ...], q: jax.Array, keys: jax.Array, scale: float, **given: jax.Array
) -> jax.Array:
    load("indexer_loss", "cuda")
    return jax.ffi.ffi_call("jax_dsa_loss_target_v1", jax.ShapeDtypeStruct(shape, jnp.float32))(
        q[:, :, 0],
        keys[:, :, 0],
        *(or_empty(given.get(name)) for name in ("corner", "indices", "starts", "ends")),
        or_empty(given.get("lse"), jnp.float32),
        scale=np.float32(scale),
    )
