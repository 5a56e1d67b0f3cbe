"""The dense loss and its gradients in plain JAX, one tile of queries by keys at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, add
from jax_dsa._core.numerics import einsum, masked_softmax
from jax_dsa._formats.key_table import KeyTable
from jax_dsa._formats.slots import Arrays, merge_batch
from jax_dsa._formats.window_walk import Chunk, Stretch, Walk, chunk_sizes, part_size
from jax_dsa._formats.windows import inside
from jax_dsa._ops.attention import windows_reference
from jax_dsa._ops.attention.matmuls import add_rows, gather_rows
from jax_dsa._ops.indexer.reference import head_sum, tile_gradients

_TILE_QUERIES = 256  # More would walk more keys that only some of them see.


class _Tile(NamedTuple):
    key_rows: jax.Array  # [b, n]
    index_keys: jax.Array  # [b, n, channels]
    attention: jax.Array  # [b, t, n], like the next two.
    scores: jax.Array
    visible: jax.Array


class _Sums(NamedTuple):
    """Over each query's window."""

    attention: jax.Array
    index_lse: jax.Array
    log_ratios: jax.Array  # Of `attention * (log(attention) - score)`.


@dataclass(frozen=True)
class _Comparison:
    """Attention's weights beside the indexer's scores, for the keys that a chunk sees."""

    walk: Walk
    table: KeyTable  # Attention's keys, with the indexer's in place of values.
    scale: float
    split_over: tuple[str, ...]

    def for_each_tile[C](
        self, chunk: Chunk, entries: Span, body: Callable[[C, _Tile], C], carry: C
    ) -> C:
        def step(carry: C, part: Stretch) -> C:
            key_rows = self.table.rows_of(entries, part.positions)
            keys, index_keys = jax.tree.map(lambda x: gather_rows(x, key_rows), self.table.rows)
            logits = einsum("btghd,bngd->btghn", chunk["q"], keys) * self.scale
            weights = jnp.exp(logits - chunk["lse"][..., None])
            visible = inside(part.positions[:, None], chunk["starts"], chunk["ends"])
            attention = jnp.where(visible, lax.psum(weights.sum((2, 3)), self.split_over), 0)
            dots = einsum("bthd,bnd->bthn", chunk["index_q"], index_keys)
            scores = head_sum(dots, chunk["weights"])
            return body(carry, _Tile(key_rows, index_keys, attention, scores, visible))

        return self.walk.seen_by(chunk).for_each_part(self.walk.tile, step, carry)

    def sums(self, chunk: Chunk, entries: Span) -> _Sums:
        def add_tile(sums: _Sums, tile: _Tile) -> _Sums:
            both = jnp.stack([sums.index_lse, masked_softmax(tile.scores, tile.visible)[1]], -1)
            return _Sums(
                sums.attention + tile.attention.sum(-1),
                masked_softmax(both, both != -jnp.inf)[1],
                sums.log_ratios + divergence(tile.attention, tile.scores),
            )

        zeros = jnp.zeros(chunk["ends"].shape, jnp.float32)
        return self.for_each_tile(chunk, entries, add_tile, _Sums(zeros, zeros - jnp.inf, zeros))


def window_lse(*, keys: jax.Array, **call: Any) -> Arrays:
    return windows_reference.attention(
        table=KeyTable(keys, None), value_dim=0, sinks=None, deterministic=False, **call
    )


def dense_loss(*, wanted: frozenset[str], **call: Any) -> Arrays:
    del wanted
    comparison, rows = _plan(**call)

    def compare(chunk: Chunk, entries: Span) -> jax.Array:
        total, index_lse, log_ratios = comparison.sums(chunk, entries)
        return jnp.where(total == 0, 0, log_ratios / total - jnp.log(total) + index_lse)

    like = jax.ShapeDtypeStruct(rows["ends"].shape, jnp.float32)
    return {"loss": comparison.walk.map(compare, rows, like)}


def dense_loss_backward(*, wanted: frozenset[str], **call: Any) -> Arrays:
    comparison, rows = _plan(**call)

    def add_chunk(totals: Arrays, chunk: Chunk, entries: Span, queries: Span) -> Arrays:
        total, index_lse, _ = (x[..., None] for x in comparison.sums(chunk, entries))
        counts = entries.is_new[:, None, None] & queries.is_new[:, None] & (total != 0)

        def add_tile(totals: Arrays, tile: _Tile) -> Arrays:
            slopes = jnp.exp(tile.scores - index_lse) - tile.attention / total
            parts = tile_gradients(
                chunk["index_q"],
                tile.index_keys,
                chunk["weights"],
                slopes * chunk["d_loss"][..., None],
                tile.visible & counts,
            )

            def added(name: str, total: jax.Array) -> jax.Array:
                if name == "d_index_keys":
                    sums = add_rows(merge_batch(total), tile.key_rows, parts["d_keys"])
                    return sums.reshape(total.shape)
                return add(total, parts[name.replace("index_", "")], entries, queries)

            return {name: added(name, total) for name, total in totals.items()}

        return comparison.for_each_tile(chunk, entries, add_tile, totals)

    primals = {name: call[name.removeprefix("d_")] for name in wanted}
    totals = {name: jnp.zeros(x.shape, jnp.float32) for name, x in primals.items()}
    totals = comparison.walk.for_each_chunk(add_chunk, rows, totals)
    return {name: x.astype(primals[name].dtype) for name, x in totals.items()}


def divergence(target: jax.Array, log_softmax: jax.Array) -> jax.Array:
    return jnp.where(target != 0, target * (jnp.log(target) - log_softmax), 0).sum(-1)


def _plan(
    *,
    index_keys: jax.Array,
    keys: jax.Array,
    scale: float,
    split_over: tuple[str, ...],
    deterministic: bool,
    memory_budget: int,
    **rows: Any,
) -> tuple[_Comparison, Arrays]:
    del deterministic  # No scatter names a key twice.
    entries, queries, groups, heads, channels = rows["q"].shape
    tile = part_size(keys.shape[1])
    row_bytes = 16 * (groups * heads + rows["index_q"].shape[2]) * (tile + channels)
    key_bytes = 12 * tile * (groups * channels + index_keys.shape[2])
    sizes = chunk_sizes((entries, queries), _TILE_QUERIES, row_bytes, key_bytes, memory_budget)
    walk = Walk(keys.shape[1], heads, sizes)
    return _Comparison(walk, KeyTable(keys, index_keys), scale, split_over), rows
