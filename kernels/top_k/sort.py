"""Puts each row's winners best first: one program sorts one row in registers.

It is a radix sort with two digits of 16 bits. Each pass sorts 32-bit words that hold a digit above
the slot that it came from, which makes the pass stable and carries the payload for nothing.
"""

from collections.abc import Mapping

import jax
import triton
import triton.language as tl

from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.top_k.ranks import rank_of


def best_first(
    winners: Mapping[str, jax.Array], outputs: Mapping[str, jax.ShapeDtypeStruct | None]
) -> dict[str, jax.Array]:
    """Sorts winners `[B, T, k]` that ascend by index. Unused slots are last, and stay last."""
    entries, rows, k = winners["scores"].shape
    slots = max(triton.next_power_of_2(k), 512)
    return launch(
        sort_rows,
        tasks=entries * rows,
        inputs={"unsorted_scores": winners["scores"], "unsorted_indices": winners.get("indices")},
        sizes={"rows": entries * rows, "k": k},
        outputs=outputs,
        LEVELS=slots.bit_length() - 1,
        num_warps=slots // 512,
        num_stages=1,
    )


@triton.jit
def sort_rows(
    unsorted_scores: tl.tensor,
    unsorted_indices: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    scores: tl.tensor,
    indices: tl.tensor,
    LEVELS: tl.constexpr,
) -> None:
    BITS: tl.constexpr = unsorted_scores.dtype.element_ty.primitive_bitwidth
    rows, k = read_size(rows), read_size(k)
    slot = tl.arange(0, 1 << LEVELS)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        first = tl.cast(row, tl.int64) * k
        origin = slot
        for shift in tl.range(0, BITS, 16, loop_unroll_factor=1):
            values = tl.load(unsorted_scores + first + origin, origin < k, other=float("-inf"))
            worse = (-rank_of(values) << 32 - BITS) ^ -(1 << 31)  # Ascends as an unsigned number.
            digit = worse >> 32 - BITS + shift & 0xFFFF
            order = _sorted(digit << LEVELS | slot, LEVELS) & ((1 << LEVELS) - 1)
            origin = tl.gather(origin, order, 0)
        if scores is not None:
            values = tl.load(unsorted_scores + first + origin, origin < k)
            tl.store(scores + first + slot, values, slot < k)
        if indices is not None:
            chosen = tl.load(unsorted_indices + first + origin, origin < k)
            tl.store(indices + first + slot, chosen, slot < k)


@triton.jit
def _sorted(x: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """A bitonic sort. A run that must descend is inverted, so that every merge ascends.

    Triton spreads a tensor over the threads round-robin. Sorting its transpose puts the near
    partners, which meet most often, in the registers of one thread.
    """
    REGISTER_BITS: tl.constexpr = 4
    THREAD_BITS: tl.constexpr = LEVELS - REGISTER_BITS
    place = tl.arange(0, 1 << LEVELS)
    position = (place << REGISTER_BITS | place >> THREAD_BITS) & ((1 << LEVELS) - 1)
    for level in tl.range(1, LEVELS + 1, loop_unroll_factor=1):
        inverted = -(position >> level & 1)
        x ^= inverted
        for bit in tl.static_range(LEVELS - 1, -1, -1):
            if bit < level:
                x = _order_pairs(x, 1 << (bit + THREAD_BITS) % LEVELS)
        x ^= inverted
    return x.reshape(1 << REGISTER_BITS, 1 << THREAD_BITS).T.reshape(1 << LEVELS)


@triton.jit
def _order_pairs(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    pairs = x.reshape(x.shape[0] // (2 * DISTANCE), 2, DISTANCE)
    partner = (tl.xor_sum(pairs, 1, keep_dims=True) ^ pairs).reshape(x.shape)
    is_first = tl.arange(0, x.shape[0]) & DISTANCE == 0
    return tl.where(is_first, tl.minimum(x, partner), tl.maximum(x, partner))
