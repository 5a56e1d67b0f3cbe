"""Where the tokens of a call put their entries in any cache, and which ones each sees."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, ceil_div, is_symbolic_dim
from jax_dsa._formats.pages import PagedKeys, physical_slots, write_keys
from jax_dsa._formats.windows import causal_ends
from jax_dsa.nnx._layers.parameters import with_whole_rows
from jax_dsa.nnx._layers.runs import earlier_in_run, without_repeats


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    """Columns count entries along a row of the batch, of the cache or of the page table.

    An entry is what a cache holds for one token, or for one group of compressed tokens.

    Attributes:
        positions: `[B, T]`: each token's place in its sequence, or a negative number for padding.
        earlier: How many tokens of its sequence come before it in this call.
        columns: Where it puts an entry. It is negative if the token completes none here.
        starts: The first column that it sees.
        ends: One past the last.
        page_table: `[B, max_pages]`, if the cache is a pool of pages.
        context_axis: The mesh axis over which the columns are split. They are then this device's.
        first_column: Where this device's columns begin among all of them.
    """

    positions: jax.Array
    earlier: jax.Array
    columns: jax.Array
    starts: jax.Array
    ends: jax.Array
    page_table: jax.Array | None = None
    context_axis: Hashable = field(default=None, metadata={"static": True})
    first_column: jax.Array | None = None

    def without_padding(self, x: jax.Array) -> jax.Array:
        """Zeroes the padding of `x[B, T, D]`, so that a NaN there reaches no gradient."""
        return jnp.where(self.positions[..., None] < 0, 0, x)

    def write[T](self, stored: T, new: T, columns: jax.Array | None = None) -> T:
        """Puts `new[B, T, D]` into the rows or pages `stored`, and drops what has no place."""
        columns = self.columns if columns is None else columns
        columns = jnp.broadcast_to(columns, _first_leaf(new).shape[:2])
        new = jax.tree.map(lambda x, like: x.astype(like.dtype), new, stored)
        if self.page_table is None:
            return jax.tree.map(lambda rows, x: _write_rows(rows, x, columns), stored, new)
        return write_keys(stored, new, self._slots(stored, columns))  # type: ignore[type-var]

    def packed(self, new: jax.Array, compression: int) -> jax.Array:
        """With no cache, the entries that the tokens `new[B, T, D]` complete, in their columns."""
        columns = ceil_div(new.shape[1], compression)  # Rounding up keeps a symbolic size above 0.
        return self.write(jnp.zeros_like(new[:, :columns]), new)

    def read(self, stored: jax.Array, columns: jax.Array) -> jax.Array:
        """The vectors at `columns[B, T, k]`. Those at no place are unspecified."""
        if self.page_table is None:
            return jnp.take_along_axis(stored[:, None], columns[..., None], axis=2, mode="clip")
        return _read_slots(lax.collapse(stored, 0, 2), self._slots(stored, columns))

    def by_column(self, stored: Any) -> Any:
        """A view of the rows or pages `stored` that an op indexes by column."""
        return stored if self.page_table is None else PagedKeys(stored, self.page_table)

    def _slots(self, pool: Any, columns: jax.Array) -> jax.Array:
        assert self.page_table is not None
        return physical_slots(columns, self.page_table, pool.shape[1])


def lay_out(
    x: jax.Array,
    positions: Any,
    compression: int,
    cache: Any,
    *,
    page_table: Any,
    starts: Any,
    context_axis: Hashable,
) -> Layout:
    """Checks the arguments that place the tokens `x[B, T, D]`. `cache` is any part of one."""
    batch, tokens, _ = x.shape
    if cache is None:
        _refuse_without_cache(page_table=page_table, starts=starts, context_axis=context_axis)
        if positions is None:
            positions = jnp.arange(tokens, dtype=jnp.int32)[None]
            return _within_call(positions, positions, compression)
        positions = _per_token("positions", positions, x)
        return _within_call(positions, earlier_in_run(positions), compression)
    if positions is None:
        raise ValueError("positions must be given with a cache, got None")
    rows, length = _first_leaf(cache).shape[:2]
    if page_table is not None:
        page_table = checks.integers("page_table", page_table)
        if page_table.ndim != 2 or page_table.shape[0] != batch:
            raise ValueError(
                f"page_table must have shape [{batch}, max_pages], got {page_table.shape}"
            )
        length *= page_table.shape[1]
    elif rows != batch:
        raise ValueError(f"cache must have x's {batch} rows, or a page_table, got {rows} rows")
    if compression > 1 and context_axis is not None:
        raise ValueError(f"context_axis must be None for compressed keys, got {context_axis!r}")
    if compression > 1 and starts is not None and page_table is None:
        raise ValueError("starts must come with a page_table for compressed keys, got none")

    positions = _per_token("positions", positions, x)
    starts = None if starts is None else _per_token("starts", starts, x)
    positions = without_repeats(positions, starts, compression)
    earlier = earlier_in_run(positions, starts)
    starts = jnp.zeros_like(positions) if starts is None else starts
    first_column = None
    if context_axis is not None:
        first_column = lax.axis_index(context_axis) * length
        starts = starts - first_column
    ends = jnp.where(positions < 0, 0, starts + causal_ends(positions, compression))
    columns = jnp.where(positions % compression == compression - 1, ends - 1, -1)
    return Layout(positions, earlier, columns, starts, ends, page_table, context_axis, first_column)


def _within_call(positions: jax.Array, earlier: jax.Array, compression: int) -> Layout:
    if compression == 1:
        columns = jnp.arange(positions.shape[1], dtype=jnp.int32)[None]
        ends = jnp.where(positions < 0, 0, columns + 1)
        return Layout(positions, earlier, ends - 1, columns - earlier, ends)
    has_key = (positions % compression == compression - 1) & (earlier >= compression - 1)
    ends = jnp.cumsum(has_key, axis=1, dtype=jnp.int32)
    starts = lax.cummax(jnp.where(earlier == 0, ends, 0), axis=1)
    return Layout(positions, earlier, jnp.where(has_key, ends - 1, -1), starts, ends)


def checked_tokens(name: str, x: Any, width: int, rows: tuple[Dim, ...] | None = None) -> jax.Array:
    x = checks.array(name, x, checks.FLOATS)
    if x.ndim != 3 or x.shape[2] != width or x.shape[:2] != (rows or x.shape[:2]):
        batch, tokens = rows or ("B", "T")
        raise ValueError(f"{name} must have shape [{batch}, {tokens}, {width}], got {x.shape}")
    return x


def filled_cache[T](rows: Dim, length: Dim, entry: T) -> T:
    for name, size in (("rows", rows), ("length", length)):
        if not is_symbolic_dim(size):
            checks.count(name, size, least=1)
    return jax.tree.map(lambda x: lax.broadcast(x, (rows, length)), entry)


def check_cache(cache: Any, init_cache: Any) -> None:
    """Checks that `cache` is None, or is what `init_cache` makes at some size."""

    def form(tree: Any) -> Any:
        return jax.tree.map(lambda x: f"{x.dtype}[..., {x.shape[-1]}]", tree)

    if cache is None:
        return
    expected = form(jax.eval_shape(lambda: init_cache(1, 1)))
    is_arrays = all(getattr(x, "ndim", None) == 3 for x in jax.tree.leaves(cache))
    if not is_arrays or form(cache) != expected:
        got = form(cache) if is_arrays else type(cache).__name__
        raise TypeError(f"cache must be {expected}, as init_cache makes it, got {got}")
    sizes = jax.tree.map(lambda x: x.shape[:2], cache)
    rows, length = _first_leaf(cache).shape[:2]
    expected = jax.tree.map(lambda x: x.shape[:2], jax.eval_shape(lambda: init_cache(rows, length)))
    if sizes != expected:
        raise ValueError(f"cache must have the rows and lengths {expected}, got {sizes}")


def _per_token(name: str, values: Any, x: jax.Array) -> jax.Array:
    values, (batch, tokens, _) = checks.integers(name, values), x.shape
    if values.shape not in ((batch, tokens), (1, tokens)):
        raise ValueError(
            f"{name} must have shape {(batch, tokens)} or {(1, tokens)}, got {values.shape}"
        )
    return with_whole_rows(values)


def _refuse_without_cache(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} must be None when there is no cache")


# These two are jitted, since under explicit axes JAX would compile them anew on each eager call.
@jax.jit
def _read_slots(table: jax.Array, slots: jax.Array) -> jax.Array:
    sharding = jax.typeof(slots).sharding
    return table.at[slots].get(
        mode="clip", out_sharding=sharding if sharding.mesh.explicit_axes else None
    )


@jax.jit
def _write_rows(rows: jax.Array, new: jax.Array, columns: jax.Array) -> jax.Array:
    if 0 in (*rows.shape, *new.shape):
        return rows

    def write(row: jax.Array, new: jax.Array, columns: jax.Array) -> jax.Array:
        return row.at[columns].set(new, mode="drop", wrap_negative_indices=False)

    # The batch axis stays a batch axis of the scatter, so devices write their own rows.
    sharding = jax.typeof(rows).sharding
    if sharding.mesh.explicit_axes:
        return jax.sharding.auto_axes(jax.vmap(write), out_sharding=sharding)(rows, new, columns)
    return jax.vmap(write)(rows, new, columns)


def _first_leaf(tree: Any) -> jax.Array:
    return jax.tree.leaves(tree)[0]
