"""Latent attention's expanded form on Hopper.

csrc/sm90/attention_expanded/README.md has the formats of the calls.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa._core.routes import too_many
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls import grouped
from jax_dsa.ffi.calls.operands import in_channel_order, or_empty

FORWARD = "jax_dsa_expanded_mla_v1"
BACKWARD = "jax_dsa_expanded_mla_backward_v1"

WIDTHS = (128, 64, 128), (192, 64, 256)  # Of a key's fixed and rotary channels, and of a value.
_ROWS = 128


def refusal(
    *, q: Any, latents: Any, up: Any, indices: Any, value_dim: int, scale: float, **call: Any
) -> str | None:
    """bfloat16 or float16, the heads of DeepSeek-V3.2 or GLM-5, and a positive scale. With indices,
    enough queries to fill the GPU, a memory budget for their unions, and up to 2^20 keys.
    """
    entries, queries, heads, _channels = q.shape
    widths = up.shape[-1] - value_dim, latents.shape[-1] - up.shape[1], value_dim
    if q.dtype.itemsize != 2 or is_symbolic_dim(heads) or heads > grouped.MOST_GROUPS:
        return f"q must be bfloat16 or float16 with under 2**16 heads, got {jax.typeof(q)}"
    if widths not in WIDTHS:
        return f"a head's fixed, rotary and value channels must be one of {WIDTHS}, got {widths}"
    if not np.float32(scale) > 0:
        return f"scale must be positive, got {scale}"
    if reason := too_many(rows=entries * queries * heads, keys=latents.shape[1]):
        return reason
    if indices is None:
        return None
    groups = jax.eval_shape(_in_groups, q)
    return grouped.plan_refusal(groups, latents.shape[1], indices, call["memory_budget"])


def forward(*, value_dim: int, **call: Any) -> Arrays:
    q = call["q"]
    like = jax.ShapeDtypeStruct((*q.shape[:-1], value_dim), q.dtype)
    out, lse = _call(FORWARD, [], [like, jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)], **call)
    return {"out": out, "lse": lse}


def backward(*, d_out: jax.Array, shift: jax.Array, bias: jax.Array, **call: Any) -> Arrays:
    """`d_q` ends with the gradient of `q_tails`."""
    q = call["q"]
    sums = [jax.ShapeDtypeStruct(call[name].shape, jnp.float32) for name in ("table", "key_tails")]
    d_q, *totals = _call(BACKWARD, [d_out, shift, bias], [q, *sums], **call)
    d_table, d_key_tails = (in_channel_order(x.astype(q.dtype)) for x in totals)
    return {"d_q": d_q, "d_table": d_table, "d_key_tails": d_key_tails}


def _call(
    target: str, operands: list[jax.Array], results: list[Any], **call: Any
) -> list[jax.Array]:
    load("attention_expanded", "cuda")
    q, table, indices = _in_groups(call["q"]), KeyTable(call["table"], None), call["indices"]
    scratch = grouped.plan_scratch(q, table, indices, _ROWS, call["memory_budget"])
    *outputs, _scratch = jax.ffi.ffi_call(target, [*results, scratch])(
        q,
        *(call[name] for name in ("table", "q_tails", "key_tails")),
        or_empty(indices, rank=3),
        *(or_empty(call[name]) for name in ("starts", "ends")),
        *operands,
        scale=np.float32(call["scale"]),
    )
    return outputs


def _in_groups(q: jax.Array) -> jax.Array:
    return q[:, :, :, None]
