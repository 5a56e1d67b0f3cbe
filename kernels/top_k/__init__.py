"""Top-k on Triton, and which calls it takes."""

from typing import Any

import jax

from jax_dsa._core.routes import too_many
from jax_dsa.kernels.common.toolchain import require_triton

_LARGEST_K = 4096


def top_k(*, scores: jax.Array, **call: Any) -> dict[str, jax.Array]:
    require_triton()
    from jax_dsa.kernels.top_k import select

    return select.top_k(scores=scores, **call)


def refusal(*, k: int, scores: jax.Array | None = None, **_: Any) -> str | None:
    """`k` up to 4096."""
    if k > _LARGEST_K:
        return f"k must be at most {_LARGEST_K}, got {k}"
    if scores is None:  # The indexer makes them later, and has checked their size.
        return None
    return too_many(rows=scores.shape[0] * scores.shape[1], columns=scores.shape[2])
