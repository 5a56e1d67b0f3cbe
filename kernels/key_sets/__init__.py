"""Latent attention over key sets on Triton, and which calls that takes."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_dsa._formats.key_sets import FoldedSet
from jax_dsa._formats.slots import symbolic_slots
from jax_dsa.kernels.attention import unfit_channels
from jax_dsa.kernels.common.limits import unfit_vectors
from jax_dsa.kernels.common.toolchain import require_triton

MOST_SETS = 2


def forward(**call: Any) -> dict[str, jax.Array]:
    require_triton()
    from jax_dsa.kernels.key_sets.one_query import attention

    return attention(**call)


def refusal(*, q: jax.Array, sets: Sequence[FoldedSet], value_dim: int, **_: Any) -> str | None:
    """One or two sets, plain or in any format. bfloat16 or float16, with values of up to 512
    channels and up to 512 more in a key.
    """
    if len(sets) > MOST_SETS:
        return f"it takes at most {MOST_SETS} key sets, got {len(sets)}"
    slots = (symbolic_slots(each.indices) for each in sets if each.indices is not None)
    return (
        unfit_vectors("q", q)
        or next(filter(None, slots), None)
        or unfit_channels(q.shape[-1], value_dim, is_latent=True)
    )
