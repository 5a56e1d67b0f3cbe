"""The indexer's scores and their gradient in plain JAX, one tile of queries by keys at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, add, chunk_sizes, even_size, for_each_span, map_chunks, take
from jax_dsa._core.dims import Dim
from jax_dsa._core.numerics import einsum, relu
from jax_dsa._formats.candidates import Candidates
from jax_dsa._formats.pages import PagedKeys, pages_of, stored
from jax_dsa._formats.quantized import Quantized, factors, product_dtype
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa._formats.windows import inside
from jax_dsa._ops.indexer.absent import is_present

type Vectors = jax.Array | Quantized
type Keys = Vectors | PagedKeys

_TILE_KEYS = 4096
_SELECTION_BYTES = 24  # For each score: itself, its rank, and a sort's copies of ranks and columns.


def indexer_scores(*, keys: Keys, memory_budget: int, wanted: Any, **rows: Any) -> dict[str, Any]:
    del wanted
    scorer = chunk_scorer(keys, rows, memory_budget)
    return map_chunks(
        lambda chunk, entries: {"scores": scorer.score(entries, **chunk)},
        rows,
        scorer.row_bytes,
        scorer.budget,
    )


def chunk_scorer(keys: Keys, rows: dict[str, Any], budget: int) -> ChunkScorer:
    """Scoring and selection work in the same chunks, to get the same bits."""
    return ChunkScorer(partial(chunk_scores, keys), row_bytes(rows["q"], keys), budget)


def row_bytes(q: Vectors, keys: Keys) -> Dim:
    heads, channels = q.shape[2:]
    tile_keys = even_size(keys.shape[1], _TILE_KEYS)
    return (8 * heads + 4 * channels) * tile_keys + _SELECTION_BYTES * keys.shape[1]


def chunk_scores(
    keys: Keys,
    entries: Span,
    *,
    q: Vectors,
    weights: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    candidates: Candidates | None,
) -> jax.Array:
    """Scores a chunk of queries `[b, t, H, D]` against those `entries` of `keys[B, N, D]`."""
    q, q_scales = factors(q)
    weights = _scaled(weights.astype(jnp.float32), q_scales)
    count = keys.shape[1]

    def score_tile(scores: jax.Array, columns: Span) -> jax.Array:
        tile, scales = factors(_key_tile(keys, entries, columns))
        summed = head_sum(_dots(q, tile), weights)
        summed = _scaled(summed, None if scales is None else scales[:, None])
        visible = inside(columns.positions, starts, ends)
        visible &= is_present(keys, entries, candidates, columns.positions)
        corner = (jnp.int32(0), jnp.int32(0), columns.start)
        return lax.dynamic_update_slice(scores, jnp.where(visible, summed, -jnp.inf), corner)

    scores = jnp.zeros((*q.shape[:2], count), jnp.float32)
    scores = for_each_span([count], [even_size(count, _TILE_KEYS)], score_tile, scores)
    return lax.optimization_barrier(scores)  # What follows must not change how this is summed.


def head_sum(products: jax.Array, weights: jax.Array) -> jax.Array:
    """The scores `[..., n]` from the heads' products `[..., H, n]`."""
    return jnp.sum(weights[..., None] * relu(products), axis=-2)


def indexer_scores_backward(
    *,
    q: Vectors,
    keys: Keys,
    weights: jax.Array,
    starts: jax.Array | None,
    ends: jax.Array | None,
    candidates: Candidates | None,
    d_scores: jax.Array,
    memory_budget: int,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    def add_tile(totals: dict[str, jax.Array], *spans: Span) -> dict[str, jax.Array]:
        entries, rows, columns = spans
        q_tile, weights_tile, *window = take((q, weights, starts, ends), entries, rows)
        is_new = entries.is_new[:, None, None] & rows.is_new[:, None] & columns.is_new
        present = is_present(keys, entries, take(candidates, entries, rows), columns.positions)
        parts = tile_gradients(
            q_tile,
            _key_tile(keys, entries, columns),
            weights_tile,
            take(d_scores, *spans),
            is_new & present & inside(columns.positions, *window),
        )

        def added(name: str, total: jax.Array) -> jax.Array:
            if name == "d_pool":
                return _add_to_pages(total, parts["d_keys"], keys, entries, columns)
            return add(total, parts[name], entries, columns if name == "d_keys" else rows)

        return {name: added(name, total) for name, total in totals.items()}

    primals = {"d_q": q, "d_keys": keys, "d_pool": stored(keys), "d_weights": weights}
    entries, rows, count = d_scores.shape
    sizes = chunk_sizes(entries, rows, 2 * row_bytes(q, keys), memory_budget)
    totals = {name: jnp.zeros(primals[name].shape, jnp.float32) for name in wanted}
    totals = for_each_span(d_scores.shape, (*sizes, even_size(count, _TILE_KEYS)), add_tile, totals)
    return {name: total.astype(primals[name].dtype) for name, total in totals.items()}


def tile_gradients(
    q: Vectors, keys: Vectors, weights: jax.Array, d_scores: jax.Array, visible: jax.Array
) -> dict[str, jax.Array]:
    """The float32 gradients of one tile. Not even a NaN leaks from where it is not `visible`."""
    q, keys = (x.dequantize() if isinstance(x, Quantized) else x for x in (q, keys))
    dots, d_scores, visible = _dots(q, keys), d_scores[:, :, None], visible[:, :, None]
    slopes = weights.astype(jnp.float32)[..., None] * jnp.heaviside(dots, 0.0)
    d_dots = jnp.where(visible, d_scores * slopes, 0)
    q, keys = (jnp.where(jnp.isfinite(x), x, 0).astype(jnp.float32) for x in (q, keys))
    return {
        "d_q": jnp.einsum("bthn,bnd->bthd", d_dots, keys, precision="highest"),
        "d_keys": jnp.einsum("bthn,bthd->bnd", d_dots, q, precision="highest"),
        "d_weights": jnp.where(visible, d_scores * relu(dots), 0).sum(-1),
    }


def _key_tile(keys: Keys, entries: Span, columns: Span) -> Vectors:
    """Keys `[b, n, D]`. Where a position is on no page, it gets some other key."""
    if not isinstance(keys, PagedKeys):
        return take(keys, entries, columns)
    pages, page_size, _ = keys.pool.shape
    if pages == 0:
        return jax.tree.map(
            lambda x: jnp.zeros((entries.size, columns.size, x.shape[2]), x.dtype), keys.pool
        )
    page = pages_of(columns.positions[None], take(keys.page_table, entries), page_size)
    offset = columns.positions % page_size
    return jax.tree.map(lambda x: x.at[page, offset].get(mode="clip"), keys.pool)


def _add_to_pages(
    total: jax.Array, tile: jax.Array, keys: Any, entries: Span, columns: Span
) -> jax.Array:
    """The transpose of `_key_tile` for `PagedKeys`. What lies on no page is dropped."""
    pages, page_size, _ = total.shape
    if pages == 0:
        return total
    page = pages_of(columns.positions[None], take(keys.page_table, entries), page_size)
    places = total.at[page, columns.positions % page_size]
    return places.add(tile, mode="drop", wrap_negative_indices=False)


def _dots(q: jax.Array, keys: jax.Array) -> jax.Array:
    dtype = product_dtype(q, keys)
    return einsum("bthd,bnd->bthn", q.astype(dtype), keys.astype(dtype))


def _scaled(x: jax.Array, scales: jax.Array | None) -> jax.Array:
    return x if scales is None else x * scales
