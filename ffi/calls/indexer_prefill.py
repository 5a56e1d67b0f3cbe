"""The calls of the Hopper prefill handlers. csrc/sm90/indexer_prefill/README.md has the format."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, map_chunks, take
from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._core.routes import too_many
from jax_dsa._formats.candidates import Candidates, count_columns
from jax_dsa._formats.pages import PagedKeys, stored
from jax_dsa._formats.quantized import Quantized, is_fp4
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa._formats.slots import Arrays
from jax_dsa.ffi._build.load import load
from jax_dsa.ffi.calls.indexer_decode import DECODE_QUERIES, RUN, unfit_runs, unfit_vectors
from jax_dsa.ffi.calls.operands import or_empty

_CHANNELS = 128
_LARGEST_K = 2048
_LONGEST_SEQUENCE = 2**24
_FEW_QUERIES = 4
_LEAST_BUSY_SHARE = 0.8
_MOST_RUN_KEYS = RUN << 24


def refusal(*, q: Any, keys: Any, candidates: Any, **_: Any) -> str | None:
    """FP8 with up to 64 heads of 128 channels, on dense keys or pages of a power of two from 64,
    and no candidates.
    """
    vectors, (entries, rows, *_head) = stored(keys), q.shape
    if is_fp4(vectors) or candidates:
        return "it takes FP8 keys, and no candidates"
    if reason := unfit_vectors(q, vectors):
        return reason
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


def best_keys_refusal(
    *, q: Any, keys: Any, candidates: Candidates | None, k: int, memory_budget: int, **_: Any
) -> str | None:
    """Enough queries to fill the GPU, in a static shape, with up to 64 heads of 128 channels, and
    `k` up to 2048. FP8 on dense keys or pages of a power of two from 64. FP4 keys and candidates
    need static shapes, pages and blocks of a power of two from 8, and no origins. An FP8 copy of
    FP4 keys must fit the memory budget.
    """
    if reason := unfit_vectors(q, stored(keys)) or _too_few_tasks(q):
        return reason
    if k > _LARGEST_K:
        return f"k must be at most {_LARGEST_K}, got {k}"
    if not is_symbolic_dim(keys.shape[1]) and keys.shape[1] > _LONGEST_SEQUENCE:
        return f"a sequence must have at most 2**24 keys, got {keys.shape[1]}"
    if not _reads_runs(keys, candidates):
        return refusal(q=q, keys=keys, candidates=None)
    groups, group_size, _channels = stored(keys).shape
    sizes = [groups * (group_size + RUN), keys.shape[0] * (keys.shape[1] + RUN)]
    sizes += [q.shape[0] * q.shape[1], count_columns(keys, candidates)]
    if any(is_symbolic_dim(size) or size > _MOST_RUN_KEYS for size in sizes):
        return "FP4 keys and candidates need static shapes, with fewer than 2**27 keys"
    if 8 * _copied_bytes(keys) > 7 * memory_budget:
        return "an FP8 copy of the keys would not fit the memory budget"
    return unfit_runs(keys, candidates)


def best_blocks_refusal(*, block_size: int, origins: Any, **call: Any) -> str | None:
    """Blocks of 8 keys with no origins, in a call that `hopper_fused` of `indexer_top_k` takes."""
    if block_size != RUN or origins is not None:
        return f"it takes blocks of {RUN} keys, and no origins"
    return best_keys_refusal(**call)


def scores(*, keys: Any, memory_budget: int, wanted: Any, **rows: Any) -> Arrays:
    del memory_budget, wanted  # It needs no temporary memory, and has one result.
    return {"scores": _score(keys, True, None, **rows)}


def chunk_scorer(keys: Any, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Its scores are undefined outside the windows."""
    row_bytes = 4 * keys.shape[1] + 2 * rows["q"].shape[2] * _CHANNELS
    return ChunkScorer(partial(_score, keys, False), row_bytes, budget)


def best_keys(
    *, keys: Any, k: int, memory_budget: int, wanted: frozenset[str], **rows: Any
) -> Arrays:
    """Scores and selects in one kernel, in index order."""
    load("indexer_prefill", "cuda")
    q, candidates = rows["q"], rows["candidates"]
    if not _reads_runs(keys, candidates):
        return _select_in_tiles(keys, k, wanted, **rows)
    if not isinstance(keys, PagedKeys):
        keys, rows["ends"] = _in_whole_runs(keys, rows["ends"], q.shape[:2])

    def select(chunk: dict[str, Any], entries: Span | None) -> Arrays:
        return _select_in_runs(keys, k, wanted, entries, **chunk)

    if not candidates:
        return select(rows, None)
    operand_bytes = q.shape[2] * (_CHANNELS + 8) + 4 * candidates.blocks.shape[2] + 8 * k
    row_bytes = _union_bytes(q, keys, candidates) // _task_queries(q) + operand_bytes
    return map_chunks(select, rows, row_bytes, memory_budget - _copied_bytes(keys))


def best_blocks(
    *, q: Any, keys: Any, weights: Any, starts: Any, ends: Any, k: int, **_: Any
) -> Arrays:
    """Scores the keys and selects their blocks in one kernel."""
    load("indexer_candidates", "cuda")
    if is_fp4(keys):
        keys, ends = _in_whole_runs(keys, ends, q.shape[:2])
    types = jax.ShapeDtypeStruct((*q.shape[:2], k), jnp.int32), _scratch(q, keys, None)
    operands = _leading_operands(keys, q=q, weights=weights, starts=starts, ends=ends)
    return {"blocks": jax.ffi.ffi_call("jax_dsa_indexer_candidates_v1", types)(*operands)[0]}


def _reads_runs(keys: Any, candidates: Candidates | None) -> bool:
    return is_fp4(stored(keys)) or candidates is not None


def _task_queries(q: Any) -> int:
    return 4 if q.shape[2] > 32 else 8


def _too_few_tasks(q: Any) -> str | None:
    entries, rows, *_ = q.shape
    if any(map(is_symbolic_dim, q.shape)):
        return f"q must have a static shape, got {q.shape}"
    waves = ceil_div(entries * ceil_div(rows, _task_queries(q)), multiprocessors())
    places = waves * multiprocessors() * _task_queries(q)
    if rows <= DECODE_QUERIES or entries * rows < _LEAST_BUSY_SHARE * places:
        return f"{entries} times {rows} queries would leave much of the GPU idle"
    return None


def _copied_bytes(keys: Any) -> Dim:
    return keys.shape[0] * keys.shape[1] * (_CHANNELS + 4) if is_fp4(stored(keys)) else 0


def _union_bytes(q: Any, keys: Any, candidates: Candidates | None) -> Dim:
    """For one task: 8 bytes for each run of 8 keys, in whole steps, and its queries' windows."""
    if not candidates:
        return 0
    most = min(keys.shape[1], _task_queries(q) * count_columns(keys, candidates))
    return most + 128 + 8 * _task_queries(q)


def _scratch(q: Any, keys: Any, candidates: Candidates | None) -> jax.ShapeDtypeStruct:
    batch, queries = q.shape[:2]
    tasks = batch * ceil_div(queries, _task_queries(q))
    size = _copied_bytes(keys) + tasks * _union_bytes(q, keys, candidates)
    size += batch * queries + 2048  # A flag for each row, and room to align the parts.
    return jax.ShapeDtypeStruct((size,), jnp.uint8)


def _in_whole_runs(keys: Quantized, ends: Any, rows: tuple[int, int]) -> tuple[Quantized, Any]:
    count = keys.shape[1]
    if count % RUN == 0:
        return keys, ends
    padded = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, -count % RUN), (0, 0)], "edge"), keys)
    return padded, jnp.full(rows, count, jnp.int32) if ends is None else jnp.minimum(ends, count)


def _select_in_tiles(
    keys: Any, k: int, wanted: frozenset[str], *, offsets: Any, candidates: None, **rows: Any
) -> Arrays:
    no_earlier_results = or_empty(None, jnp.float32), or_empty(None)
    scores, indices = jax.ffi.ffi_call("jax_dsa_indexer_top_k_v1", _winners(rows["q"], k, wanted))(
        *_leading_operands(keys, **rows), or_empty(offsets), *no_earlier_results
    )
    return {"scores": scores, "indices": indices}


def _select_in_runs(
    keys: Any,
    k: int,
    wanted: frozenset[str],
    entries: Span | None,
    *,
    offsets: jax.Array | None,
    candidates: Candidates | None,
    **rows: Any,
) -> Arrays:
    q = rows["q"]
    types = *_winners(q, k, wanted), _scratch(q, keys, candidates)
    scores, indices, _ = jax.ffi.ffi_call("jax_dsa_indexer_top_k_v2", types)(
        *_leading_operands(keys, **rows),
        or_empty(offsets),
        or_empty(candidates.blocks if candidates else None),
        or_empty(None if entries is None or q.shape[0] == keys.shape[0] else entries.start),
        block_size=candidates.block_size if candidates else 1,
    )
    return {name: x for name, x in [("scores", scores), ("indices", indices)] if name in wanted}


def _winners(q: Any, k: int, wanted: frozenset[str]) -> list[jax.ShapeDtypeStruct]:
    shape = *q.shape[:2], k
    scores = jax.ShapeDtypeStruct(shape if "scores" in wanted else (0,), jnp.float32)
    return [scores, jax.ShapeDtypeStruct(shape, jnp.int32)]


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
