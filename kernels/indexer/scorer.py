"""Chooses how the kernels score a call. Every way gives the same bits.

Queries that share dense keys take `dense`. So do many queries on paged or FP4 keys, after
`unpack`. The rest, and whatever the unpacked copy cannot stand for, take `stream`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, take
from jax_dsa._core.dims import is_symbolic_dim
from jax_dsa._formats.candidates import count_columns, is_candidate
from jax_dsa._formats.quantized import Quantized
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa.kernels.indexer import can_unpack, has_fp8, is_dense, unpacked_bytes
from jax_dsa.kernels.indexer.dense import dense_scores
from jax_dsa.kernels.indexer.stream import stream_scores
from jax_dsa.kernels.indexer.unpack import split_queries, unpack_keys

_FEW_QUERIES = 4  # So few of them gain nothing from sharing a tile of keys.
_QUERIES_WORTH_UNPACKING = 128


def indexer_scores(
    *, keys: Any, candidates: Any, memory_budget: int, wanted: Any, **rows: Any
) -> dict[str, jax.Array]:
    del wanted
    budget = memory_budget
    if can_unpack(rows["q"], keys):
        budget -= unpacked_bytes(rows["q"])  # They all come in one chunk.
    scores = _scorer(keys, rows | {"candidates": None}, budget, fill_outside=True)[0](None, **rows)
    if candidates:
        positions = jnp.arange(keys.shape[1], dtype=jnp.int32)
        scores = jnp.where(is_candidate(candidates, positions, keys.shape[1]), scores, -jnp.inf)
    return {"scores": scores}


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Its scores are undefined outside the windows, and have the columns of `key_lookup`."""
    score, held = _scorer(keys, rows, budget, fill_outside=False)
    heads, channels = rows["q"].shape[2:]
    row_bytes = 4 * (count_columns(keys, rows["candidates"]) + heads * channels)
    return ChunkScorer(score, row_bytes, budget - held)


def _scorer(
    keys: Any, rows: dict[str, Any], budget: int, fill_outside: bool
) -> tuple[Callable[..., jax.Array], int]:
    """A function that scores chunks of `rows`, and the bytes that it holds on to."""
    q = rows["q"]
    count = q.shape[1]
    are_few = not is_symbolic_dim(count) and count <= _FEW_QUERIES and not fill_outside
    if is_dense(keys, rows["candidates"]) and not (are_few and has_fp8()):
        return partial(_dense, keys, fill_outside), 0
    if (
        can_unpack(q, keys)
        and not rows["candidates"]
        and count >= _QUERIES_WORTH_UNPACKING
        and unpacked_bytes(keys) <= budget // 2
    ):
        copy = unpack_keys(keys, rows["starts"], rows["ends"])
        return partial(_unpacked, keys, copy, fill_outside), unpacked_bytes(keys)
    return partial(_streamed, keys, fill_outside), 0


def _dense(
    keys: Any, fill_outside: bool, entries: Span | None, *, candidates: None = None, **rows: Any
) -> jax.Array:
    return dense_scores(keys, entries, fill_outside=fill_outside, **rows)


def _streamed(keys: Any, fill_outside: bool, entries: Span | None, **rows: Any) -> jax.Array:
    shape = (*rows["q"].shape[:2], keys.shape[1])
    onto = jnp.full(shape, -jnp.inf, jnp.float32) if fill_outside else None
    return stream_scores(keys, entries, onto=onto, **rows)


def _unpacked(
    keys: Any,
    copy: tuple[Quantized, jax.Array],
    fill_outside: bool,
    entries: Span | None,
    *,
    q: Quantized,
    ends: jax.Array | None,
    candidates: None = None,
    **rows: Any,
) -> jax.Array:
    dense_keys, keys_fit = copy
    keys_fit = keys_fit if entries is None else take(keys_fit, entries)
    dense_q, exact_ends, slow_ends = split_queries(q, keys, keys_fit, ends)
    scores = dense_scores(
        dense_keys, entries, q=dense_q, ends=exact_ends, fill_outside=fill_outside, **rows
    )
    return stream_scores(keys, entries, q=q, ends=slow_ends, onto=scores, **rows)
