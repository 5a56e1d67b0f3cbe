"""The indexer's scores and their gradient, one tile of queries by keys at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._candidates import Candidates
from jax_dsa._chunks import Span, add, chunk_sizes, even_size, for_each_span, map_chunks, take
from jax_dsa._dims import Dim
from jax_dsa._pages import PagedKeys, pages_of, stored
from jax_dsa._quantize import Quantized, factors, product_dtype
from jax_dsa._xla.absent import is_present
from jax_dsa._xla.windows import inside

type Vectors = jax.Array | Quantized
type Keys = Vectors | PagedKeys

_TILE_KEYS = 4096
_SELECTION_BYTES = 24  # For each score: itself, its rank, and a sort's copies of ranks and columns.


@dataclass(frozen=True)
class ChunkScorer:
    """Scores chunks of queries against keys that it holds.

    Attributes:
        score: Given the span of batch entries and the row operands of a chunk, returns its scores.
        row_bytes: The temporary memory of one query.
        budget: The memory that is left for chunks.
    """

    score: Callable[..., jax.Array]
    row_bytes: Dim
    budget: int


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
        summed = jnp.sum(weights[..., None] * _relu(_dots(q, tile)), axis=2)
        summed = _scaled(summed, None if scales is None else scales[:, None])
        visible = inside(columns.positions, starts, ends)
        visible &= is_present(keys, entries, candidates, columns.positions)
        corner = (jnp.int32(0), jnp.int32(0), columns.start)
        return lax.dynamic_update_slice(scores, jnp.where(visible, summed, -jnp.inf), corner)

    scores = jnp.zeros((*q.shape[:2], count), jnp.float32)
    scores = for_each_span([count], [even_size(count, _TILE_KEYS)], score_tile, scores)
    return lax.optimization_barrier(scores)  # What follows must not change how this is summed.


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
        "d_weights": jnp.where(visible, d_scores * _relu(dots), 0).sum(-1),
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
    q, keys = q.astype(dtype), keys.astype(dtype)
    return jnp.einsum(
        "bthd,bnd->bthn", q, keys, precision="highest", preferred_element_type=jnp.float32
    )


def _relu(x: jax.Array) -> jax.Array:
    return jnp.where(x <= 0, 0, x)  # A fused maximum drops NaNs on CPU.


def _scaled(x: jax.Array, scales: jax.Array | None) -> jax.Array:
    return x if scales is None else x * scales
