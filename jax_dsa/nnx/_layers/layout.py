"""Where the tokens of a call put their entries in any cache, and which ones each sees."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core import checks
from jax_dsa._core.dims import Dim, ceil_div
from jax_dsa._core.row_op.sharding import left_to_xla
from jax_dsa._formats.pages import PagedKeys, physical_slots, write_keys
from jax_dsa._formats.windows import causal_ends
from jax_dsa.nnx._layers.caches import size_of
from jax_dsa.nnx._layers.gathering import with_whole_rows
from jax_dsa.nnx._layers.order import Order, order_of, renumbered
from jax_dsa.nnx._layers.runs import delayed, earlier_in_run, without_repeats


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
        compression: The tokens that an entry stands for.
        is_packed: Whether a row may hold several sequences.
        length: The entries in each row or page of the cache, or None if there is no cache.
        page_table: `[B, max_pages]`, if the cache is a pool of pages.
        sequences: `[B, T]` if packed, or else `[B, 1]`: where such a pool keeps a sequence's state.
        context_axis: The mesh axis over which the columns are split. They are then this device's.
        first_column: Where this device's columns begin among all of them.
        order: If the tokens may lie in any order, the one in which they make their entries.
        is_refused: `[B, 1]`: rows that count as padding because they make no sense, if any can.
    """

    positions: jax.Array
    earlier: jax.Array
    columns: jax.Array
    starts: jax.Array
    ends: jax.Array
    compression: int
    is_packed: bool
    length: Dim | None = None
    page_table: jax.Array | None = None
    sequences: jax.Array | None = None
    context_axis: Hashable = None
    first_column: jax.Array | None = None
    order: Order | None = None
    is_refused: jax.Array | None = None

    @property
    def is_cached(self) -> bool:
        return self.length is not None

    @property
    def group_positions(self) -> jax.Array:
        """The position of the entry that a token completes, which is that of its first token."""
        return self.positions - (self.compression - 1)

    @property
    def ordered(self) -> "Layout":
        """The layout of the tokens `in_order`, where each sequence is adjacent and ascending."""
        return self if self.order is None else self._moved(self.order.apply, None)

    def in_order[T](self, tokens: T) -> T:
        return tokens if self.order is None else jax.tree.map(self.order.apply, tokens)

    def as_given[T](self, tokens: T) -> T:
        """Undoes `in_order`."""
        return tokens if self.order is None else jax.tree.map(self.order.undo, tokens)

    def to_columns(self, indices: jax.Array) -> jax.Array:
        """Callers count a call's own tokens along `T`, in whatever order those lie."""
        if self.order is None or self.is_cached:
            return indices
        return renumbered(indices, self.order.ranks)

    def from_columns(self, columns: jax.Array) -> jax.Array:
        if self.order is None or self.is_cached:
            return columns
        return renumbered(columns, self.order.places)

    def showing_refusals(self, out: jax.Array) -> jax.Array:
        if self.is_refused is None:
            return out
        return jnp.where(self.is_refused[..., None], jnp.nan, out)

    def without_padding(self, x: jax.Array) -> jax.Array:
        """Zeroes the padding of `x[B, T, D]`, so that a NaN there reaches no gradient."""
        return jnp.where(self.positions[..., None] < 0, 0, x)

    def write[T](self, stored: T, new: T, columns: jax.Array | None = None) -> T:
        """Puts `new[B, T, D]` into the rows or pages `stored`, and drops what has no place."""
        columns = jnp.broadcast_to(self.columns if columns is None else columns, size_of(new))
        new = jax.tree.map(lambda x, like: x.astype(like.dtype), new, stored)
        if self.page_table is None:
            return jax.tree.map(lambda rows, x: write_rows(rows, x, columns), stored, new)
        return write_keys(stored, new, self._slots(stored, columns))  # type: ignore[type-var]

    def packed(self, new: jax.Array) -> jax.Array:
        """With no cache, the entries that the tokens `new[B, T, D]` complete, in their columns."""
        if self.compression == 1:
            return self.in_order(new)
        # Rounding up keeps a symbolic size above 0.
        return self.write(jnp.zeros_like(new[:, : ceil_div(new.shape[1], self.compression)]), new)

    def read(self, stored: jax.Array, columns: jax.Array) -> jax.Array:
        """The vectors at `columns[B, T, k]`. Those at no place are unspecified."""
        if self.page_table is None:
            return jnp.take_along_axis(stored[:, None], columns[..., None], axis=2, mode="clip")
        return _read_slots(lax.collapse(stored, 0, 2), self._slots(stored, columns))

    def by_column(self, stored: Any) -> Any:
        """A view of the rows or pages `stored` that an op indexes by column."""
        return stored if self.page_table is None else PagedKeys(stored, self.page_table)

    def chosen(self, indices: jax.Array | None, *, are_visible: bool) -> dict[str, Any]:
        """Attention's arguments for the entries at `indices`, or for all that each token sees."""
        if indices is not None and self.first_column is not None:
            indices = indices - self.first_column
        if indices is not None and are_visible:
            return {"indices": indices}
        return {"indices": indices, "starts": self.starts, "ends": self.ends}

    def _slots(self, pool: Any, columns: jax.Array) -> jax.Array:
        assert self.page_table is not None
        return physical_slots(columns, self.page_table, pool.shape[1])

    def _moved(self, move: Callable[[jax.Array], jax.Array], order: Order | None) -> "Layout":
        names = ["positions", "earlier", "columns", "starts", "ends"]
        names += ["sequences"] * (self.is_packed and self.sequences is not None)
        moved: dict[str, Any] = {name: move(getattr(self, name)) for name in names}
        return replace(self, **moved, order=order)


def lay_out(
    x: jax.Array,
    positions: Any,
    compression: int,
    cache: Any,
    *,
    segment_ids: Any,
    page_table: Any,
    starts: Any,
    context_axis: Hashable,
    sequences: Any = None,
    state: Any = None,
) -> Layout:
    """Checks the arguments that place the tokens `x[B, T, D]`.

    `cache` is any part of one that holds entries, and `state` any part that holds rings.
    """
    batch, tokens, _ = x.shape
    if positions is not None:
        positions = per_token("positions", positions, x)
    if segment_ids is not None:
        segment_ids = per_token("segment_ids", segment_ids, x, checked_ids)
    if cache is None:
        _refuse_without_cache(
            page_table=page_table, starts=starts, sequences=sequences, context_axis=context_axis
        )
        if segment_ids is not None:
            return _by_segments(segment_ids, positions, compression)
        if positions is None:
            positions = jnp.arange(tokens, dtype=jnp.int32)[None]
            return _within_call(positions, positions, compression, is_packed=False)
        return _within_call(positions, earlier_in_run(positions), compression, is_packed=True)
    if positions is None:
        raise ValueError("positions must be given with a cache, got None")
    (rows, length), is_packed = size_of(cache), starts is not None
    if page_table is not None:
        page_table = checked_table(page_table, x)
    elif rows != batch:
        raise ValueError(f"cache must have x's {batch} rows, or a page_table, got {rows} rows")

    starts = per_token("starts", starts, x) if is_packed else None
    _check_state(state, rows, page_table, starts, sequences, context_axis)
    if state is None:
        sequences = None
    if sequences is not None:
        sequences = _checked_sequences(sequences, x, is_packed)
        positions = jnp.where((sequences >= 0) & (sequences < size_of(state)[0]), positions, -1)
    order = is_refused = None
    if segment_ids is not None:
        positions = jnp.where(segment_ids == 0, -1, positions)
    if segment_ids is not None and tokens != 1:
        is_refused = _sequences_collide(segment_ids, positions, starts)
        positions = jnp.where(is_refused, -1, positions)
    positions = without_repeats(positions, starts, compression)  # Sorting would break its runs.
    if is_refused is not None:
        order, _ = _order_in_cache(positions, starts)
        positions = order.apply(positions)
        if is_packed:
            starts, sequences = jax.tree.map(order.apply, (starts, sequences))
    earlier = earlier_in_run(positions, starts)
    starts = jnp.zeros_like(positions) if starts is None else starts
    first_column = None
    if context_axis is not None:
        pages = 1 if page_table is None else page_table.shape[1]
        first_column = lax.axis_index(context_axis) * (pages * length)
        starts = starts - first_column
    ends = jnp.where(positions < 0, 0, starts + causal_ends(positions, compression))
    columns = jnp.where(positions % compression == compression - 1, ends - 1, -1)
    placing = length, page_table, sequences, context_axis, first_column
    layout = Layout(positions, earlier, columns, starts, ends, compression, is_packed, *placing)
    if order is None:
        return layout
    return replace(layout._moved(order.undo, order), is_refused=is_refused)


def _by_segments(segment_ids: jax.Array, positions: jax.Array | None, compression: int) -> Layout:
    known = jnp.where(segment_ids == 0, -1, jnp.int32(0) if positions is None else positions)
    order, earlier = order_of(segment_ids, known)
    known = order.apply(known)
    ordered = known + earlier if positions is None else known
    return _within_call(ordered, earlier, compression, is_packed=True)._moved(order.undo, order)


def _order_in_cache(positions: jax.Array, starts: jax.Array | None) -> tuple[Order, jax.Array]:
    return order_of(jnp.zeros_like(positions) if starts is None else starts, positions)


def _sequences_collide(
    segment_ids: jax.Array, positions: jax.Array, starts: jax.Array | None
) -> jax.Array:
    """`[B, 1]`: whether two sequences of a row would overwrite each other."""
    order, earlier = _order_in_cache(positions, starts)
    ids = order.apply(segment_ids)
    return ((earlier > 0) & (ids != delayed(ids, 1))).any(1, keepdims=True)


def _within_call(
    positions: jax.Array, earlier: jax.Array, compression: int, *, is_packed: bool
) -> Layout:
    if compression == 1:
        columns = jnp.arange(positions.shape[1], dtype=jnp.int32)[None]
        ends = jnp.where(positions < 0, 0, columns + 1)
        return Layout(positions, earlier, ends - 1, columns - earlier, ends, 1, is_packed)
    has_key = (positions % compression == compression - 1) & (earlier >= compression - 1)
    has_key &= delayed(positions, compression - 1) == positions - (compression - 1)
    ends = jnp.cumsum(has_key, axis=1, dtype=jnp.int32)
    starts = lax.cummax(jnp.where(earlier == 0, ends, 0), axis=1)
    columns = jnp.where(has_key, ends - 1, -1)
    return Layout(positions, earlier, columns, starts, ends, compression, is_packed)


def checked_tokens(name: str, x: Any, width: int, rows: tuple[Dim, ...] | None = None) -> jax.Array:
    x = checks.array(name, x, checks.FLOATS)
    if x.ndim != 3 or x.shape[2] != width or x.shape[:2] != (rows or x.shape[:2]):
        batch, tokens = rows or ("B", "T")
        raise ValueError(f"{name} must have shape [{batch}, {tokens}, {width}], got {x.shape}")
    return x


def checked_selection(name: str, indices: Any, x: jax.Array) -> jax.Array:
    indices, (batch, tokens, _) = checks.integers(name, indices), x.shape
    if indices.shape[:-1] != (batch, tokens):
        raise ValueError(f"{name} must have shape [{batch}, {tokens}, k], got {indices.shape}")
    return indices


def checked_table(page_table: Any, x: jax.Array) -> jax.Array:
    table, batch = checks.integers("page_table", page_table), x.shape[0]
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(f"page_table must have shape [{batch}, max_pages], got {table.shape}")
    return table


def checked_ids(name: str, ids: Any) -> jax.Array:
    """They keep their type, since large ones would otherwise saturate to the same id."""
    ids = checks.own_integers(name, ids)
    dtype = jax.dtypes.canonicalize_dtype(ids.dtype)
    if dtype != ids.dtype and (ids.astype(dtype) != ids).any():
        raise ValueError(f"{name} must fit {dtype} unless jax_enable_x64 is set, got larger ones")
    return jnp.asarray(ids)


def per_token(
    name: str, values: Any, x: jax.Array, check: Callable[..., jax.Array] = checks.integers
) -> jax.Array:
    values, (batch, tokens, _) = check(name, values), x.shape
    if values.shape not in ((batch, tokens), (1, tokens)):
        raise ValueError(
            f"{name} must have shape {(batch, tokens)} or {(1, tokens)}, got {values.shape}"
        )
    return with_whole_rows(values)


def _checked_sequences(sequences: Any, x: jax.Array, is_packed: bool) -> jax.Array:
    sequences = checks.integers("sequences", sequences)
    shape, condition = (x.shape[:2], "with") if is_packed else (x.shape[:1], "without")
    if sequences.shape != shape:
        raise ValueError(
            f"sequences must have shape {shape} {condition} starts, got {sequences.shape}"
        )
    return with_whole_rows(sequences) if is_packed else sequences[:, None]


def _check_state(
    state: Any, rows: Dim, page_table: Any, starts: Any, sequences: Any, context_axis: Hashable
) -> None:
    if state is None:
        return
    for name, value in {"starts": starts, "sequences": sequences}.items():
        if value is not None and page_table is None:
            raise ValueError(f"{name} must come with a page_table for this layer, got none")
    if sequences is not None:
        return
    if (kept := size_of(state)[0]) != rows:
        raise ValueError(
            f"sequences and page_table must be given for a cache with the state of {kept} "
            "sequences, got no sequences"
        )
    if page_table is not None and context_axis is not None:
        raise ValueError("sequences must be given with page_table and context_axis, got None")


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
def write_rows(rows: jax.Array, new: jax.Array, columns: jax.Array) -> jax.Array:
    """Puts `new[B, T, D]` at `columns[B, T]` of `rows[B, N, D]`, and drops what has no place."""
    if 0 in (*rows.shape, *new.shape):
        return rows

    def write(row: jax.Array, new: jax.Array, columns: jax.Array) -> jax.Array:
        return row.at[columns].set(new, mode="drop", wrap_negative_indices=False)

    # The batch axis stays a batch axis of the scatter, so devices write their own rows.
    sharding = jax.typeof(rows).sharding
    if sharding.mesh.explicit_axes:
        return left_to_xla(jax.vmap(write), sharding)(rows, new, columns)
    return jax.vmap(write)(rows, new, columns)
