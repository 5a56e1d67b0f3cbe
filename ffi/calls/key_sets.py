"""Sparse MLA over one or two key sets on Hopper. csrc/sm90/attention_key_sets has the format."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._core.chunks import even_size
from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats.key_sets import FoldedSet
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.attention import TILE, forward_results, sinks_operand, unfit_latents
from jax_dsa.ffi.calls.operands import or_empty

FORWARD = "jax_dsa_key_sets_v1"

_SETS = 2
# A call names a format by its place here.
_FORMATS = None, "v3.2", "v3.2_no_rope", "v4", "v4.1", "v4.1_fp4"


def refusal(*, q: jax.Array, sets: Sequence[FoldedSet], value_dim: int, **_: Any) -> str | None:
    """One or two sets of 512 or 576 channels, with `value_dim=512`. They are plain bfloat16 or
    float16, or in any format if `q` is bfloat16.
    """
    if len(sets) > _SETS:
        return f"it takes at most {_SETS} key sets, got {len(sets)}"
    if q.dtype != jnp.bfloat16 and any(each.format for each in sets):
        return f"it decodes latents to bfloat16, and q is {q.dtype}"
    return unfit_latents(q, value_dim) or next(filter(None, map(_too_large, sets)), None)


def windows_refusal(*, table: KeyTable, starts: Any, ends: Any, **call: Any) -> str | None:
    """bfloat16 or float16, 512 or 576 channels with `value_dim=512`, and any number of heads."""
    return refusal(sets=[_as_set(table, starts, ends)], **call)


def forward(
    *, q: jax.Array, sets: Sequence[FoldedSet], sinks: jax.Array | None, scale: float, **_: Any
) -> Arrays:
    load("attention_key_sets", "cuda")
    nothing = FoldedSet(or_empty(None, q.dtype, rank=3), None, None, None, None, None, None)
    first, second = [*sets, nothing][:_SETS]
    out, lse, *_scratch = jax.ffi.ffi_call(FORWARD, forward_results(q, _count_splits(q, sets)))(
        q[:, :, 0],
        sinks_operand(sinks, q.shape[3]),
        *_operands(first),
        *_operands(second),
        scale=np.float32(scale),
        format_0=np.int32(_FORMATS.index(first.format)),
        format_1=np.int32(_FORMATS.index(second.format)),
    )
    return {"out": out.reshape(*q.shape[:-1], out.shape[-1]), "lse": lse.reshape(q.shape[:-1])}


def windows(*, table: KeyTable, starts: Any, ends: Any, **call: Any) -> Arrays:
    return forward(sets=[_as_set(table, starts, ends)], **call)


def _as_set(table: KeyTable, starts: Any, ends: Any) -> FoldedSet:
    return FoldedSet(table.keys[:, :, 0], None, None, table.page_table, None, starts, ends)


def _too_large(keys: FoldedSet) -> str | None:
    stored = keys.values.shape[0] * keys.values.shape[1]
    return too_many(keys=stored, positions=keys.table.positions, slots=keys.most_slots)


def _operands(keys: FoldedSet) -> list[jax.Array]:
    return [
        keys.values,
        or_empty(keys.scales, jnp.uint8, rank=3),
        or_empty(keys.page_table, rank=2),
        or_empty(keys.indices, rank=3),
        or_empty(keys.starts, rank=2),
        or_empty(keys.ends, rank=2),
    ]


def _count_splits(q: jax.Array, sets: Sequence[FoldedSet]) -> Dim:
    """As many as keep the multiprocessors busy, but none that would shorten no task."""
    tasks = q.shape[0] * q.shape[1] * ceil_div(q.shape[3], TILE)
    if is_symbolic_dim(tasks):
        return 1
    most = max(multiprocessors() // tasks, 1)
    tiles = sum(ceil_div(each.most_slots, TILE) for each in sets)
    return most if is_symbolic_dim(tiles) else even_size(tiles, most)
