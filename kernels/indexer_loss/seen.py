"""The keys that a tile of queries sees through its windows."""

import triton
import triton.language as tl

from jax_dsa.kernels.common.launch import read_window


@triton.jit
def read_windows(
    starts: tl.tensor, ends: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A row that does not exist has an empty window."""
    start, end = read_window(starts, ends, tl.where(exists, rows, 0), columns)
    return start, tl.where(exists, end, start)


@triton.jit
def seen_by_any(
    start: tl.tensor, end: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The span of all the windows, from a multiple of `KEYS`."""
    last = tl.max(tl.where(start < end, end, 0))
    return tl.min(tl.where(start < end, start, last)) // KEYS * KEYS, last


@triton.jit
def inside(column: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (column[None, :] >= start[:, None]) & (column[None, :] < end[:, None])
