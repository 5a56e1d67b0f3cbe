"""The calls of the Hopper indexer's handlers. docs/native-indexer.md gives their format."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._chunks import Span, take
from jax_dsa._dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._errors import Unsupported
from jax_dsa._gpu import multiprocessors
from jax_dsa._pages import PagedKeys, stored
from jax_dsa._quantize import Quantized, is_fp4
from jax_dsa._xla.indexer import ChunkScorer
from jax_dsa.ffi import load

_CHANNELS = 128
_TASK_COLUMNS = 256  # A task takes as many queries as fill these with their heads.
_LARGEST_K = {64: 2048, 32: 512}  # By heads: what shared memory holds for a task's queries.
_LARGEST_SIZE = 2**30
_LEAST_BUSY_SHARE = 0.8


def indexer_scores(*, keys: Any, memory_budget: int, wanted: Any, **rows: Any) -> dict[str, Any]:
    del memory_budget, wanted  # It needs no temporary memory, and has one result.
    _check_call(rows["q"], keys, rows["candidates"])
    return {"scores": _score(keys, True, None, **rows)}


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Its scores are undefined outside the windows."""
    q = rows["q"]
    _check_call(q, keys, rows["candidates"])
    if is_decode(q):
        raise Unsupported("a decode step has too few queries to fill its tiles")
    row_bytes = 4 * keys.shape[1] + 2 * q.shape[2] * _CHANNELS
    return ChunkScorer(partial(_score, keys, False), row_bytes, budget)


def is_decode(q: Any) -> bool:
    return not is_symbolic_dim(q.shape[1]) and q.shape[1] <= 4


def check_fusing(q_shape: tuple[Dim, ...], k: int) -> None:
    """Raises unless `best_keys` takes these queries, and they keep the whole GPU busy."""
    entries, rows, heads, _ = q_shape
    if any(map(is_symbolic_dim, q_shape)) or k > _LARGEST_K.get(heads, 0):
        raise Unsupported(f"fusing takes static shapes, and by heads k up to {_LARGEST_K}")
    queries = _TASK_COLUMNS // heads
    rounds = ceil_div(entries * ceil_div(rows, queries), multiprocessors())
    if entries * rows < _LEAST_BUSY_SHARE * rounds * multiprocessors() * queries:
        raise Unsupported("fusing would leave much of the GPU idle")


def best_keys(
    *,
    keys: Any,
    k: int,
    offsets: jax.Array | None,
    wanted: frozenset[str],
    onto: dict[str, jax.Array] | None = None,
    candidates: Any = None,
    **rows: Any,
) -> dict[str, jax.Array]:
    """Scores and selects in one kernel, in index order. `wanted` must hold the indices.

    With `onto`, which holds earlier results, the rows whose windows are empty keep those.
    """
    _check_call(rows["q"], keys, candidates)
    shape = (*rows["q"].shape[:2], k)
    types = (
        jax.ShapeDtypeStruct(shape if "scores" in wanted else (0,), jnp.float32),
        jax.ShapeDtypeStruct(shape, jnp.int32),
    )
    earlier_scores, earlier_indices = earlier = [(onto or {}).get(x) for x in ("scores", "indices")]
    operands = [
        *_leading_operands(keys, **rows),
        _or_empty(offsets),
        _or_empty(earlier_scores, jnp.float32),
        _or_empty(earlier_indices),
    ]
    first_earlier = len(operands) - len(earlier)
    aliases = {first_earlier + i: i for i, x in enumerate(earlier) if x is not None}
    scores, indices = jax.ffi.ffi_call(
        "jax_dsa_indexer_top_k_v1", types, input_output_aliases=aliases
    )(*operands)
    return {"scores": scores, "indices": indices}


def _check_call(q: Any, keys: Any, candidates: Any) -> None:
    """Raises unless the kernel takes the call. Only then is it worth building."""
    vectors, (entries, rows, heads, channels) = stored(keys), q.shape
    if not all(isinstance(x, Quantized) and not is_fp4(x) for x in (q, vectors)) or candidates:
        raise Unsupported("it takes FP8 queries and keys, and no candidates")
    if heads not in _LARGEST_K or channels != _CHANNELS:
        raise Unsupported(f"q must have 32 or 64 heads of 128 channels, got {heads} of {channels}")
    groups, group_size, _ = vectors.shape
    if vectors is not keys and (
        is_symbolic_dim(group_size) or group_size < 64 or group_size.bit_count() != 1
    ):
        raise Unsupported(f"the page size must be a power of two from 64, got {group_size}")
    for size in (entries * rows, groups * group_size, keys.shape[1]):
        if not is_symbolic_dim(size) and size > _LARGEST_SIZE:
            raise Unsupported(f"it takes at most 2**30 queries and keys, got {size}")
    load("indexer", "cuda")


def _score(
    keys: Any, fill_outside: bool, entries: Span | None, *, candidates: None, **rows: Any
) -> jax.Array:
    first_entry = None
    if entries is not None and isinstance(keys, PagedKeys):
        keys = PagedKeys(keys.pool, take(keys.page_table, entries))
    elif entries is not None and entries.size != keys.shape[0]:
        first_entry = entries.start
    scores = jax.ShapeDtypeStruct((*rows["q"].shape[:2], keys.shape[1]), jnp.float32)
    return jax.ffi.ffi_call("jax_dsa_indexer_scores_v1", scores)(
        *_leading_operands(keys, **rows), _or_empty(first_entry), fill_outside=fill_outside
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
        _or_empty(page_table),
        _or_empty(starts),
        _or_empty(ends),
    ]


def _or_empty(x: jax.Array | None, dtype: Any = jnp.int32) -> jax.Array:
    return jnp.zeros(0, dtype) if x is None else x
