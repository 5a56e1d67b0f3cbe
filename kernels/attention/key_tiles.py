"""The gradients of keys and values under whole windows.

A program keeps a tile of keys and walks the tiles of queries that see it, so nothing is added
atomically and the order of every sum is fixed.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import Dim, as_int32, ceil_div
from jax_dsa._formats.windows import clipped
from jax_dsa.kernels.attention.query_tiles import has_nan, locate_rows, outer_step
from jax_dsa.kernels.attention.tile_backward import Heads, load_heads
from jax_dsa.kernels.attention.tiling import Tiling
from jax_dsa.kernels.common.launch import read_size, read_window
from jax_dsa.kernels.common.tiles import LOG2_E, load_tile, store_tile


def plan_walks(starts: jax.Array | None, ends: jax.Array, keys: Dim, tiling: Tiling) -> jax.Array:
    """`[B, key tiles, 4]`: the range of query tiles that see each, and that see all of it."""
    entries, queries = ends.shape
    tiles = ceil_div(queries, tiling.QUERIES)
    member = jnp.minimum(jnp.arange(tiles * tiling.QUERIES, dtype=jnp.int32), as_int32(queries - 1))
    starts, ends = (
        x[:, member].reshape(entries, 1, tiles, tiling.QUERIES) for x in clipped(starts, ends, keys)
    )
    first = jnp.min(starts, -1, where=starts < ends, initial=jnp.iinfo(jnp.int32).max)
    last = jnp.max(ends, -1, where=starts < ends, initial=0)
    low = jnp.arange(ceil_div(keys, tiling.KEYS), dtype=jnp.int32)[:, None] * tiling.KEYS
    high = low + tiling.KEYS

    def hull(is_in: jax.Array) -> tuple[jax.Array, jax.Array]:
        tile = jnp.arange(tiles, dtype=jnp.int32)
        end = jnp.where(is_in, tile + 1, 0).max(-1)
        return jnp.where(is_in, tile, end[..., None]).min(-1), end

    start, end = hull((first < high) & (last > low))
    sees_whole = (starts.max(-1) <= low) & (ends.min(-1) >= high)
    inner = hull(sees_whole)
    has_range = (inner[1] > 0) & (inner[1] - inner[0] == sees_whole.sum(-1))
    return jnp.stack([start, end, *(jnp.where(has_range, x, start) for x in inner)], -1)


@triton.jit
def differentiate_keys(
    q: tl.tensor,
    d_out: tl.tensor,
    shift: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    walks: tl.tensor,
    queries: tl.tensor,
    key_count: tl.tensor,
    tasks: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    heads, count = Heads(q, d_out, shift, bias), read_size(key_count)
    for task in range(tl.program_id(0), read_size(tasks), tl.num_programs(0)):
        tile, group = task // TILING.GROUPS, task % TILING.GROUPS
        entry = tile // tl.cdiv(count, TILING.KEYS)
        position = tile % tl.cdiv(count, TILING.KEYS) * TILING.KEYS + tl.arange(0, TILING.KEYS)
        rows, is_key = (
            (tl.cast(entry, tl.int64) * count + position) * TILING.GROUPS + group,
            position < count,
        )
        key = load_tile(keys, rows, is_key, 0, TILING.CHANNELS, TILING.PADDED_CHANNELS)
        value = load_tile(values, rows, is_key, 0, TILING.VALUE_DIM, TILING.PADDED_VALUE_DIM)
        held = key, value, position, entry, group, read_size(queries), count
        walk = walks + tl.cast(tile, tl.int64) * 4

        sums = _walk(heads, starts, ends, held, walk, SCALE, TILING, False)
        # A NaN may have come through a weight of 0.
        if _store(d_keys, d_values, rows, is_key, sums, TILING):
            tl.debug_barrier()
            sums = _walk(heads, starts, ends, held, walk, SCALE, TILING, True)
            _store(d_keys, d_values, rows, is_key, sums, TILING)


@triton.jit
def _store(
    d_keys: tl.tensor,
    d_values: tl.tensor,
    rows: tl.tensor,
    is_key: tl.tensor,
    sums: tl.tuple,
    TILING: tl.constexpr,
) -> tl.tensor:
    """Do the wanted sums hold a NaN? The compiler drops the work for one that is not wanted."""
    d_key, d_value = sums
    is_spoilt = tl.full([], False, tl.int1)
    if d_keys is not None:
        store_tile(d_keys, rows, is_key, 0, TILING.CHANNELS, d_key)
        is_spoilt |= has_nan(d_key)
    if d_values is not None:
        store_tile(d_values, rows, is_key, 0, TILING.VALUE_DIM, d_value)
        is_spoilt |= has_nan(d_value)
    return is_spoilt


@triton.jit
def _walk(
    heads: Heads,
    starts: tl.tensor,
    ends: tl.tensor,
    held: tl.tuple,
    walk: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
    FINITE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    STAGES: tl.constexpr = 1 if FINITE else TILING.STAGES
    start, end = tl.load(walk), tl.load(walk + 1)
    inner_start, inner_end = tl.load(walk + 2), tl.load(walk + 3)
    d_key, d_value = tl.zeros(held[0].shape, tl.float32), tl.zeros(held[1].shape, tl.float32)
    for tile in tl.range(inner_start, inner_end, num_stages=STAGES):
        d_key, d_value = _add_queries(
            d_key, d_value, heads, None, None, held, tile, SCALE, TILING, FINITE
        )
    for count in tl.range(start, end - (inner_end - inner_start), num_stages=STAGES):
        edge = outer_step(count, inner_start, inner_end)
        d_key, d_value = _add_queries(
            d_key, d_value, heads, starts, ends, held, edge, SCALE, TILING, FINITE
        )
    return d_key, d_value


@triton.jit
def _add_queries(
    d_key: tl.tensor,
    d_value: tl.tensor,
    heads: Heads,
    starts: tl.tensor,
    ends: tl.tensor,
    held: tl.tuple,
    tile: tl.tensor,
    SCALE: tl.constexpr,
    TILING: tl.constexpr,
    FINITE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The products are `[keys, rows]`. Without `ends`, every query sees every key."""
    key, value, position, entry, group, queries, count = held
    tile += entry * tl.cdiv(queries, TILING.QUERIES)
    _, query, vector, is_row = locate_rows(tile, group, queries, TILING)
    q, d_out, shift, bias = load_heads(heads, vector, is_row, TILING, FINITE)
    weights = tl.exp2(tl.dot(key, q.T) * (SCALE * LOG2_E) - shift[None, :])
    d_dots = weights * (tl.dot(value, d_out.T) * SCALE + bias[None, :])
    if ends is not None:
        start, end = read_window(starts, ends, query, count)
        is_owned = (position[:, None] >= start[None, :]) & (position[:, None] < end[None, :])
        weights, d_dots = tl.where(is_owned, weights, 0), tl.where(is_owned, d_dots, 0)
    return tl.dot(d_dots.to(q.dtype), q, d_key), tl.dot(weights.to(q.dtype), d_out, d_value)
