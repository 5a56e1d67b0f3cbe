"""Copies FP4 or paged vectors of 128 channels to dense FP8, for the queries of a prefill to share.

A program copies tiles of vectors. It marks those that the copy cannot stand for: FP4 vectors
that do not fit (see `fp4`), and keys on no page.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div
from jax_dsa._core.gpu import multiprocessors
from jax_dsa._formats.pages import stored
from jax_dsa._formats.quantized import Quantized, is_fp4
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.indexer import fp4
from jax_dsa.kernels.indexer.key_lookup import (
    Lookup,
    arrays_of,
    column_window,
    locate_tile,
    lookup_arguments,
)

_TILE = 64
_PROGRAMS_PER_MULTIPROCESSOR = 16


def unpack_keys(
    keys: Any, starts: jax.Array | None, ends: jax.Array | None
) -> tuple[Quantized, jax.Array]:
    """FP8 keys `[B, N, 128]`, and whether they stand for all that the windows `[B, T]` reach.

    Keys that lie before or after all windows of their entry are left undefined.
    """
    starts = None if starts is None else starts.min(1)
    ends = None if ends is None else ends.max(1)
    unpacked, misfits = _unpack(keys, starts, ends, is_query=False)
    return unpacked, ~misfits.any(1)


def split_queries(
    q: Quantized, keys: Any, keys_fit: jax.Array, ends: jax.Array | None
) -> tuple[Quantized, jax.Array, jax.Array]:
    """Divides queries between the FP8 copies, where those are exact, and a slow path.

    Returns the FP8 queries, and the `ends` of each path. A query's window is empty on the other.
    """
    fp8_q, q_fits = _unpack_queries(q, keys)
    fits, end = q_fits & keys_fit[:, None], keys.shape[1] if ends is None else ends
    exact_ends, slow_ends = (jnp.where(x, end, 0).astype(jnp.int32) for x in (fits, ~fits))
    return fp8_q, exact_ends, slow_ends


def _unpack_queries(q: Quantized, keys: Any) -> tuple[Quantized, jax.Array]:
    """FP8 queries `[B, T, H, 128]` to go with `unpack_keys(keys)`, and which of `[B, T]` fit."""
    entries, rows, heads, _ = q.shape
    if is_fp4(q):
        flat = jax.tree.map(lambda x: x.reshape(entries, rows * heads, x.shape[3]), q)
        flat, misfits = _unpack(flat, None, None, is_query=True)
        q = jax.tree.map(lambda x: x.reshape(entries, rows, heads, x.shape[2]), flat)
        return q, ~misfits.reshape(entries, rows, heads).any(2)
    if is_fp4(stored(keys)):
        interleaved = q.values.reshape(entries, rows, heads, 4, 8, 4).swapaxes(3, 4)
        q = Quantized(interleaved.reshape(q.shape), q.scales)
    return q, jnp.ones((entries, rows), bool)


def _unpack(
    x: Any, starts: jax.Array | None, ends: jax.Array | None, is_query: bool
) -> tuple[Quantized, jax.Array]:
    entries, count, _ = x.shape
    inputs, sizes, constants = lookup_arguments(x, None, None, starts, ends)
    values, scales = arrays_of(x)
    tiles = ceil_div(count, _TILE)
    shares = min(ceil_div(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(), entries), tiles)
    results = launch(
        unpack_vectors,
        tasks=entries * shares,
        inputs={
            "values": values,
            "scales": scales,
            **{name: inputs[name] for name in ("starts", "ends", "page_table")},
        },
        sizes={"entries": entries, "shares": shares, "count": count, "pages": sizes["pages"]},
        outputs={
            "fp8": jax.ShapeDtypeStruct((entries, count, 128), jnp.float8_e4m3fn),
            "fp8_scales": jax.ShapeDtypeStruct((entries, count, 1), jnp.float32),
            "misfits": jax.ShapeDtypeStruct((entries, count if is_query else shares), jnp.int8),
        },
        TILE=_TILE,
        PAGE_SIZE=constants["PAGE_SIZE"],
        IS_QUERY=is_query,
        num_warps=4,
        num_stages=1,
    )
    return Quantized(results["fp8"], results["fp8_scales"]), results["misfits"]


@triton.jit
def unpack_vectors(
    values: tl.tensor,
    scales: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    page_table: tl.tensor,
    entries: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    pages: tl.tensor,
    fp8: tl.tensor,
    fp8_scales: tl.tensor,
    misfits: tl.tensor,
    TILE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    IS_QUERY: tl.constexpr,
) -> None:
    """`misfits` gets a mark for each vector of queries, and for each task's share of keys."""
    shares, count = read_size(shares), read_size(count)
    lookup = Lookup(starts, ends, page_table, None, None, None, count, read_size(pages), count)
    channel = tl.arange(0, 128)[None, :]
    for task in range(tl.program_id(0), read_size(entries) * shares, tl.num_programs(0)):
        entry = tl.cast(task // shares, tl.int64)
        start, end = column_window(lookup, entry)
        any_misfit = tl.zeros([TILE], tl.int32)
        for tile in range(start // TILE + task % shares, tl.cdiv(end, TILE), shares):
            slot, is_vector = locate_tile(lookup, entry, entry, tile, TILE, PAGE_SIZE, 1)
            misfit = (~is_vector).to(tl.int32)
            if values.dtype.element_ty == tl.uint8:
                codes, exponents = fp4.load_vectors(values, scales, slot, is_vector, 128)
                vectors, scale = fp4.narrow(codes, exponents), fp4.row_scale(exponents)
                if IS_QUERY:
                    misfit |= tl.max(fp4.query_misfits(codes, exponents).to(tl.int32), 1)
                else:
                    misfit |= tl.max(fp4.key_misfits(exponents).to(tl.int32), 1)
            else:
                vectors = tl.load(
                    values + slot[:, None] * 128 + channel, is_vector[:, None], other=0.0
                )
                scale = tl.load(scales + slot, is_vector)
            position = tile * TILE + tl.arange(0, TILE)
            target, inside = entry * count + position, (position >= start) & (position < end)
            tl.store(fp8 + target[:, None] * 128 + channel, vectors, inside[:, None])
            tl.store(fp8_scales + target, scale, inside)
            if IS_QUERY:
                tl.store(misfits + target, misfit, inside)
            any_misfit |= misfit & inside
        if not IS_QUERY:
            tl.store(misfits + task, tl.max(any_misfit))
