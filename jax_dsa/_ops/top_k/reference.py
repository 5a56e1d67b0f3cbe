"""Exact top-k around `jax.lax.top_k`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_dsa._core.dims import max_dim
from jax_dsa._core.numerics import add_offsets, take_chosen
from jax_dsa._formats.windows import inside

_INT32 = np.iinfo(np.int32)
OUTSIDE = -_INT32.max  # The rank of a column that cannot be chosen.


def top_k(
    *,
    scores: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    offsets: jax.Array | None,
    k: int,
    order: str,
    index_dtype: np.dtype,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Selects from `scores[..., N]`."""
    del wanted  # XLA drops an unused result by itself.
    columns = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    chosen = best_columns(jnp.where(inside(columns, starts, ends), ranks(scores), OUTSIDE), k)
    if order == "index":
        chosen = jnp.sort(chosen.view(jnp.uint32)).view(jnp.int32)  # -1 sorts last.
    # Floats move as integers, so that no platform flushes a denormal or rewrites a NaN.
    fill = _bits(jnp.asarray(-np.inf, scores.dtype))
    values = take_chosen(_bits(scores), chosen, fill).view(scores.dtype)
    return {"scores": values, "indices": add_offsets(chosen.astype(index_dtype), offsets)}


def ranks(scores: jax.Array) -> jax.Array:
    """int32 that order as the scores do: zeros tie, and NaNs tie above `+inf`."""
    bits = _bits(scores)
    infinity = _bits(jnp.asarray(np.inf, scores.dtype)).astype(jnp.int32)
    magnitude = (bits & jnp.iinfo(bits.dtype).max).astype(jnp.int32)
    return jnp.where(magnitude > infinity, infinity + 1, jnp.where(bits < 0, -magnitude, magnitude))


def best_columns(rank: jax.Array, k: int) -> jax.Array:
    """The columns of the `k` highest ranks, best first, and -1 once only `OUTSIDE` is left."""
    lacking = max_dim(rank.shape[-1], k) - rank.shape[-1]
    rank = lax.pad(rank, np.int32(OUTSIDE), [(0, 0, 0)] * (rank.ndim - 1) + [(0, lacking, 0)])

    def as_integers(rank: jax.Array) -> jax.Array:
        return lax.top_k(rank, k)[1]

    def as_floats(rank: jax.Array) -> jax.Array:
        # Only float32 has a fast routine on CPU. It orders by the bits, NaNs and denormals too.
        return lax.top_k(jnp.where(rank < 0, -rank | _INT32.min, rank).view(jnp.float32), k)[1]

    columns = lax.platform_dependent(rank, cpu=as_floats, default=as_integers)
    return jnp.where(take_chosen(rank, columns, OUTSIDE) == OUTSIDE, -1, columns)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32 if x.dtype.itemsize == 4 else jnp.int16)
