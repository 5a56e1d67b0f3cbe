"""The call of the Hopper decode handler. csrc/sm90/indexer_decode/README.md gives its format."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, map_chunks
from jax_dsa._core.dims import Dim, is_symbolic_dim
from jax_dsa._core.routes import first_of, too_many
from jax_dsa._formats.candidates import Candidates, count_columns
from jax_dsa._formats.pages import PagedKeys, stored
from jax_dsa._formats.quantized import Quantized, is_fp4
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls import top_k
from jax_dsa.ffi.calls.operands import or_empty

DECODE_QUERIES = 8  # More than these repay a scorer that keeps them and shares the keys.
RUN = 8  # The fewest neighbouring keys that the kernel copies at once.


def refusal(*, q: Any, keys: Any, candidates: Candidates | None, **_: Any) -> str | None:
    """A decode step (up to 8 queries for each sequence), or candidates with no origins. FP8 or FP4
    with up to 64 heads of 128 channels, but not FP4 queries on FP8 keys. Pages and blocks of a
    power of two from 8, or a static multiple of 8 dense keys.
    """
    vectors, (entries, rows, *_head) = stored(keys), q.shape
    if not candidates and (is_symbolic_dim(rows) or rows > DECODE_QUERIES):
        return f"a decode step has at most {DECODE_QUERIES} queries, got {rows}"
    if reason := unfit_vectors(q, vectors) or unfit_runs(keys, candidates):
        return reason
    groups, group_size, _channels = vectors.shape
    if vectors is keys and (is_symbolic_dim(group_size) or group_size % RUN):
        return f"keys without pages must be a static multiple of {RUN}, got {group_size}"
    return too_many(
        queries=entries * rows,
        keys=groups * group_size,
        positions=keys.shape[1],
        candidates=count_columns(keys, candidates),
    )


best_keys_refusal = first_of(refusal, top_k.refusal)


def unfit_vectors(q: Any, vectors: Any) -> str | None:
    if not all(isinstance(x, Quantized) for x in (q, vectors)) or is_fp4(q) > is_fp4(vectors):
        return "it takes quantized queries, and keys that are no wider"
    heads, channels = q.shape[2:]
    if is_symbolic_dim(heads) or heads > 64 or channels != 128:
        return f"q must have up to 64 heads of 128 channels, got {heads} of {channels}"
    return None


def unfit_runs(keys: Any, candidates: Candidates | None) -> str | None:
    if candidates and candidates.origins is not None:
        return "it copies aligned runs of keys, so candidates must have no origins"
    page_size = keys.pool.shape[1] if isinstance(keys, PagedKeys) else RUN
    sizes = page_size, candidates.block_size if candidates else RUN
    if not all(map(_is_whole_runs, sizes)):
        return f"pages and blocks must be powers of two from {RUN}, got {sizes}"
    return None


def best_keys(
    *, keys: Any, k: int, order: str, memory_budget: int, wanted: frozenset[str], **rows: Any
) -> dict[str, jax.Array]:
    scorer = chunk_scorer(keys, rows, memory_budget)

    def select_chunk(chunk: dict[str, Any], entries: Span) -> dict[str, jax.Array]:
        results = _call(keys, entries, k=k, order=order, wanted=wanted, **chunk)
        return {name: results[name] for name in wanted}

    return map_chunks(select_chunk, rows, scorer.row_bytes + 8 * k, scorer.budget)


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Its scores are undefined outside the windows."""
    q, candidates = rows["q"], rows["candidates"]
    operand_bytes = q.shape[2] * (128 + 8) + (4 * candidates.blocks.shape[2] if candidates else 0)
    row_bytes = 4 * count_columns(keys, candidates) + operand_bytes
    return ChunkScorer(partial(_score, keys), row_bytes, budget)


def _is_whole_runs(size: Dim) -> bool:
    return not is_symbolic_dim(size) and size.bit_count() == 1 and size >= RUN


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
    load("indexer_decode", "cuda")
    rows, vectors = q.shape[:2], stored(keys)
    types = (
        jax.ShapeDtypeStruct((*rows, k if "scores" in wanted else 0), jnp.float32),
        jax.ShapeDtypeStruct((*rows, k), jnp.int32),
        jax.ShapeDtypeStruct((*rows, count_columns(keys, candidates)), jnp.float32),
        top_k.scratch(k),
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
        *(or_empty(x, rank=2) for x in (starts, ends, offsets, page_table, blocks, first_entry)),
        block_size=candidates.block_size if candidates else 1,
        by_score=order == "score",
    )
    return {"scores": scores, "indices": indices, "all": all_scores}
