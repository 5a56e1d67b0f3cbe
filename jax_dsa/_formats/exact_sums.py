"""Sums of the keys' gradients that come out the same in any order.

Each key has a *rounder*. In float32, `(x + rounder) - rounder` is a whole number of some unit, and
that unit is so large that no sum for the key needs more than float64's 53 bits. Additions in
float64 then never round, so their order cannot matter. NaN and infinity spread as they always do.
The CUDA kernels count the units in integers, and give the same kind of sums.

JAX may have float64 turned off, so an array of sums is typed as twice as many float32 channels.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, chunk_sizes, for_each_span, take
from jax_dsa._formats.slots import Arrays

_EXPONENT_BITS = 0x7F80_0000
# For a bound below 2^e, this times 2^(e - 1) gives a unit of 2^(e - 52), with one bit to spare.
_ROUNDER_PER_BOUND = 1.5 * 2.0**-27


def zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros((*like.shape[:-1], 2 * like.shape[-1]), jnp.float32)


def totals(sums: jax.Array) -> jax.Array:
    words = sums.view(jnp.uint32)  # A bitcast between widths would not take symbolic shapes.
    with jax.enable_x64():
        low, high = words[..., 0::2].astype(jnp.uint64), words[..., 1::2].astype(jnp.uint64)
        return lax.bitcast_convert_type(low | high << 32, jnp.float64).astype(jnp.float32)


def rounders(
    *,
    q: jax.Array,
    keys: jax.Array,
    values: jax.Array | None,
    indices: jax.Array,
    d_out: jax.Array,
    d_common: jax.Array,
    scale: float,
    memory_budget: int,
    **_: Any,
) -> Arrays:
    """`[B, N, G]` for `d_keys` and any `d_values`. A key's depends only on those who name it."""
    d_out = lax.optimization_barrier(d_out)  # XLA would take many seconds to fold a constant one.
    largest_value = _sizes(keys if values is None else values).max((2, 3))
    largest_q, d_sizes = abs(scale) * _sizes(q).max(-1), _sizes(d_out)
    # What a query adds at most, which is when all its heads give one key all their weight.
    per_head = largest_q * d_sizes.sum(-1), largest_q * _sizes(d_common), d_sizes.max(-1)
    per_query = [x.sum(-1).max(-1)[..., None] for x in per_head]

    def visit(carry: tuple[jax.Array, Arrays], entries: Span, queries: Span) -> Any:
        chosen, (slope, base, to_value) = take((indices, per_query), entries, queries)
        places = entries.positions[:, None, None], chosen
        options: Any = {"mode": "drop", "wrap_negative_indices": False}
        to_key = slope * largest_value.at[places].get(mode="clip") + base
        added = {"d_keys": to_key + to_value * (values is None), "d_values": to_value}
        return carry[0].at[places].add(1, **options), {
            # As integers, positive floats keep their order and have an atomic maximum.
            name: most.at[places].max(jnp.nan_to_num(added[name]).view(jnp.int32), **options)
            for name, most in carry[1].items()
        }

    nothing = jnp.zeros(keys.shape[:2], jnp.int32)
    start = (
        nothing,
        dict.fromkeys(["d_keys"] if values is None else ["d_keys", "d_values"], nothing),
    )
    sizes = chunk_sizes(indices.shape[0], indices.shape[1], 32 * indices.shape[2], memory_budget)
    counts, most = for_each_span(indices.shape[:2], sizes, visit, start)
    bounds = {name: x.view(jnp.float32) * counts.astype(jnp.float32) for name, x in most.items()}
    return {name: _rounder(x)[..., None].repeat(keys.shape[2], -1) for name, x in bounds.items()}


def _sizes(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), abs(x), 0).astype(jnp.float32)


def _rounder(bound: jax.Array) -> jax.Array:
    power_of_two = jnp.nan_to_num(bound).view(jnp.int32) & _EXPONENT_BITS
    return power_of_two.view(jnp.float32) * _ROUNDER_PER_BOUND
