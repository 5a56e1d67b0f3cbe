"""Inputs, contenders and the answer check for the top-k suites."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import jax_dsa
from benchmarks.arrays import normal, sample_rows, to_numpy
from benchmarks.cases import Jax


@dataclass(frozen=True)
class Request:
    k: int
    order: Literal["index", "score"] = "index"
    index_dtype: str = "int32"
    with_scores: bool = False


@dataclass(frozen=True)
class Expected:
    rows: np.ndarray
    scores: np.ndarray  # Of those rows.
    indices: np.ndarray  # In the requested order.


@functools.cache
def scores_maker(
    rows: int, columns: int, dtype: str, kind: str = "random"
) -> Callable[[], tuple[jax.Array, jax.Array | None]]:
    """Makes (scores, ends). Causal scores come masked, so peers without windows pay nothing."""

    def make() -> tuple[jax.Array, jax.Array | None]:
        scores, ends = normal(0, (rows, columns)), None
        positions = jnp.arange(columns)
        if kind == "causal":
            ends = jax_dsa.causal_ends(positions[-rows:])
            scores = jnp.where(positions < ends[:, None], scores, -jnp.inf)
        elif kind != "random":
            pattern: Any = {
                "ascending": positions,
                "all equal": 1,
                "tie-heavy": jnp.floor(scores) + 8,
            }
            scores = jnp.broadcast_to(pattern[kind], scores.shape)
        return scores.astype(dtype), ends

    return make


def expect(scores: jax.Array, ends: jax.Array | None, request: Request) -> Expected:
    rows = sample_rows(len(scores))
    sampled, winners = to_numpy(scores, rows), []
    for row in sampled:
        candidates = np.flatnonzero(row >= np.partition(row, -request.k)[-request.k])
        best = candidates[np.argsort(-row[candidates], kind="stable")[: request.k]]
        winners.append(best if request.order == "score" else np.sort(best))
    return Expected(rows, sampled, np.stack(winners))


def check_exactly(output: Any, expected: Expected) -> None:
    np.testing.assert_array_equal(_indices(output, expected), expected.indices)


def check_up_to_ties(output: Any, expected: Expected) -> None:
    """For peers: the right scores, in any order, whichever index wins a tie."""
    indices = np.sort(_indices(output, expected))
    assert (indices[:, 0] >= 0).all() and (np.diff(indices) > 0).all(), "missing or repeated index"
    got, wanted = (np.take_along_axis(expected.scores, i, 1) for i in (indices, expected.indices))
    np.testing.assert_array_equal(np.sort(got), np.sort(wanted))


def _indices(output: Any, expected: Expected) -> np.ndarray:
    """The sampled rows of the indices, once any scores beside them have been checked."""
    if not isinstance(output, tuple | list):
        return to_numpy(output, expected.rows)
    scores, indices = (to_numpy(part, expected.rows) for part in output)
    np.testing.assert_array_equal(scores, np.take_along_axis(expected.scores, indices, 1))
    return indices


@functools.cache
def ours(implementation: str, request: Request) -> Jax:
    def select(scores: jax.Array, ends: jax.Array | None) -> Any:
        output = jax_dsa.top_k(
            scores,
            request.k,
            ends=ends,
            order=request.order,
            index_dtype=jnp.dtype(request.index_dtype),
            implementation=implementation,
        )
        return output if request.with_scores else output[1]

    return Jax(
        f"jax_dsa {implementation}",
        select,
        ours=True,
        reference=implementation == "xla",
        x64=request.index_dtype == "int64",
        check=check_exactly,
    )


@functools.cache
def lax_top_k(k: int, with_scores: bool, calls: int) -> Jax:
    def select(scores: jax.Array, ends: jax.Array | None) -> Any:
        output = jax.lax.top_k(scores, k)
        return output if with_scores else output[1]

    return Jax("lax.top_k", select, calls=calls)
