"""Loops in plain JAX whose cost follows the windows: chunks of queries, and the keys that they see.

The queries of a chunk share tiles of keys, from the start of their first window to the end of their
last. If that would waste most of the work, as when each decodes another sequence, they go singly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, even_size, for_each_span, put, rows_within, take
from jax_dsa._core.dims import Dim, as_int32, is_symbolic_dim, max_dim, min_dim
from jax_dsa._formats.windows import clipped

type Chunk = dict[str, Any]  # Row operands `[b, t, ...]`, with clipped `starts` and `ends`.

_TILE_KEYS = 256
_HEADS_PER_READ = 32  # Reading a key costs about as much as its products with so many heads.


@dataclass(frozen=True)
class Stretch:
    """The `length` positions from each sequence's `first[b]` on. `most` is a static bound."""

    first: jax.Array
    length: jax.Array
    most: Dim

    @classmethod
    def whole(cls, sequences: Dim, positions: Dim) -> "Stretch":
        return cls(jnp.zeros((sequences,), jnp.int32), as_int32(positions), positions)

    @property
    def positions(self) -> jax.Array:
        """`[b, most]`. Those past the length may lie past the keys too."""
        return self.first[:, None] + jnp.arange(self.most, dtype=jnp.int32)

    def fits(self, size: int) -> bool:
        return _is_at_most(self.most, size)

    def for_each_part[C](self, size: int, body: Callable[[C, "Stretch"], C], carry: C) -> C:
        """Runs `carry = body(carry, part)` over parts of `size` positions, up to the length."""
        if self.fits(size):
            return carry if self.most == 0 else body(carry, self)

        def step(part: jax.Array, carry: C) -> C:
            done = part * size
            length = jnp.minimum(self.length - done, size)
            return body(carry, Stretch(self.first + done, length, size))

        return lax.fori_loop(jnp.int32(0), _parts(self.length, size), step, carry)


@dataclass(frozen=True)
class Walk:
    """How a call's queries go through their windows.

    Attributes:
        positions: How many each sequence has.
        heads: How many of a query's heads share a key.
        sizes: The sequences in a chunk, and the queries of each.
    """

    positions: Dim
    heads: Dim
    sizes: tuple[Dim, Dim]

    @property
    def tile(self) -> int:
        return part_size(self.positions)

    def seen_by(self, chunk: Chunk) -> Stretch:
        starts, ends = chunk["starts"], chunk["ends"]
        if _is_at_most(self.positions, _TILE_KEYS):
            return Stretch.whole(starts.shape[0], self.positions)
        first = jnp.where(starts < ends, starts, as_int32(self.positions)).min(1)
        length = jnp.max(ends - first[:, None], where=starts < ends, initial=0)
        return Stretch(first, length, self.positions)

    def for_each_chunk[C](
        self, body: Callable[[C, Chunk, Span, Span], C], rows: Mapping[str, Any], carry: C
    ) -> C:
        """Runs `carry = body(carry, chunk, entries, queries)` over the row operands."""
        shape, ends = rows["q"].shape[:2], rows["ends"]
        ends = jnp.full(shape, jnp.iinfo(jnp.int32).max, jnp.int32) if ends is None else ends
        are_alike = self.sizes[0] == 1 and (self.sizes[1] == 1 or rows["starts"] is None)
        starts, ends = clipped(rows["starts"], ends, self.positions)
        rows = {**rows, "starts": starts, "ends": ends}

        def together(carry: C, *spans: Span) -> C:
            return body(carry, take(rows, *spans), *spans)

        def together_or_singly(carry: C, entries: Span, queries: Span) -> C:
            chunk = take(rows, entries, queries)

            def one_query(index: jax.Array, carry: C) -> C:
                entry, query = jnp.divmod(index, as_int32(queries.size))
                return together(carry, _one_of(entries, entry), _one_of(queries, query))

            def all_queries(zero: jax.Array, carry: C) -> C:
                # XLA would move work that ignores the counter out of the loop, and always do it.
                windows = {name: chunk[name] + zero for name in ("starts", "ends")}
                return body(carry, chunk | windows, entries, queries)

            # Two loops, of which one is empty. A `cond` would copy the carry.
            singly = self._lie_apart(chunk)
            rounds = jnp.where(singly, 0, as_int32(1))
            carry = lax.fori_loop(jnp.int32(0), rounds, all_queries, carry)
            rounds = jnp.where(singly, as_int32(entries.size * queries.size), 0)
            return lax.fori_loop(jnp.int32(0), rounds, one_query, carry)

        cannot_gain = are_alike or _is_at_most(self.positions, 4 * _TILE_KEYS)
        return for_each_span(
            shape, self.sizes, together if cannot_gain else together_or_singly, carry
        )

    def map[R](self, f: Callable[[Chunk, Span], R], rows: Mapping[str, Any], like: Any) -> R:
        """Joins the results of `f(chunk, entries)`. `like` has their whole shapes and dtypes."""

        def body(results: R, chunk: Chunk, entries: Span, queries: Span) -> R:
            return put(results, f(chunk, entries), entries, queries)

        return self.for_each_chunk(body, rows, jax.tree.map(jnp.zeros_like, like))

    def _lie_apart(self, chunk: Chunk) -> jax.Array:
        """Whether the queries would take less than half the work if they went singly."""
        entries, queries = map(as_int32, self.sizes)
        shared, own = (
            _parts(length, self.tile).astype(jnp.float32)
            for length in (self.seen_by(chunk).length, chunk["ends"] - chunk["starts"])
        )
        read = _HEADS_PER_READ / as_int32(self.heads)
        return 2 * own.sum() * (1 + read) < entries * shared * (queries + read)


def part_size(positions: Dim, most: int = _TILE_KEYS) -> int:
    """That of a tile, by default. A part may overhang the keys, so it need never be symbolic."""
    return most if is_symbolic_dim(positions) else min(positions, most)


def chunk_sizes(
    shape: tuple[Dim, Dim], most: Dim, row_bytes: Dim, entry_bytes: Dim, budget: int
) -> tuple[Dim, Dim]:
    """A `Walk`'s sizes for `shape[B, T]`: up to `most` queries, which fit the budget."""
    fitting = min_dim(rows_within(budget, row_bytes), most)
    queries = even_size(shape[1], fitting)
    entries = min_dim(fitting // max_dim(queries, 1), rows_within(budget // 2, entry_bytes))
    return even_size(shape[0], entries), queries


def _one_of(span: Span, index: jax.Array) -> Span:
    return Span(span.start + index, 1, span.first_new)


def _parts(length: jax.Array, size: int) -> jax.Array:
    return -(-length // size)


def _is_at_most(size: Dim, most: int) -> bool:
    """Whether that is known before the program runs."""
    return not is_symbolic_dim(size) and size <= most
