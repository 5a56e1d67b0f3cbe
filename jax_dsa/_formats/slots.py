"""The slots of `indices[..., T, k]`, each of which names a key or is padding."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_dsa._core.chunks import Span, even_size, for_each_span, put, rows_within, take
from jax_dsa._core.dims import Dim, as_int32, ceil_div, is_symbolic_dim
from jax_dsa._core.errors import Unsupported

type Arrays = dict[str, jax.Array]

# Weights `[R, G, H, k]` and vectors `[R, G, H, D]`, whose product over heads is added to the keys.
type Term = tuple[jax.Array, jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slots:
    """The slots `[R, k]` of a chunk of rows.

    Attributes:
        keys: Rows of a table that holds the keys of every batch entry, or -1.
        lengths: `[R]`: where each row's trailing padding starts.
        is_new: `[R]`: false for a row that an earlier chunk covered. Sums must leave those out.
    """

    keys: jax.Array
    lengths: jax.Array
    is_new: jax.Array

    @property
    def has_key(self) -> jax.Array:
        return self.keys >= 0

    @property
    def new_keys(self) -> jax.Array:
        return jnp.where(self.is_new[:, None], self.keys, -1)


def for_each_chunk(
    step: Callable[..., tuple[Arrays, Arrays]],
    indices: jax.Array,
    rows: Mapping[str, jax.Array | None],
    *,
    keys: Dim,
    sums: Mapping[str, jax.Array],
    row_bytes: Dim,
    memory_budget: int,
) -> Arrays:
    """Runs `results, totals = step(slots, totals, **chunk)` over chunks of `rows[B, T, ...]`.

    Returns the joined results, and for each of `sums[B, N, ...]` a total of its shape and dtype.
    The step sees the totals as float32 tables.
    """
    entries, queries = indices.shape[:2]
    if not is_symbolic_dim(entries * keys) and entries * keys >= 2**31:
        raise Unsupported(f"it takes fewer than 2**31 keys in a batch, got {entries} x {keys}")
    count = entries * queries
    size = even_size(count, rows_within(memory_budget, row_bytes))
    indices, rows = jax.tree.map(merge_batch, (indices, dict(rows)))

    def run(totals: Arrays, span: Span) -> tuple[Arrays, Arrays]:
        chosen = take(indices, span)
        has_key = (chosen >= 0) & (chosen < as_int32(keys))
        first_key = span.positions // as_int32(queries) * as_int32(keys)
        table_rows = jnp.where(has_key, first_key[:, None] + chosen, -1)
        return step(
            Slots(table_rows, row_lengths(has_key), span.is_new), totals, **take(rows, span)
        )

    def body(carry: tuple[Arrays, Arrays], span: Span) -> tuple[Arrays, Arrays]:
        parts, totals = run(carry[1], span)
        return put(carry[0], parts, span), totals

    totals = {name: jnp.zeros(merge_batch(x).shape, jnp.float32) for name, x in sums.items()}
    parts, _ = jax.eval_shape(lambda: run(totals, Span(jnp.int32(0), size, 0)))
    results = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), parts)
    results, totals = for_each_span([count], [size], body, (results, totals))
    return {name: x.reshape(entries, queries, *x.shape[1:]) for name, x in results.items()} | {
        name: totals[name].reshape(x.shape).astype(x.dtype) for name, x in sums.items()
    }


def merge_batch(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def row_lengths(has_key: jax.Array) -> jax.Array:
    """One past the last slot of each row that names a key."""
    ends = jnp.arange(1, has_key.shape[-1] + 1, dtype=jnp.int32)
    return jnp.max(jnp.where(has_key, ends, 0), axis=-1, initial=0)


def padded(indices: jax.Array, multiple: int) -> jax.Array:
    extra = -indices.shape[-1] % multiple
    return jnp.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, extra)], constant_values=-1)


class SplitKV(NamedTuple):
    """Rows of whole tiles of slots. `splits` consecutive rows belong to one query."""

    indices: jax.Array
    lengths: jax.Array | None
    splits: int


def split_kv(indices: jax.Array, keys: Dim, tile: int, tasks: Dim, workers: int) -> SplitKV:
    """Splits the rows of `indices[B, T, k]`, if their `tasks` would leave workers idle."""
    tiles = ceil_div(indices.shape[-1], tile)
    split_tiles = (
        tiles if is_symbolic_dim(tasks) else even_size(tiles, _share(tiles, tasks, workers))
    )
    splits = ceil_div(tiles, split_tiles)
    indices = padded(merge_batch(indices), splits * split_tiles * tile)
    indices = indices.reshape(indices.shape[0] * splits, split_tiles * tile)
    # Finding the lengths takes a launch, which a few short splits cannot win back.
    are_few = not is_symbolic_dim(tasks) and tasks <= workers
    if split_tiles == 1 or (are_few and split_tiles <= 8):
        return SplitKV(indices, None, splits)
    return SplitKV(indices, row_lengths((indices >= 0) & (indices < as_int32(keys))), splits)


def symbolic_slots(indices: jax.Array) -> str | None:
    """Refuses what no kernel can tile."""
    if is_symbolic_dim(indices.shape[-1]):
        return f"indices must have a static number of slots, got {indices.shape}"
    return None


def _share(tiles: int, tasks: int, workers: int) -> int:
    return ceil_div(tiles, max(workers // tasks, 1))
