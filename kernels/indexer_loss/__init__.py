"""Which calls the Triton kernels of the sparse loss take. They are in `matmuls`."""

from typing import Any

import jax

from jax_dsa._formats.slots import symbolic_slots
from jax_dsa.kernels.common.limits import unfit_vectors


def refusal(*, q: jax.Array, **call: Any) -> str | None:
    """bfloat16 or float16, for an indexer of up to 128 heads by 256 channels."""
    return unfit_vectors("q", q) or backward_refusal(**call)


def backward_refusal(*, index_q: jax.Array, indices: jax.Array, **_: Any) -> str | None:
    """An indexer of up to 128 heads by 256 channels, in bfloat16 or float16."""
    if reason := unfit_vectors("index_q", index_q) or symbolic_slots(indices):
        return reason
    heads, channels = index_q.shape[-2:]
    if heads > 128 or channels > 256:
        return f"it takes an indexer of 128 heads by 256 channels, got {heads} by {channels}"
    return None
