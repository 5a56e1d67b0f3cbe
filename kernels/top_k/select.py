"""Exact top-k in Triton: one program selects for one row, reading it twice.

1. Bound. Fold the row into `CAPACITY` groups and take the best of each. At least k scores reach
   the k-th best of those, so no winner lies below it.
2. Gather. Append the columns that reach the bound to a buffer, in order. If the buffer fills, keep
   its best k and raise the bound, so no distribution can overflow it.
3. Keep the best k of the buffer, by settling the k-th rank one bit at a time.

The winners come out by ascending index. A second kernel sorts them by score on request.
"""

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from jax_dsa._core.dims import is_multiple, is_symbolic_dim, min_dim
from jax_dsa.kernels.common.launch import grid_size, launch, read_size, read_window
from jax_dsa.kernels.top_k.ranks import nan_rank, rank_of, score_of
from jax_dsa.kernels.top_k.sort import best_first

_MAX_PROGRAMS = 4096  # Each has a buffer of its own.


def top_k(
    *,
    scores: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    offsets: jax.Array | None,
    k: int,
    order: str,
    index_dtype: np.dtype,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Selects from `scores[B, T, N]`."""
    entries, rows, columns = scores.shape
    tasks, slots = entries * rows, triton.next_power_of_2(k)
    programs = min(grid_size(tasks), _MAX_PROGRAMS)
    capacity = max(2 * slots, 1024)
    types = {
        "scores": jax.ShapeDtypeStruct((entries, rows, k), scores.dtype),
        "indices": jax.ShapeDtypeStruct((entries, rows, k), index_dtype),
    }
    results = {name: types[name] if name in wanted else None for name in types}
    buffers = min_dim(tasks, programs) if is_symbolic_dim(tasks) else programs
    winners = launch(
        select_rows,
        tasks=programs,
        inputs={"source": scores, "starts": starts, "ends": ends, "offsets": offsets},
        sizes={"rows": tasks, "columns": columns, "k": k},
        outputs={
            "buffers": jax.ShapeDtypeStruct((buffers, capacity), jnp.int32),
            "scores": types["scores"] if order == "score" else results["scores"],
            "indices": results["indices"],
        },
        CAPACITY=capacity,
        ALIGNMENT=8 if is_multiple(columns, 8) else 1,
        num_warps=capacity // 512,
        backend_options={"maxnreg": 128},
        num_stages=1,
    )
    return winners if order == "index" else best_first(winners, results)


@triton.jit
def select_rows(
    source: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    buffers: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    CAPACITY: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    rows, columns, k = read_size(rows), read_size(columns, ALIGNMENT), read_size(k)
    buffer = buffers + tl.program_id(0) * CAPACITY
    for task in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(task, tl.int64)
        row_scores = source + row * columns
        start, end = read_window(starts, ends, row, columns)
        reached = _lower_bound(row_scores, start, end, k, CAPACITY)  # By all in the buffer.
        bound, count = reached, tl.zeros([], tl.int32)
        while start < end:
            count, start = _gather(row_scores, start, end, columns, bound, buffer, count, CAPACITY)
            if count > k:
                reached = _keep_best(row_scores, buffer, count, k, reached, CAPACITY)
                # From here on, a score that only ties with the k-th has lost to a lower index.
                bound, count = reached + 1, k

        tl.debug_barrier()
        slot = tl.arange(0, CAPACITY // 2)
        used = slot < count
        chosen = tl.load(buffer + slot, used, other=0)
        if scores is not None:
            values = tl.load(row_scores + chosen, used, other=float("-inf"))
            tl.store(scores + row * k + slot, values, slot < k)
        if indices is not None:
            shifted = chosen.to(indices.dtype.element_ty)
            if offsets is not None:
                shifted += tl.load(offsets + row)
            tl.store(indices + row * k + slot, tl.where(used, shifted, -1), slot < k)
        tl.debug_barrier()


@triton.jit
def _lower_bound(
    row_scores: tl.tensor, start: tl.tensor, end: tl.tensor, k: tl.tensor, GROUPS: tl.constexpr
) -> tl.tensor:
    """A rank that every winner reaches."""
    DTYPE: tl.constexpr = row_scores.dtype.element_ty
    best = tl.full([GROUPS], float("-inf"), tl.float32)
    bound = tl.full([], 1 - nan_rank(DTYPE), tl.int32)  # That of -inf.
    if end - start > GROUPS:
        # Leaving out the ragged edges only loosens the bound, and lets the loads be wide.
        for first in range(tl.cdiv(start, 8) * 8, end, GROUPS):
            column = first + tl.arange(0, GROUPS)
            tile = tl.load(row_scores + column, column < end // 8 * 8, other=float("-inf"))
            best = tl.maximum(best, tile.to(tl.float32), propagate_nan=tl.PropagateNan.ALL)
        bound = _threshold(rank_of(best.to(DTYPE)), bound, k, k // 16)
    return bound


@triton.jit
def _gather(
    row_scores: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    bound: tl.tensor,
    buffer: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Appends the columns that reach `bound`. Returns the new count, and where to go on from."""
    WORDS: tl.constexpr = CAPACITY // 16  # One for each thread.
    DTYPE: tl.constexpr = row_scores.dtype.element_ty
    least = score_of(bound, DTYPE).to(tl.float32)
    first = tl.where(bound > nan_rank(DTYPE), end + 31, start) // 32 * 32
    while (first < end) & (count <= CAPACITY):
        word_start = tl.multiple_of(first, 32) + 32 * tl.arange(0, WORDS)
        word = _reaching(row_scores, word_start, columns, least)
        word &= _low_bits(end - word_start) & ~_low_bits(start - word_start)
        found = libdevice.popc(word)
        place = count + tl.cumsum(found) - found
        count += tl.sum(found)
        for _ in range(tl.max(found)):
            column = word_start + libdevice.popc(~word & (word - 1))
            tl.store(buffer + place, column, (word != 0) & (place < CAPACITY))
            word, place = word & (word - 1), place + 1
        first += 32 * WORDS
    if count > CAPACITY:
        tl.debug_barrier()
        count, end = tl.minimum(count, CAPACITY), tl.load(buffer + CAPACITY - 1) + 1
    return count, end


@triton.jit
def _reaching(
    row_scores: tl.tensor, word_start: tl.tensor, columns: tl.tensor, least: tl.tensor
) -> tl.tensor:
    """Bit `i` of a word tells whether the score at `word_start + i` is `least` or better."""
    VECTOR: tl.constexpr = 128 // row_scores.dtype.element_ty.primitive_bitwidth
    word = tl.zeros_like(word_start)
    for part in tl.static_range(0, 32, VECTOR):
        bit = part + tl.arange(0, VECTOR)[None, :]
        column = word_start[:, None] + bit
        scores = tl.load(row_scores + column, column < columns).to(tl.float32)
        word |= tl.sum(tl.where((scores >= least) | (scores != scores), 1 << bit, 0), 1)
    return word


@triton.jit
def _keep_best(
    row_scores: tl.tensor,
    buffer: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    reached: tl.tensor,
    CAPACITY: tl.constexpr,
) -> tl.tensor:
    """Shrinks the buffer to its best k columns, still in order. Returns a rank that all k reach."""
    tl.debug_barrier()
    filled = tl.arange(0, CAPACITY) < count
    column = tl.where(filled, tl.load(buffer + tl.arange(0, CAPACITY)), 0)
    rank = tl.where(filled, rank_of(tl.load(row_scores + column)), reached - 1)
    threshold = _threshold(rank, reached, k, 0)
    above, tied = rank > threshold, rank == threshold
    places_for_ties = k - tl.sum(above.to(tl.int32))
    counts = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16))  # Two scans in one.
    ties = counts >> 16
    place = (counts & 0xFFFF) + tl.minimum(ties, places_for_ties) - 1
    tl.debug_barrier()
    tl.store(buffer + place, column, above | (tied & (ties <= places_for_ties)))
    return threshold


@triton.jit
def _threshold(rank: tl.tensor, low: tl.tensor, k: tl.tensor, slack: tl.tensor) -> tl.tensor:
    """The k-th highest rank, which is `low` or more, or a lower one that `k + slack` at most reach.

    Each step settles one more bit of it.
    """
    high = tl.max(rank)
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # The mean, rounded up, without overflow.
        reaching = tl.sum((rank >= middle).to(tl.int32))
        low = tl.where(reaching >= k, middle, low)
        high = tl.where(reaching > k + slack, high, middle - 1)
    return low


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    return tl.where(count >= 32, -1, (1 << tl.minimum(tl.maximum(count, 0), 31)) - 1)
