"""Guesses on the device, from a few rows, whether neighbouring queries choose the same keys."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_dsa._formats.slots import merge_batch
from jax_dsa.kernels.attention.tiling import Tiling

_SAMPLED_ROWS, _SAMPLED_SLOTS = 32, 128
# By a tile's rows: what a key of its union costs, beside a key of one query alone. It is measured
# on Hopper, and includes finding the union.
_KEY_COST = {64: 2.3, 128: 2.9}


def sharing_pays(indices: jax.Array, keys: int, tiling: Tiling) -> jax.Array:
    """A wrong guess costs only time. A repeated key rules sharing out, as unions cannot count."""
    rows = merge_batch(indices)
    sample = np.linspace(0, len(rows) - 1, _SAMPLED_ROWS, dtype=np.int32)
    neighbours = np.maximum(sample - tiling.QUERIES // 2, 0)
    chosen = rows[sample, :: -(-rows.shape[1] // _SAMPLED_SLOTS)]
    is_key = (chosen >= 0) & (chosen < keys)

    def matches(others: jax.Array) -> jax.Array:
        return jnp.where(is_key, (chosen[:, :, None] == others[:, None]).sum(-1), 0)

    common = (matches(rows[neighbours]) > 0).sum() / jnp.maximum(is_key.sum(), 1)
    # The size of the union over that of a row, if each further query were independent.
    growth = jnp.cumprod(jnp.full(tiling.QUERIES - 1, 1 - common)).sum() + 1
    cost = _KEY_COST[max(tiling.QUERIES * tiling.PADDED_HEADS, 64)]
    return (cost * growth < tiling.QUERIES) & (matches(rows[sample]) <= 1).all()
