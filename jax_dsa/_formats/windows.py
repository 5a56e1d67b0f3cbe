"""The window `[start, end)` of keys that each row may select from."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import checkify
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, Shape, as_int32


def causal_ends(
    positions: ArrayLike, compression: int = 1, *, implementation: str | None = None
) -> jax.Array:
    """The `ends` that let each query see the keys up to its own position.

    Args:
        positions: Integers of any shape: the position of each query, from 0. A negative position,
            as padding has, gives an empty window.
        compression: The number of tokens that one key stands for. An unfinished group has no key.
        implementation: `"xla"` or None.

    Returns:
        int32 `(positions + 1) // compression`, of the shape of `positions`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: `compression` is below 1, or `implementation` is another name.
    """
    compression = checks.count("compression", compression, least=1)
    checks.plain_jax(implementation)
    positions = checks.integers("positions", positions)
    return (jnp.minimum(positions, jnp.iinfo(jnp.int32).max - 1) + 1) // compression


def inside(columns: jax.Array, starts: jax.Array | None, ends: jax.Array | None) -> jax.Array:
    """Whether each of `columns[..., n]` lies in the window of each row `[...]`."""
    ranks = [bound.ndim for bound in (starts, ends) if bound is not None]
    columns = jnp.array(columns, ndmin=max(ranks, default=0) + 1)
    mask = jnp.ones(columns.shape, bool)
    if starts is not None:
        mask &= columns >= starts[..., None]
    if ends is not None:
        mask &= columns < ends[..., None]
    return mask


def clipped(starts: jax.Array | None, ends: jax.Array, columns: Dim) -> tuple[jax.Array, jax.Array]:
    """The same windows, with `0 <= start <= end <= columns`."""
    ends = jnp.clip(ends, 0, as_int32(columns))
    return jnp.zeros_like(ends) if starts is None else jnp.clip(starts, 0, ends), ends


def per_row(name: str, x: Any, rows: Shape, dtype: DTypeLike = jnp.int32) -> jax.Array | None:
    """Checks an argument such as `starts`, and gives it one axis for each row axis."""
    if x is None:
        return None
    x = checks.integers(name, x, dtype=dtype)
    if x.ndim == 0:
        return x.reshape((1,) * len(rows))
    if not fits_rows(x.shape, rows):
        raise ValueError(
            f"{name} must be a scalar or have one axis for each row axis, as in {rows} "
            f"(size 1 broadcasts), got {x.shape}"
        )
    return x


def checked_offsets(
    offsets: Any, starts: Any, rows: Shape, dtype: DTypeLike = jnp.int32
) -> jax.Array | None:
    """`per_row` for offsets. It undoes the wrapping of `-starts` in an unsigned type."""
    if offsets is None:
        return None
    offsets = checks.signed("offsets", offsets, dtype)
    checked = per_row("offsets", offsets, rows, dtype)
    if starts is None or not jnp.issubdtype(offsets.dtype, jnp.unsignedinteger):
        return checked
    # In a narrow type, only the starts can tell their own negation from a large offset.
    starts = checks.own_integers("starts", starts)
    if (starts.dtype, starts.shape) != (offsets.dtype, offsets.shape):
        return checked
    return _unwrapped(checked, per_row("starts", starts, rows, dtype), jnp.iinfo(starts.dtype).bits)


@partial(jax.jit, static_argnames="bits", inline=True)
def _unwrapped(offsets: jax.Array, starts: jax.Array, bits: int) -> jax.Array:
    return jnp.where(starts + offsets == 2**bits, -starts, offsets)


def fits_rows(shape: Shape, rows: Shape) -> bool:
    return len(shape) == len(rows) and all(n in (1, m) for n, m in zip(shape, rows, strict=True))


def check_rows(has_nan: jax.Array, starts: jax.Array | None, ends: jax.Array | None) -> None:
    """Raises through `checkify` for the first inverted window, and for the first row with a NaN."""
    if starts is not None and ends is not None:
        inverted = jnp.broadcast_to((ends >= 0) & (ends < starts), has_nan.shape)
        _check_none(inverted, "has a window that ends before it starts")
    _check_none(has_nan, "has a NaN score in its window")


def _check_none(faulty: jax.Array, fault: str) -> None:
    if math.prod(faulty.shape) == 0:
        return
    is_sound, row = _first_row(faulty)
    checkify.check(is_sound, f"row [{', '.join(['{}'] * len(row))}] {fault}", *row)


@partial(jax.jit, inline=True)
def _first_row(faulty: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """Whether no row is faulty, and else the index of the first that is."""
    row, remaining = [], faulty
    while remaining.ndim:
        row.append(jnp.argmax(remaining.any(range(1, remaining.ndim))))
        is_first = lax.broadcasted_iota(row[-1].dtype, remaining.shape, 0) == row[-1]
        remaining = (remaining & is_first).any(0)
    return ~faulty.any(), row
