"""Which calls the kernels take in which neighbouring queries share keys. It imports no Triton."""

from typing import Any

import jax

from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays
from jax_dsa.kernels.attention.tiling import tiling_of
from jax_dsa.kernels.common.limits import unfit_vectors
from jax_dsa.kernels.common.toolchain import require_triton

_FEWEST_QUERIES = 16
_LEAST_WAVES = 2  # With fewer tasks, the kernel that splits each query's slots is quicker.
_BUDGET_PER_KEY = 512  # Enough for 64 programs to mark their unions at once.


def windows(**call: Any) -> Arrays:
    require_triton()
    from jax_dsa.kernels.attention import shared_keys

    return shared_keys.over_windows(**call)


def windows_backward(**call: Any) -> Arrays:
    require_triton()
    from jax_dsa.kernels.attention import shared_keys

    return shared_keys.over_windows_backward(**call)


def unions(**call: Any) -> Arrays:
    require_triton()
    from jax_dsa.kernels.attention import shared_keys

    return shared_keys.over_unions(**call)


def unions_backward(**call: Any) -> Arrays:
    require_triton()
    from jax_dsa.kernels.attention import shared_keys

    return shared_keys.over_unions_backward(**call)


def windows_refusal(*, table: KeyTable, **call: Any) -> str | None:
    """bfloat16 or float16, up to 16 heads a group of up to 256 channels, a positive scale, at least
    16 queries for each sequence, and no pages.
    """
    if table.page_table is not None:
        return "it takes no pages"
    return _refusal(keys=table.keys, **call)


def unions_refusal(*, indices: jax.Array, memory_budget: int, **call: Any) -> str | None:
    """bfloat16 or float16, up to 16 heads a group of up to 256 channels, a positive scale, and
    static shapes. At least 16 queries for each sequence, enough in all to fill the GPU twice, and a
    memory budget of 512 bytes for each key of a sequence or a pool.
    """
    if reason := _refusal(**call):
        return reason
    q, keys = call["q"], call["keys"].shape[1]
    if any(map(is_symbolic_dim, (*indices.shape, keys))):
        return f"it takes static shapes, got indices {indices.shape} and {keys} keys"
    tiling = tiling_of("unions", q, call["value_dim"])
    if tiling.query_tiles(q) * tiling.GROUPS < _LEAST_WAVES * multiprocessors():
        return f"{q.shape[0] * q.shape[1]} queries would leave much of the GPU idle"
    if memory_budget < _BUDGET_PER_KEY * keys:
        return f"finding unions among {keys} keys needs a budget of {_BUDGET_PER_KEY * keys} bytes"
    return too_many(slots=32 * indices.shape[2])


def unions_backward_refusal(**call: Any) -> str | None:
    """What the forward route takes, with up to 128 channels."""
    if reason := unions_refusal(**call):
        return reason
    widest = max(call["q"].shape[-1], call["value_dim"])
    return f"it gains little past 128 channels, got {widest}" if widest > 128 else None


def _refusal(
    *, q: jax.Array, keys: jax.Array, value_dim: int, scale: float, **_: Any
) -> str | None:
    if reason := unfit_vectors("q", q):
        return reason
    entries, queries, groups, heads, channels = q.shape
    if is_symbolic_dim(value_dim) or heads > 16 or max(channels, value_dim) > 256:
        return (
            f"it takes 16 heads a group of 256 channels, got {heads} of {channels} and {value_dim}"
        )
    if scale <= 0:
        return f"scale must be positive, got {scale}"
    if not is_symbolic_dim(queries) and queries < _FEWEST_QUERIES:
        return f"it needs {_FEWEST_QUERIES} queries for each sequence to share keys, got {queries}"
    return too_many(rows=entries * queries * groups, keys=keys.shape[1])
