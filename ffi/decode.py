"""The call of the Hopper decode handler. docs/native-indexer.md gives its format."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._candidates import Candidates, count_columns
from jax_dsa._chunks import Span, map_chunks
from jax_dsa._dims import Dim, is_symbolic_dim
from jax_dsa._errors import Unsupported
from jax_dsa._pages import PagedKeys, stored
from jax_dsa._quantize import Quantized, is_fp4
from jax_dsa._xla.indexer import ChunkScorer
from jax_dsa.ffi import load, top_k

_FEW_QUERIES = 8  # More than these repay a scorer that keeps them and shares the keys.
_RUN = 8  # The fewest neighbouring keys that the kernel copies at once.
_LARGEST_SIZE = 2**30


def best_keys(
    *, keys: Any, k: int, order: str, memory_budget: int, wanted: frozenset[str], **rows: Any
) -> dict[str, jax.Array]:
    if k > top_k.MAX_K:
        raise Unsupported(f"k must be at most {top_k.MAX_K}, got {k}")
    scorer = chunk_scorer(keys, rows, memory_budget)

    def select_chunk(chunk: dict[str, Any], entries: Span) -> dict[str, jax.Array]:
        results = _call(keys, entries, k=k, order=order, wanted=wanted, **chunk)
        return {name: results[name] for name in wanted}

    return map_chunks(select_chunk, rows, scorer.row_bytes + 8 * k, scorer.budget)


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Its scores are undefined outside the windows."""
    q, candidates = rows["q"], rows["candidates"]
    _check_call(q, keys, candidates)
    operand_bytes = q.shape[2] * (128 + 8) + (4 * candidates.blocks.shape[2] if candidates else 0)
    row_bytes = 4 * count_columns(keys, candidates) + operand_bytes
    return ChunkScorer(partial(_score, keys), row_bytes, budget)


def _check_call(q: Any, keys: Any, candidates: Candidates | None) -> None:
    """Raises unless the kernel takes the call. Only then is it worth building."""
    vectors, (entries, rows, heads, channels) = stored(keys), q.shape
    if not candidates and (is_symbolic_dim(rows) or rows > _FEW_QUERIES):
        raise Unsupported(f"a decode step has at most {_FEW_QUERIES} queries, got {rows}")
    if candidates and candidates.origins is not None:
        raise Unsupported("it copies aligned runs of keys, so candidates must have no origins")
    if not all(isinstance(x, Quantized) for x in (q, vectors)) or is_fp4(q) > is_fp4(vectors):
        raise Unsupported("it takes quantized queries, and keys that are no wider")
    if heads not in (32, 64) or channels != 128:
        raise Unsupported(f"q must have 32 or 64 heads of 128 channels, got {heads} of {channels}")
    groups, group_size, _ = vectors.shape
    if vectors is keys and (is_symbolic_dim(group_size) or group_size % _RUN):
        raise Unsupported(f"keys without pages must be a multiple of {_RUN}, got {group_size}")
    sizes = _RUN if vectors is keys else group_size, candidates.block_size if candidates else _RUN
    if not all(map(_is_whole_runs, sizes)):
        raise Unsupported(f"pages and blocks must be powers of two from {_RUN}, got {sizes}")
    counts = entries * rows, groups * group_size, keys.shape[1], count_columns(keys, candidates)
    for count in counts:
        if not is_symbolic_dim(count) and not 0 < count <= _LARGEST_SIZE:
            raise Unsupported(f"it takes from 1 to 2**30 queries and keys, got {count}")
    load("decode", "cuda")


def _is_whole_runs(size: Dim) -> bool:
    return not is_symbolic_dim(size) and size.bit_count() == 1 and size >= _RUN


def _score(keys: Any, entries: Span, **rows: Any) -> jax.Array:
    return _call(keys, entries, offsets=None, k=0, order="index", wanted=frozenset(), **rows)["all"]


def _call(
    keys: Any,
    entries: Span,
    *,
    q: Quantized,
    weights: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    offsets: jax.Array | None,
    candidates: Candidates | None,
    k: int,
    order: str,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    rows, vectors = q.shape[:2], stored(keys)
    types = (
        jax.ShapeDtypeStruct((*rows, k if "scores" in wanted else 0), jnp.float32),
        jax.ShapeDtypeStruct((*rows, k), jnp.int32),
        jax.ShapeDtypeStruct((*rows, count_columns(keys, candidates)), jnp.float32),
        jax.ShapeDtypeStruct((128 * 8 * k,), jnp.uint8),
    )
    page_table = keys.page_table if isinstance(keys, PagedKeys) else None
    blocks = candidates.blocks if candidates else None
    first_entry = None if entries.size == keys.shape[0] else entries.start
    scores, indices, all_scores, _scratch = jax.ffi.ffi_call("jax_dsa_decode_v1", types)(
        q.values,
        q.scales,
        vectors.values,
        vectors.scales,
        weights,
        _or_empty(starts),
        _or_empty(ends),
        _or_empty(offsets),
        _or_empty(page_table),
        _or_empty(blocks),
        _or_empty(first_entry),
        block_size=candidates.block_size if candidates else 1,
        by_score=order == "score",
    )
    return {"scores": scores, "indices": indices, "all": all_scores}


def _or_empty(x: jax.Array | None) -> jax.Array:
    return jnp.zeros((0, 0), jnp.int32) if x is None else x
