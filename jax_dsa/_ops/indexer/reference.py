"""The indexer's scores and their gradient in plain JAX, one tile of queries by keys at a time."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_dsa._core.chunks import Span, add
from jax_dsa._core.dims import max_dim, min_dim
from jax_dsa._core.numerics import einsum, finite, relu
from jax_dsa._formats.pages import PagedKeys, pages_of, stored
from jax_dsa._formats.quantized import Quantized, factors, product_dtype
from jax_dsa._formats.scores import ChunkScorer
from jax_dsa._formats.window_walk import Chunk, Stretch, Walk, chunk_sizes, part_size
from jax_dsa._ops.indexer.absent import is_seen, paged

type Vectors = jax.Array | Quantized
type Keys = Vectors | PagedKeys

KEYS_PER_SLOT = 16  # In a stretch, which must outweigh the sort of `k` keys that ends it.
_CHUNK_HEADS = 2048  # More queries would walk more keys that only some of them see.
_CHUNK_QUERIES = 128
_USUAL_SLOTS = 4096
_SELECTION_BYTES = 32  # For each score: itself, its rank, its position, and a sort's copies.


def indexer_scores(*, keys: Keys, memory_budget: int, wanted: Any, **rows: Any) -> dict[str, Any]:
    del wanted
    walk, count = plan(rows["q"], keys, memory_budget), keys.shape[1]

    def score(chunk: Chunk, entries: Span) -> jax.Array:
        pages, row = paged(keys, entries), Stretch.whole(entries.size, count)
        scores = score_stretch(pages, chunk, walk.seen_by(chunk), walk.tile, onto=row)
        return jnp.where(is_seen(pages, chunk, row), scores, -jnp.inf)

    like = jax.ShapeDtypeStruct((*rows["q"].shape[:2], count), jnp.float32)
    return {"scores": walk.map(score, rows, like)}


def chunk_scorer(keys: Keys, rows: Mapping[str, Any], budget: int) -> ChunkScorer:
    """Whole rows of scores, for a selector that is not the reference."""

    def score(entries: Span, **chunk: Any) -> jax.Array:
        pages = paged(keys, entries)
        return indexer_scores(keys=pages, memory_budget=budget // 2, wanted=None, **chunk)["scores"]

    return ChunkScorer(score, _SELECTION_BYTES * keys.shape[1], budget // 2)


def plan(q: Vectors, keys: Keys, budget: int, k: int = 0) -> Walk:
    """Scoring and selection work in the same chunks and tiles, to get the same bits."""
    entries, queries, heads, channels = q.shape
    count, slots = keys.shape[1], max(k, _USUAL_SLOTS)
    row_bytes = 8 * heads * (part_size(count) + channels) + 8 * count
    row_bytes += _SELECTION_BYTES * (slots + part_size(count, KEYS_PER_SLOT * slots))
    most = min_dim(_CHUNK_HEADS // max_dim(heads, 1), _CHUNK_QUERIES)
    key_bytes = 8 * channels * part_size(count)
    return Walk(count, heads, chunk_sizes((entries, queries), most, row_bytes, key_bytes, budget))


def score_stretch(
    keys: PagedKeys, chunk: Chunk, stretch: Stretch, tile: int, onto: Stretch
) -> jax.Array:
    """Scores `[b, t, onto.most]`. They are unspecified outside `stretch`, and for absent keys."""
    q, q_scales = factors(chunk["q"])
    weights = _scaled(chunk["weights"].astype(jnp.float32), q_scales)

    def score_tile(part: Stretch) -> jax.Array:
        vectors, scales = factors(_key_tile(keys, part.positions))
        summed = head_sum(_dots(q, vectors), weights)
        return _scaled(summed, None if scales is None else scales[:, None])

    def add_tile(scores: jax.Array, part: Stretch) -> jax.Array:
        update = jax.vmap(lax.dynamic_update_slice_in_dim, (0, 0, 0, None))
        return update(scores, score_tile(part), part.first - onto.first, 1)

    if onto.fits(tile):
        scores = score_tile(onto)
    else:
        scores = jnp.zeros((*q.shape[:2], onto.most + tile), jnp.float32)  # The last may overhang.
        scores = stretch.for_each_part(tile, add_tile, scores)[..., : onto.most]
    return lax.optimization_barrier(scores)  # What follows must not change how this is summed.


def head_sum(products: jax.Array, weights: jax.Array) -> jax.Array:
    """The scores `[..., n]` from the heads' products `[..., H, n]`."""
    return jnp.sum(weights[..., None] * relu(products), axis=-2)


def indexer_scores_backward(
    *, keys: Keys, memory_budget: int, wanted: frozenset[str], **rows: Any
) -> dict[str, jax.Array]:
    walk = plan(rows["q"], keys, memory_budget // 2)

    def add_chunk(totals: dict[str, jax.Array], chunk: Chunk, entries: Span, queries: Span) -> Any:
        pages, is_new = paged(keys, entries), entries.is_new[:, None] & queries.is_new

        def add_tile(totals: dict[str, jax.Array], tile: Stretch) -> dict[str, jax.Array]:
            parts = tile_gradients(
                chunk["q"],
                _key_tile(pages, tile.positions),
                chunk["weights"],
                jax.vmap(lambda x, columns: x[:, columns])(chunk["d_scores"], tile.positions),
                is_new[..., None] & is_seen(pages, chunk, tile),
            )

            def added(name: str, total: jax.Array) -> jax.Array:
                if name in ("d_keys", "d_pool"):
                    return _add_to_pages(total, parts["d_keys"], pages, tile.positions)
                return add(total, parts[name], entries, queries)

            return {name: added(name, total) for name, total in totals.items()}

        return walk.seen_by(chunk).for_each_part(walk.tile, add_tile, totals)

    primals = {"d_q": rows["q"], "d_keys": keys, "d_pool": stored(keys)}
    primals["d_weights"] = rows["weights"]
    totals = {name: jnp.zeros(primals[name].shape, jnp.float32) for name in wanted}
    totals = walk.for_each_chunk(add_chunk, rows, totals)
    return {name: total.astype(primals[name].dtype) for name, total in totals.items()}


def tile_gradients(
    q: Vectors, keys: Vectors, weights: jax.Array, d_scores: jax.Array, visible: jax.Array
) -> dict[str, jax.Array]:
    """The float32 gradients of one tile. Not even a NaN leaks from where it is not `visible`."""
    q, keys = (x.dequantize() if isinstance(x, Quantized) else x for x in (q, keys))
    dots, d_scores, visible = _dots(q, keys), d_scores[:, :, None], visible[:, :, None]
    slopes = weights.astype(jnp.float32)[..., None] * jnp.heaviside(dots, 0.0)
    d_dots = jnp.where(visible, d_scores * slopes, 0)
    q, keys = (finite(x).astype(jnp.float32) for x in (q, keys))
    return {
        "d_q": jnp.einsum("bthn,bnd->bthd", d_dots, keys, precision="highest"),
        "d_keys": jnp.einsum("bthn,bthd->bnd", d_dots, q, precision="highest"),
        "d_weights": jnp.where(visible, d_scores * relu(dots), 0).sum(-1),
    }


def _key_tile(keys: PagedKeys, positions: jax.Array) -> Vectors:
    """Keys `[b, n, D]`. Where a position is on no page, it gets some other key."""
    if 0 in keys.pool.shape[:2]:
        return jax.tree.map(lambda x: jnp.zeros((*positions.shape, x.shape[2]), x.dtype), keys.pool)
    # Without the barrier, XLA on CPU widens the whole pool before the loop over tiles.
    pool, slots = lax.optimization_barrier((keys.pool, _slots(keys, positions)))
    return jax.tree.map(lambda x: x.at[slots].get(mode="clip"), pool)


def _add_to_pages(
    total: jax.Array, tile: jax.Array, keys: PagedKeys, positions: jax.Array
) -> jax.Array:
    """The transpose of `_key_tile`. What lies on no page is dropped."""
    if total.shape[0] == 0:
        return total
    return total.at[_slots(keys, positions)].add(tile, mode="drop", wrap_negative_indices=False)


def _slots(keys: PagedKeys, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    page_size = keys.pool.shape[1]
    return pages_of(positions, keys.page_table, page_size), positions % page_size


def _dots(q: jax.Array, keys: jax.Array) -> jax.Array:
    dtype = product_dtype(q, keys)
    return einsum("bthd,bnd->bthn", q.astype(dtype), keys.astype(dtype))


def _scaled(x: jax.Array, scales: jax.Array | None) -> jax.Array:
    return x if scales is None else x * scales
