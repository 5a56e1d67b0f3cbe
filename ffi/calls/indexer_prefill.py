"""The calls of the Hopper prefill handlers. csrc/sm90/indexer_prefill/README.md has the format."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, take
from jax_dsa._core.dims import ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats.pages import PagedKeys, stored
from jax_dsa._formats.quantized import Quantized, is_fp4
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.operands import or_empty

_CHANNELS = 128
_TASK_COLUMNS = 256  # A task takes as many queries as fill these with their heads.
_LARGEST_K = {64: 2048, 32: 512}  # By heads: what shared memory holds for a task's queries.
_FEW_QUERIES = 4
_LEAST_BUSY_SHARE = 0.8


def refusal(*, q: Any, keys: Any, candidates: Any, **_: Any) -> str | None:
    """FP8 with 32 or 64 heads of 128 channels, on dense keys or pages of a power of two from 64,
    and no candidates.
    """
    vectors, (entries, rows, heads, channels) = stored(keys), q.shape
    if not all(isinstance(x, Quantized) and not is_fp4(x) for x in (q, vectors)) or candidates:
        return "it takes FP8 queries and keys, and no candidates"
    if heads not in _LARGEST_K or channels != _CHANNELS:
        return f"q must have 32 or 64 heads of 128 channels, got {heads} of {channels}"
    groups, group_size, _channels = vectors.shape
    if vectors is not keys and (
        is_symbolic_dim(group_size) or group_size < 64 or group_size.bit_count() != 1
    ):
        return f"the page size must be a power of two from 64, got {group_size}"
    return too_many(queries=entries * rows, keys=groups * group_size, positions=keys.shape[1])


def few_queries(*, q: Any, **_: Any) -> str | None:
    """More than 4 queries for each sequence."""
    if not is_symbolic_dim(q.shape[1]) and q.shape[1] <= _FEW_QUERIES:
        return f"it needs more than {_FEW_QUERIES} queries to fill its tiles, got {q.shape[1]}"
    return None


def fusing_refusal(q: Any, k: int) -> str | None:
    """What `best_keys` needs beyond `refusal`: room for the winners, and work for the whole GPU."""
    entries, rows, heads, _ = q.shape
    if any(map(is_symbolic_dim, q.shape)):
        return f"q must have a static shape, got {q.shape}"
    if heads not in _LARGEST_K:
        return f"q must have 32 or 64 heads, got {heads}"
    if k > _LARGEST_K[heads]:
        return f"with {heads} heads, shared memory holds k up to {_LARGEST_K[heads]}, got {k}"
    queries = _TASK_COLUMNS // heads
    waves = ceil_div(entries * ceil_div(rows, queries), multiprocessors())
    if entries * rows < _LEAST_BUSY_SHARE * waves * multiprocessors() * queries:
        return f"{entries * rows} queries would leave much of the GPU idle"
    return None


def scores(*, keys: Any, memory_budget: int, wanted: Any, **rows: Any) -> dict[str, jax.Array]:
    del memory_budget, wanted  # It needs no temporary memory, and has one result.
    return {"scores": _score(keys, True, None, **rows)}


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Its scores are undefined outside the windows."""
    row_bytes = 4 * keys.shape[1] + 2 * rows["q"].shape[2] * _CHANNELS
    return ChunkScorer(partial(_score, keys, False), row_bytes, budget)


def best_keys(
    *,
    keys: Any,
    k: int,
    offsets: jax.Array | None,
    wanted: frozenset[str],
    onto: dict[str, jax.Array] | None = None,
    **rows: Any,
) -> dict[str, jax.Array]:
    """Scores and selects in one kernel, in index order. `wanted` must hold the indices.

    With `onto`, which holds earlier results, the rows whose windows are empty keep those.
    """
    load("indexer_prefill", "cuda")
    shape = (*rows["q"].shape[:2], k)
    types = (
        jax.ShapeDtypeStruct(shape if "scores" in wanted else (0,), jnp.float32),
        jax.ShapeDtypeStruct(shape, jnp.int32),
    )
    earlier_scores, earlier_indices = earlier = [(onto or {}).get(x) for x in ("scores", "indices")]
    operands = [
        *_leading_operands(keys, **rows),
        or_empty(offsets),
        or_empty(earlier_scores, jnp.float32),
        or_empty(earlier_indices),
    ]
    first_earlier = len(operands) - len(earlier)
    aliases = {first_earlier + i: i for i, x in enumerate(earlier) if x is not None}
    best, indices = jax.ffi.ffi_call(
        "jax_dsa_indexer_top_k_v1", types, input_output_aliases=aliases
    )(*operands)
    return {"scores": best, "indices": indices}


def _score(
    keys: Any, fill_outside: bool, entries: Span | None, *, candidates: None, **rows: Any
) -> jax.Array:
    load("indexer_prefill", "cuda")
    first_entry = None
    if entries is not None and isinstance(keys, PagedKeys):
        keys = PagedKeys(keys.pool, take(keys.page_table, entries))
    elif entries is not None and entries.size != keys.shape[0]:
        first_entry = entries.start
    result = jax.ShapeDtypeStruct((*rows["q"].shape[:2], keys.shape[1]), jnp.float32)
    return jax.ffi.ffi_call("jax_dsa_indexer_scores_v1", result)(
        *_leading_operands(keys, **rows), or_empty(first_entry), fill_outside=fill_outside
    )


def _leading_operands(
    keys: Any, *, q: Quantized, weights: jax.Array, starts: Any, ends: Any
) -> list[jax.Array]:
    vectors, page_table = stored(keys), getattr(keys, "page_table", None)
    return [
        q.values,
        q.scales,
        weights.astype(jnp.float32),
        vectors.values,
        vectors.scales,
        or_empty(page_table),
        or_empty(starts),
        or_empty(ends),
    ]
