"""Selections in which neighbouring queries choose much the same keys, or do so only by chance."""

from typing import Literal

import jax
import jax.numpy as jnp

import jax_dsa
from benchmarks.arrays import normal

type Overlap = Literal["drifting", "independent"]


def chosen_keys(overlap: Overlap, queries: int, keys: int, k: int) -> jax.Array:
    """For causal queries at the end of the context. Drifting ones overlap as a real model's do."""
    rows, columns = min(queries, 512), jnp.arange(keys)

    def choose(first: jax.Array) -> jax.Array:
        positions, scores = first + jnp.arange(rows), normal(100 + first, (rows, keys))
        if overlap == "drifting":
            distance = jnp.abs(positions[:, None] - columns)
            scores = normal(9, (keys,)) + 0.7 * scores - jnp.log1p(distance)
        return jax_dsa.top_k(scores, k, ends=positions + 1, order="index")[1]

    return jax.lax.map(choose, jnp.arange(keys - queries, keys, rows)).reshape(queries, k)
