"""The public `top_k`: its checks and its derivative."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import zero_from_primal
from jax.typing import ArrayLike, DTypeLike

from jax_dsa._core import checks
from jax_dsa._core.checkpoint_names import SELECTION
from jax_dsa._core.numerics import add_offsets, take_chosen
from jax_dsa._core.row_op.sharding import with_rows_of
from jax_dsa._formats import windows
from jax_dsa._ops.top_k.routes import TOP_K

type Order = Literal["score", "index"]
ORDERS: tuple[Order, ...] = ("score", "index")


def top_k(
    scores: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    starts: ArrayLike | None = None,
    ends: ArrayLike | None = None,
    order: Order = "score",
    offsets: ArrayLike | None = None,
    index_dtype: DTypeLike = jnp.int32,
    check: bool = False,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Selects the `k` best scores in the window of each row.

    The larger score wins, and the lower index wins a tie. NaN ranks above `+inf`, and `-0.0` ties
    with `+0.0`. The result is the same on every implementation, bit for bit.

    Args:
        scores: `[..., N]`: float32, bfloat16 or float16. All axes but `axis` are row axes.
        k: The static number of slots. It may exceed the length of the window.
        axis: The axis to select along.
        starts: The first column of each row's window, 0 by default. Like `ends` and `offsets`, it
            is a scalar or has one axis for each row axis, of any integer type.
        ends: One past the last column of each window, the length of `axis` by default. Windows are
            clipped to the row, and `end <= start` is an empty window.
        order: `"score"` lists the winners best first, `"index"` by ascending index.
        offsets: A number to add to the real indices of each row. `offsets=-starts` makes them
            relative, for unsigned types too.
        index_dtype: int32, or int64 when x64 is enabled.
        check: Whether a NaN in a window, or `0 <= end < start`, is an error. Jitted code must then
            be wrapped in `checkify.checkify`.
        implementation: `"native"`, `"triton"`, `"xla"`, or None for the fastest.

    Returns:
        `(scores, indices)`, with `k` in place of `axis`. Unused slots come last, and hold `-inf`
        and -1. The scores are the input's own values, and are differentiable.

    Raises:
        TypeError: An argument has the wrong type or dtype, or an option is not static.
        ValueError: A shape or an option is wrong, or the named implementation refuses the call.
        RuntimeError: The named implementation is not installed.
        checkify.JaxRuntimeError: `check` found a fault in an eager call. It names the row.
    """
    scores = checks.array("scores", scores, checks.FLOATS, "N")
    axis = checks.count("axis", axis, least=-scores.ndim)
    if axis >= scores.ndim:
        raise ValueError(f"axis must be below {scores.ndim} for scores {scores.shape}, got {axis}")
    scores = jnp.moveaxis(scores, axis, -1)
    check_width("scores", scores.shape[-1])
    rows, index_dtype = scores.shape[:-1], _index_dtype(index_dtype)
    offsets = windows.checked_offsets(offsets, starts, rows, index_dtype)
    starts, ends = windows.per_row("starts", starts, rows), windows.per_row("ends", ends, rows)
    options = {
        "k": checks.count("k", k),
        "order": checks.one_of("order", order, ORDERS),
        "index_dtype": index_dtype,
        "implementation": implementation,
    }
    if checks.flag("check", check):
        windows.check_rows(_has_nan(scores, starts, ends), starts, ends)

    operands = (scores, starts, ends, offsets)
    if not rows:
        operands = jax.tree.map(lambda x: x[None], operands)
    values, indices = (
        jnp.moveaxis(checkpoint_name(x if rows else x[0], SELECTION), -1, axis)
        for x in _select(options, *operands)
    )
    return values, indices


def check_width(name: str, columns: Any) -> None:
    if isinstance(columns, int) and columns >= 2**31:
        raise ValueError(f"{name} must have fewer than 2**31 entries to select from, got {columns}")


@partial(jax.jit, inline=True)
def _has_nan(scores: jax.Array, starts: jax.Array | None, ends: jax.Array | None) -> jax.Array:
    columns = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    return jnp.where(windows.inside(columns, starts, ends), jnp.isnan(scores), False).any(-1)


def _index_dtype(index_dtype: DTypeLike) -> np.dtype:
    try:
        dtype = np.dtype(index_dtype)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in (np.int32, np.int64):
        raise TypeError(f"index_dtype must be int32 or int64, got {index_dtype!r}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise TypeError("index_dtype must be int32 unless jax_enable_x64 is on, got int64")
    return dtype


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _select(options: dict[str, Any], *operands: Any) -> tuple[jax.Array, jax.Array]:
    results = TOP_K(dict(zip(TOP_K.signature.operands, operands, strict=True)), **options)
    return results["scores"], results["indices"]


@_select.defjvp
def _select_jvp(options: dict[str, Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    *operands, offsets = primals
    values, chosen = _select(options, *operands, None)
    chosen = checkpoint_name(chosen, SELECTION)
    d_values = take_chosen(with_rows_of(chosen, tangents[0]), chosen, 0)
    indices = add_offsets(chosen, offsets)
    return (values, indices), (d_values, zero_from_primal(indices))
