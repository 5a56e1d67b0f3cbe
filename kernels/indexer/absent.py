"""Turns the columns that a selector chose into positions, and keeps absent keys out of them.

An absent key scores `-inf`, so it is chosen only if fewer than k keys score more. One program looks
up the choices of one row. If it finds an absent key, it walks the row again, and takes the keys
that score more and then the first keys that are present.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.chunks import Span
from jax_dsa._formats.candidates import Candidates
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.indexer.key_lookup import (
    Lookup,
    column_ends,
    column_window,
    locate,
    lookup_arguments,
)


def select_present(
    select: Callable[..., dict[str, jax.Array]],
    scores: jax.Array,
    keys: Any,
    entries: Span,
    *,
    candidates: Candidates | None,
    starts: jax.Array | None,
    ends: jax.Array | None,
    offsets: jax.Array | None,
    order: str,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Selects from the output of `scorer.chunk_scorer`."""
    chosen = select(
        scores=scores,
        starts=None if candidates else starts,
        ends=column_ends(keys, candidates, ends),
        offsets=None,
        order=order,
        wanted=frozenset({"indices"}),
    )["indices"]
    count, rows, k = chosen.shape
    inputs, sizes, constants = lookup_arguments(keys, entries, candidates, starts, ends)
    types = {"scores": jnp.float32, "indices": jnp.int32}
    slots = max(triton.next_power_of_2(k), 256)
    return launch(
        drop_absent,
        tasks=count * rows,
        inputs={"source": scores, "chosen": chosen, "offsets": offsets, **inputs},
        sizes={"entries": count, "rows": rows, "k": k, **sizes},
        outputs={
            name: jax.ShapeDtypeStruct(chosen.shape, dtype) if name in wanted else None
            for name, dtype in types.items()
        },
        **constants,
        SLOTS=slots,
        BY_SCORE=order == "score",
        num_warps=min(slots // 128, 16),
        num_stages=1,
    )


@triton.jit
def drop_absent(
    source: tl.tensor,
    chosen: tl.tensor,
    offsets: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    page_table: tl.tensor,
    blocks: tl.tensor,
    origins: tl.tensor,
    first_entry: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    columns: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOTS: tl.constexpr,
    BY_SCORE: tl.constexpr,
) -> None:
    rows, k, columns = read_size(rows), read_size(k), read_size(columns)
    positions, pages = read_size(positions), read_size(pages)
    lookup = Lookup(
        starts, ends, page_table, blocks, origins, first_entry, positions, pages, columns
    )
    slot = tl.arange(0, SLOTS)

    for task in range(tl.program_id(0), read_size(entries) * rows, tl.num_programs(0)):
        row = tl.cast(task, tl.int64)
        entry, row_scores = tl.cast(task // rows, tl.int64), source + row * columns
        offset = 0 if offsets is None else tl.load(offsets + row)
        column = tl.load(chosen + row * k + slot, slot < k, other=-1)
        position, _, is_key = locate(lookup, entry, row, column, column >= 0, PAGE_SIZE, BLOCK_SIZE)
        score = None if scores is None else tl.load(row_scores + column, is_key, float("-inf"))
        index = tl.where(is_key, position + offset, -1)
        _put(scores, indices, row * k + slot, score, index, slot < k)

        if tl.max(((column >= 0) & ~is_key).to(tl.int32)) != 0:
            is_above = tl.load(row_scores + column, is_key, float("-inf")) != float("-inf")
            above = tl.sum(is_above.to(tl.int32))
            room, filled = k - above, above if BY_SCORE else 0
            start, end = column_window(lookup, row)
            tl.debug_barrier()
            for first in range(start, end, SLOTS):
                walked = first + slot
                place, _, is_there = locate(
                    lookup, entry, row, walked, walked < end, PAGE_SIZE, BLOCK_SIZE
                )
                value = tl.load(row_scores + walked, is_there, 0.0)
                is_lowest = value == float("-inf")
                keep = is_lowest & (tl.cumsum(is_lowest.to(tl.int32)) <= room)
                room -= tl.sum(keep.to(tl.int32))
                if not BY_SCORE:  # Best first, those that score more already have their slots.
                    keep |= is_there & ~is_lowest
                target = filled + tl.cumsum(keep.to(tl.int32)) - 1
                _put(scores, indices, row * k + target, value, place + offset, keep)
                filled += tl.sum(keep.to(tl.int32))
            _put(scores, indices, row * k + slot, float("-inf"), -1, (slot >= filled) & (slot < k))


@triton.jit
def _put(
    scores: tl.tensor,
    indices: tl.tensor,
    at: tl.tensor,
    score: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
) -> None:
    if scores is not None:
        tl.store(scores + at, score, mask)
    if indices is not None:
        tl.store(indices + at, index, mask)
