"""Exact top-k in Triton: one program selects for one row, reading it twice.

1. Bound. Fold the row into `CAPACITY` groups and take the best of each. At least k scores reach
   the k-th best of those, so no winner lies below it.
2. Gather. Append the columns that reach the bound to a buffer, in order. If the buffer fills, keep
   its best k and raise the bound, so no distribution can overflow it.
3. Keep the best k of the buffer, by a radix descent over the bits of their ranks.

The winners come out by ascending index. A second kernel sorts them by score on request.
"""

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl

from jax_dsa._dims import is_multiple, is_symbolic_dim, min_dim
from jax_dsa._errors import Unsupported
from jax_dsa.kernels.launch import grid_size, launch, read_size, read_window

MAX_K = 4096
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
    if k > MAX_K:
        raise Unsupported(f"k must be at most {MAX_K}, got {k}")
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
        num_stages=1,
    )
    if order == "index":
        return winners
    slots = max(slots, 32)
    return launch(
        sort_rows,
        tasks=tasks,
        inputs={"unsorted_scores": winners["scores"], "unsorted_indices": winners.get("indices")},
        sizes={"rows": tasks, "k": k},
        outputs=results,
        SLOTS=slots,
        num_warps=max(slots // 512, 1),
        num_stages=1,
    )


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
    TILE: tl.constexpr = CAPACITY // 2  # It fits beside k kept columns.
    BITS: tl.constexpr = source.dtype.element_ty.primitive_bitwidth
    rows, columns, k = read_size(rows), read_size(columns, ALIGNMENT), read_size(k)
    buffer = buffers + tl.program_id(0) * CAPACITY
    for task in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(task, tl.int64)
        row_scores = source + row * columns
        start, end = read_window(starts, ends, row, columns)
        aligned_start = start // 8 * 8

        bound = tl.full([], _outside(BITS) + 1, tl.int32)
        if end - start > CAPACITY:
            best = tl.full([CAPACITY], _outside(BITS), tl.int32)
            for first in range(aligned_start, end, CAPACITY):
                tile = first + tl.arange(0, CAPACITY)
                best = tl.maximum(best, _window_ranks(row_scores, tile, start, end, columns))
            bound = _threshold(best, k, k // 16, BITS)

        count = tl.zeros([], tl.int32)
        for first in range(aligned_start, end, TILE):
            tile = first + tl.arange(0, TILE)
            taken = (_window_ranks(row_scores, tile, start, end, columns) >= bound).to(tl.int32)
            added = tl.sum(taken)
            if count + added > CAPACITY:
                # From here on, a score that only ties with the k-th has lost to a lower index.
                bound = _keep_best(row_scores, buffer, count, k, CAPACITY) + 1
                count = k
            tl.store(buffer + count + tl.cumsum(taken) - 1, tile, taken != 0)
            count += added
        if count > k:
            _keep_best(row_scores, buffer, count, k, CAPACITY)

        tl.debug_barrier()
        slot = tl.arange(0, TILE)
        used = slot < tl.minimum(count, k)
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
def sort_rows(
    unsorted_scores: tl.tensor,
    unsorted_indices: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """A stable sort, best first. Unused slots hold `-inf` and are last, so they stay last."""
    BITS: tl.constexpr = unsorted_scores.dtype.element_ty.primitive_bitwidth
    rows, k = read_size(rows), read_size(k)
    slot = tl.arange(0, SLOTS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        first = tl.cast(row, tl.int64) * k
        rank = ranks(tl.load(unsorted_scores + first + slot, slot < k, other=float("-inf")))
        pairs = (-rank).to(tl.int64 if BITS == 32 else tl.int32) << BITS | slot
        origin = first + (tl.sort(pairs) & (SLOTS - 1))
        if scores is not None:
            tl.store(scores + first + slot, tl.load(unsorted_scores + origin, slot < k), slot < k)
        if indices is not None:
            tl.store(indices + first + slot, tl.load(unsorted_indices + origin, slot < k), slot < k)


@triton.jit
def ranks(scores: tl.tensor) -> tl.tensor:
    """int32 that order as the scores do: zeros tie, and NaNs tie above `+inf`."""
    BITS: tl.constexpr = scores.dtype.primitive_bitwidth
    NAN: tl.constexpr = (1 << BITS - 1) - (1 << scores.dtype.fp_mantissa_width) + 1
    bits = scores.to(tl.int32 if BITS == 32 else tl.int16, bitcast=True).to(tl.int32)
    magnitude = bits & ((1 << BITS - 1) - 1)
    return tl.where(magnitude >= NAN, NAN, tl.where(bits < 0, -magnitude, magnitude))


@triton.constexpr_function
def _outside(bits: int) -> int:
    """The rank of a column that cannot be chosen."""
    return -(1 << bits - 1)


@triton.jit
def _window_ranks(
    row_scores: tl.tensor, tile: tl.tensor, start: tl.tensor, end: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    scores = tl.load(
        row_scores + tile, tile < columns
    )  # A mask by the window would narrow the load.
    outside: tl.constexpr = _outside(scores.dtype.primitive_bitwidth)
    return tl.where((tile >= start) & (tile < end), ranks(scores), outside)


@triton.jit
def _threshold(rank: tl.tensor, k: tl.tensor, slack: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """The k-th highest rank, or a lower one that at least k and at most `k + slack` reach."""
    threshold = tl.full([], _outside(BITS), tl.int32)
    bit = tl.full([], BITS - 1, tl.int32)
    while bit >= 0:
        trial = (threshold.to(tl.int64) + (tl.full([], 1, tl.int64) << bit)).to(tl.int32)
        reaching = tl.sum((rank >= trial).to(tl.int32))
        threshold = tl.where(reaching >= k, trial, threshold)
        bit = tl.where((reaching >= k) & (reaching <= k + slack), -1, bit - 1)
    return threshold


@triton.jit
def _keep_best(
    row_scores: tl.tensor, buffer: tl.tensor, count: tl.tensor, k: tl.tensor, CAPACITY: tl.constexpr
) -> tl.tensor:
    """Shrinks the buffer to its best k columns, still in order. Returns a rank that all k reach."""
    BITS: tl.constexpr = row_scores.dtype.element_ty.primitive_bitwidth
    tl.debug_barrier()
    filled = tl.arange(0, CAPACITY) < count
    column = tl.load(buffer + tl.arange(0, CAPACITY), filled, other=0)
    rank = tl.where(filled, ranks(tl.load(row_scores + column, filled)), _outside(BITS))
    threshold = _threshold(rank, k, 0, BITS)
    above, tied = rank > threshold, rank == threshold
    places_for_ties = k - tl.sum(above.to(tl.int32))
    counts = tl.cumsum(above.to(tl.int32) + (tied.to(tl.int32) << 16))  # Two scans in one.
    ties = counts >> 16
    place = (counts & 0xFFFF) + tl.minimum(ties, places_for_ties) - 1
    tl.debug_barrier()
    tl.store(buffer + place, column, above | (tied & (ties <= places_for_ties)))
    return threshold
