"""What attention and its loss share: tiles of a matrix whose rows are picked one by one."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def places(
    matrix: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to `TILE` columns from `first`, a multiple of it, and which of them exist."""
    columns = first + tl.arange(0, TILE)
    exists = has_row[:, None]
    if WIDTH % TILE != 0:
        exists &= (columns < WIDTH)[None, :]
    return matrix + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], exists


@triton.jit
def load_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    pointers, exists = places(matrix, rows, has_row, first, WIDTH, TILE)
    return tl.load(pointers, exists, 0.0)


@triton.jit
def dot_tiles(
    left: tl.tensor,
    left_rows: tl.tensor,
    has_left: tl.tensor,
    right: tl.tensor,
    right_rows: tl.tensor,
    has_right: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The products of some rows of two matrices, `TILE` columns at a time."""
    dots = tl.zeros([left_rows.shape[0], right_rows.shape[0]], tl.float32)
    for first in range(0, WIDTH, TILE):
        a = load_tile(left, left_rows, has_left, first, WIDTH, TILE)
        dots = tl.dot(a, load_tile(right, right_rows, has_right, first, WIDTH, TILE).T, dots)
    return dots


@triton.jit
def store_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    pointers, exists = places(matrix, rows, has_row, first, WIDTH, tile.shape[1])
    tl.store(pointers, tile, exists)


@triton.jit
def add_tile(
    total: tl.tensor,
    rounders: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tensor,
) -> None:
    """Adds atomically. With a rounder for each row, `total` holds `_formats.exact_sums`."""
    if rounders is not None:
        rounder = tl.load(rounders + rows, has_row, 0)[:, None]
        # Triton would move a leading addition into the product, which does not round to nearest.
        tile = (tile - rounder + rounder).to(tl.float64)
        total = total.to(tl.pointer_type(tl.float64))
    pointers, exists = places(total, rows, has_row, first, WIDTH, tile.shape[1])
    tl.atomic_add(pointers, tile, exists, sem="relaxed")


@triton.jit
def locate_heads(
    task: tl.tensor, GROUPS: tl.constexpr, HEADS: tl.constexpr, HEAD_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a task that counts rows, groups and tiles of heads: its row, group, heads and mask.

    The heads are numbered within the row, across its groups.
    """
    HEAD_TILES: tl.constexpr = (HEADS + HEAD_TILE - 1) // HEAD_TILE
    group = task // HEAD_TILES % GROUPS
    heads = task % HEAD_TILES * HEAD_TILE + tl.arange(0, HEAD_TILE)
    has_head = heads < HEADS if HEADS % HEAD_TILE else tl.full([HEAD_TILE], True, tl.int1)
    return (task // (HEAD_TILES * GROUPS)).to(tl.int64), group, group * HEADS + heads, has_head


@triton.jit
def locate_keys(
    slots: tl.tensor, group: tl.tensor, GROUPS: tl.constexpr, SLOT_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A table's rows for a tile of slots, and which of those name a key."""
    keys = tl.load(slots + tl.arange(0, SLOT_TILE))
    return keys.to(tl.int64) * GROUPS + group, keys >= 0
