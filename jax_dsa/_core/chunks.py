"""Loops over chunks of arrays in bounded memory, for static and symbolic sizes alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.dims import Dim, as_int32, ceil_div, is_symbolic_dim, max_dim, min_dim

_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Span:
    """A stretch of one axis. The last one overlaps the one before it, so nothing is padded."""

    start: Any
    size: Dim
    first_new: Any

    @property
    def positions(self) -> jax.Array:
        return self.start + jnp.arange(self.size, dtype=jnp.int32)

    @property
    def is_new(self) -> jax.Array:
        """Which positions no earlier span covered. Sums must leave out the others."""
        return self.positions >= self.first_new


def for_each_span[C](
    totals: Sequence[Dim], sizes: Sequence[Dim], body: Callable[..., C], carry: C
) -> C:
    """Runs `carry = body(carry, *spans)` over a grid of spans that covers `totals`."""
    if 0 in totals:
        return carry
    if tuple(sizes) == tuple(totals):
        return body(carry, *(Span(jnp.int32(0), size, 0) for size in sizes))
    counts = [ceil_div(total, size) for total, size in zip(totals, sizes, strict=True)]

    def step(index: jax.Array, carry: C) -> C:
        spans: list[Span] = []
        for total, size, count in reversed(list(zip(totals, sizes, counts, strict=True))):
            first_new = lax.rem(index, as_int32(count)) * as_int32(size)
            spans.insert(0, Span(jnp.minimum(first_new, as_int32(total - size)), size, first_new))
            index = lax.div(index, as_int32(count))
        return body(carry, *spans)

    return lax.fori_loop(as_int32(0), as_int32(math.prod(counts)), step, carry)


def take[T](tree: T, *spans: Span) -> T:
    """The part of each array that `spans` cover, along its leading axes."""

    def part(x: jax.Array) -> jax.Array:
        if x.dtype == jnp.float8_e4m3fn:  # On CPU, XLA would first widen the whole array.
            return part(x.view(jnp.uint8)).view(x.dtype)
        sizes = (*(span.size for span in spans), *x.shape[len(spans) :])
        return lax.dynamic_slice(x, _corner(x, spans), sizes, allow_negative_indices=False)

    return jax.tree.map(part, tree)


def put[T](tree: T, parts: T, *spans: Span) -> T:
    """The inverse of `take`."""

    def update(x: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(x, part, _corner(x, spans), allow_negative_indices=False)

    return jax.tree.map(update, tree, parts)


def add[T](tree: T, parts: T, *spans: Span) -> T:
    return put(tree, jax.tree.map(jnp.add, take(tree, *spans), parts), *spans)


def chunk_sizes(entries: Dim, rows: Dim, row_bytes: Dim, budget: int) -> tuple[Dim, Dim]:
    """How many batch entries, and rows of each, fit in `budget`. It is never less than one row."""
    fitting = rows_within(budget, row_bytes)
    chunk_rows = even_size(rows, fitting)
    return even_size(entries, fitting // max_dim(chunk_rows, 1)), chunk_rows


def rows_within(budget: int, row_bytes: Dim) -> Dim:
    """How many rows fit. Symbolic sizes are worked out in 32 bits."""
    if is_symbolic_dim(row_bytes):
        return min(budget, _INT32_MAX) // max_dim(row_bytes, 1)
    return min(budget // max(row_bytes, 1), _INT32_MAX)


def even_size(total: Dim, most: Dim) -> Dim:
    """The size of the fewest spans of at most `most` that cover `total`, with least overlap."""
    most = max_dim(most, 1)
    if is_symbolic_dim(total) or is_symbolic_dim(most) or total == 0:
        return min_dim(total, most)
    return ceil_div(total, ceil_div(total, most))


def map_chunks[R](f: Callable[[Any, Span], R], row_operands: Any, row_bytes: Dim, budget: int) -> R:
    """Applies `f(chunk, batch_span)` to chunks of operands `[B, T, ...]`, and joins the results."""
    entries, rows = jax.tree.leaves(row_operands)[0].shape[:2]
    return map_spans(f, row_operands, chunk_sizes(entries, rows, row_bytes, budget))


def map_spans[R](f: Callable[[Any, Span], R], row_operands: Any, sizes: tuple[Dim, Dim]) -> R:
    """`map_chunks`, for chunks of so many batch entries and rows."""
    totals = jax.tree.leaves(row_operands)[0].shape[:2]
    first = [Span(jnp.int32(0), size, 0) for size in sizes]
    if sizes == totals:
        return f(row_operands, first[0])

    def step(results: R, entries: Span, rows: Span) -> R:
        return put(results, f(take(row_operands, entries, rows), entries), entries, rows)

    parts = jax.eval_shape(lambda operands: f(take(operands, *first), first[0]), row_operands)
    results = jax.tree.map(lambda x: jnp.zeros((*totals, *x.shape[2:]), x.dtype), parts)
    return for_each_span(totals, sizes, step, results)


def _corner(x: jax.Array, spans: Sequence[Span]) -> list[jax.Array]:
    return [span.start for span in spans] + [as_int32(0)] * (x.ndim - len(spans))
