"""Which calls the Triton kernels of the indexer's loss take."""

from typing import Any

import jax

from jax_dsa._formats.slots import Arrays, symbolic_slots
from jax_dsa.kernels.common.limits import unfit_vectors
from jax_dsa.kernels.common.toolchain import require_triton


def window_lse(*, memory_budget: int, wanted: frozenset[str], **call: Any) -> Arrays:
    del memory_budget, wanted  # It needs no temporary memory, and has one result.
    require_triton()
    from jax_dsa.kernels.indexer_loss import windows

    return {"lse": windows.lse_of_heads(**call)}


def window_attention(*arguments: Any, **chunk: Any) -> jax.Array:
    from jax_dsa.kernels.indexer_loss import windows

    return windows.attention_of_keys(*arguments, **chunk)


def refusal(*, q: jax.Array, **call: Any) -> str | None:
    """Attention in bfloat16 or float16."""
    return unfit_vectors("q", q) or _unfit_slots(**call)


def unfit_indexer(*, index_q: jax.Array, **call: Any) -> str | None:
    """An indexer of up to 128 heads by 256 channels, in bfloat16 or float16."""
    if reason := unfit_vectors("index_q", index_q) or _unfit_slots(**call):
        return reason
    heads, channels = index_q.shape[-2:]
    if heads > 128 or channels > 256:
        return f"it takes an indexer of 128 heads by 256 channels, got {heads} by {channels}"
    return None


def _unfit_slots(*, indices: jax.Array | None = None, **_: Any) -> str | None:
    return None if indices is None else symbolic_slots(indices)
