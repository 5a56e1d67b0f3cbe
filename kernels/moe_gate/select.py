"""Chooses each token's best experts, in registers.

Every tensor here has one element for each thread, and a token owns `LANES` adjacent threads. A
value for each expert is a tuple of such tensors, in which lane `l` of chunk `c` is expert
`c * LANES + l`. Flat tensors all get the same layout, so Triton never moves data between threads
except to reduce, and any number of experts costs only its own chunks.
"""

import triton
import triton.language as tl

NO_RANK = tl.constexpr(-(2**31))  # Below the rank of -inf.
_NAN_RANK = tl.constexpr(0x7FC00000)


@triton.jit
def reduce_lanes(chunks: tl.tuple, HOW: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Gives every lane the "max", "min" or "sum" over its token's lanes and chunks."""
    x = chunks[0]
    for c in tl.static_range(1, len(chunks)):
        if HOW == "sum":
            x += chunks[c]
        else:
            x = tl.maximum(x, chunks[c]) if HOW == "max" else tl.minimum(x, chunks[c])
    by_token = tl.reshape(x, (x.shape[0] // LANES, LANES))
    if HOW == "sum":
        reduced = tl.sum(by_token, 1)
    elif HOW == "max":
        reduced = tl.max(by_token, 1)
    else:
        reduced = tl.min(by_token, 1)
    return tl.reshape(tl.broadcast_to(reduced[:, None], by_token.shape), x.shape)


@triton.jit
def rank_of(x: tl.tensor) -> tl.tensor:
    """int32 that order as floats do, NaNs first. No score is -0.0, so this beats `ranks`."""
    return tl.where(x != x, _NAN_RANK, _flip_negative(x.to(tl.int32, bitcast=True)))


@triton.jit
def _value_of(rank: tl.tensor) -> tl.tensor:
    return _flip_negative(rank).to(tl.float32, bitcast=True)


@triton.jit
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def select(ranks: tl.tuple, lane: tl.tensor, K: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Puts the index of the i-th best rank in lane i. The lower index wins a tie."""
    chosen = tl.zeros_like(lane)
    for slot in range(K):
        best = reduce_lanes(ranks, "max", LANES)
        holders: tl.tuple = ()
        for c in tl.static_range(len(ranks)):
            holders += (tl.where(ranks[c] == best, c * LANES + lane, 2**30),)
        winner = reduce_lanes(holders, "min", LANES)
        chosen = tl.where(lane == slot, winner, chosen)
        others: tl.tuple = ()
        for c in tl.static_range(len(ranks)):
            others += (tl.where(c * LANES + lane == winner, NO_RANK, ranks[c]),)
        ranks = others
    return chosen


@triton.jit
def select_close(
    ranks: tl.tuple, lane: tl.tensor, K: tl.constexpr, LANES: tl.constexpr, INDEX_BITS: tl.constexpr
) -> tl.tensor:
    """As `select`, but much quicker when the winners are within about a factor 2 of each other.

    A rank's distance from the best then fits in one word with its index. Those codes are distinct,
    so a winner costs one reduction, and it is removed by letting a subtraction wrap it around.
    """
    FAR: tl.constexpr = 2 ** (32 - INDEX_BITS) - 1
    best = reduce_lanes(ranks, "max", LANES)
    codes: tl.tuple = ()
    for c in tl.static_range(len(ranks)):
        distance = tl.minimum((best - ranks[c]).to(tl.uint32), FAR)
        codes += (distance * 2**INDEX_BITS + (c * LANES + lane).to(tl.uint32),)
    winners = tl.zeros_like(codes[0])
    floor = tl.zeros_like(codes[0])
    for slot in tl.range(K, loop_unroll_factor=min(K, 8)):
        winner = reduce_lanes([code - floor for code in codes], "min", LANES) + floor
        winners = tl.where(lane == slot, winner, winners)
        floor = winner + 1
    chosen = (winners % 2**INDEX_BITS).to(tl.int32)
    if tl.max((floor - 1) >> INDEX_BITS) == FAR:
        chosen = select(ranks, lane, K, LANES)
    return chosen


@triton.jit
def keep_best_groups(
    ranks: tl.tuple,
    lane: tl.tensor,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    KEPT: tl.constexpr,
    BY_TWO: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """Rules out all but the best of at most 32 groups, going by their best one or two experts."""
    group_ranks = tl.full(lane.shape, NO_RANK, tl.int32)
    for group in tl.static_range(GROUPS):
        members: tl.tuple = ()
        for c in tl.static_range(group * SIZE // LANES, ((group + 1) * SIZE - 1) // LANES + 1):
            members += (tl.where((c * LANES + lane) // SIZE == group, ranks[c], NO_RANK),)
        best = reduce_lanes(members, "max", LANES)
        if BY_TWO:
            ties = reduce_lanes([(rank == best).to(tl.int32) for rank in members], "sum", LANES)
            lower = [tl.where(rank == best, NO_RANK, rank) for rank in members]
            second = tl.where(ties > 1, best, reduce_lanes(lower, "max", LANES))
            best = rank_of(_value_of(best) + _value_of(second))
        group_ranks = tl.where(lane == group, best, group_ranks)
    winners = select((group_ranks,), lane, KEPT, LANES)
    kept_bits = reduce_lanes((tl.where(lane < KEPT, 1 << winners, 0),), "sum", LANES)
    kept: tl.tuple = ()
    for c in tl.static_range(len(ranks)):
        own_group = tl.minimum((c * LANES + lane) // SIZE, GROUPS - 1)
        kept += (tl.where((kept_bits >> own_group) & 1 == 1, ranks[c], NO_RANK),)
    return kept
