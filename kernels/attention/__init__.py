"""Attention on Triton, for one query at a time, and which calls that takes.

The backward pass is in `matmuls`. `sharing` has the routes on which queries share their keys.
"""

from typing import Any

import jax

from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa._formats.slots import symbolic_slots
from jax_dsa.kernels.common.limits import tile_size, unfit_vectors
from jax_dsa.kernels.common.toolchain import require_triton

WIDEST = 1024  # The channels of a key and its value together, each padded to a power of two.


def forward(**call: Any) -> dict[str, jax.Array]:
    require_triton()
    from jax_dsa.kernels.attention.one_query import attention

    return attention(**call)


def forward_refusal(
    *, q: jax.Array, values: jax.Array | None, value_dim: int, **call: Any
) -> str | None:
    """bfloat16 or float16, with values of up to 512 channels and up to 512 more in a key."""
    reason = backward_refusal(q=q, value_dim=value_dim, **call)
    return reason or unfit_channels(q.shape[-1], value_dim, is_latent=values is None)


def unfit_channels(channels: int, value_dim: int, is_latent: bool) -> str | None:
    value_tile, key_tile = channel_tiles(channels, value_dim, is_latent)
    if value_tile + key_tile > WIDEST or value_tile > WIDEST // 2:
        return (
            f"it takes {WIDEST // 2} channels in a value and as many more in a key, "
            f"got {value_dim} and {channels}"
        )
    return None


def backward_refusal(*, q: jax.Array, indices: jax.Array, value_dim: int, **_: Any) -> str | None:
    """bfloat16 or float16."""
    if is_symbolic_dim(value_dim):
        return f"the values must have static channels, got {value_dim}"
    return unfit_vectors("q", q) or symbolic_slots(indices)


def channel_tiles(channels: int, value_dim: int, is_latent: bool) -> tuple[int, int]:
    """A latent is read once: as a value tile, which is scored too, and a tile of what is left."""
    value_tile = tile_size(value_dim, 2 * WIDEST)
    left = channels - value_tile if is_latent else channels
    return value_tile, tile_size(left, 2 * WIDEST) if left > 0 else 0
