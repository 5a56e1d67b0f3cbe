"""Selections in which neighbouring queries choose much the same keys, or do so only by chance."""

from typing import Literal

import jax
import jax.numpy as jnp

import jax_dsa
from benchmarks.arrays import normal

type Overlap = Literal["drifting", "independent"]


BLOCK_SIZE = 8


def chosen_keys(overlap: Overlap, queries: int, keys: int, k: int) -> jax.Array:
    """For causal queries at the end of the context. Drifting ones overlap as a real model's do."""
    return _choose(overlap, queries, keys, k, 1)


def chosen_blocks(overlap: Overlap, queries: int, keys: int, count: int) -> jax.Array:
    """The blocks whose best keys score highest, by the same scores."""
    return _choose(overlap, queries, keys, count, BLOCK_SIZE)


def _choose(overlap: Overlap, queries: int, keys: int, count: int, size: int) -> jax.Array:
    rows, columns = min(queries, 512), jnp.arange(keys)

    def choose(first: jax.Array) -> jax.Array:
        positions, scores = first + jnp.arange(rows), normal(100 + first, (rows, keys))
        if overlap == "drifting":
            distance = jnp.abs(positions[:, None] - columns)
            scores = normal(9, (keys,)) + 0.7 * scores - jnp.log1p(distance)
        best = scores.reshape(rows, -1, size).max(-1)
        return jax_dsa.top_k(best, count, ends=positions // size + 1, order="index")[1]

    return jax.lax.map(choose, jnp.arange(keys - queries, keys, rows)).reshape(queries, count)
