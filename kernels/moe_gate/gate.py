"""Expert gating in one kernel: a block routes a few tokens, each on threads of its own.

1. Score. A warp activates all of a token's logits, unless a table chooses and no sum needs them.
2. Choose, from the table or by rank. Lane i now holds the expert of slot i.
3. Weigh. Each lane activates its own expert's logit, and the token's lanes share their sum.

Tensors are laid out as `select` describes.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jax_dsa._core.dims import ceil_div, is_symbolic_dim
from jax_dsa.kernels.common.launch import launch, read_size
from jax_dsa.kernels.moe_gate.select import (
    NO_RANK,
    keep_best_groups,
    rank_of,
    reduce_lanes,
    select,
    select_close,
)

_WARP = 32
_FEW_TOKENS = 1024  # Up to here latency decides, and each token gets a whole warp.
_LOG2_E = tl.constexpr(1.4426950408889634)


def moe_gate(
    *,
    logits: jax.Array,
    token_ids: jax.Array | None,
    expert_table: jax.Array | None,
    bias: jax.Array | None,
    k: int,
    activation: str,
    scale: float,
    renormalize: bool,
    epsilon: float,
    num_groups: int,
    top_groups: int,
    wanted: frozenset[str],
) -> dict[str, jax.Array]:
    """Routes `logits[B, T, E]`, with `bias[B, E]` or `token_ids[B, T]` and a table `[B, V, k]`."""
    entries, rows, experts = logits.shape
    if top_groups == num_groups:
        num_groups = top_groups = 1
    scores_all = expert_table is None or activation == "softmax" or "scores" in wanted
    slots = triton.next_power_of_2(k)
    is_few = not is_symbolic_dim(entries * rows) and entries * rows <= _FEW_TOKENS
    lanes = max(slots, _WARP) if scores_all or is_few else slots
    # A token that is spread over several warps would need barriers to reduce.
    warps = 1 if lanes > _WARP else 4
    tokens_per_block = max(warps * _WARP // lanes, 1)
    types = {
        "weights": jax.ShapeDtypeStruct((entries, rows, k), logits.dtype),
        "experts": jax.ShapeDtypeStruct((entries, rows, k), jnp.int32),
        "scores": jax.ShapeDtypeStruct(logits.shape, jnp.float32),
    }
    return launch(
        route_tokens,
        tasks=ceil_div(entries * rows, tokens_per_block),
        inputs={"logits": logits, "token_ids": token_ids, "table": expert_table, "bias": bias},
        sizes={
            "tokens": entries * rows,
            "entry_tokens": rows,
            "vocabulary": 1 if expert_table is None else expert_table.shape[1],
        },
        outputs={name: types[name] if name in wanted else None for name in types},
        EXPERTS=experts,
        K=k,
        ACTIVATION=activation,
        SCALE=scale,
        RENORMALIZE=renormalize,
        EPSILON=epsilon,
        GROUPS=num_groups,
        TOP_GROUPS=top_groups,
        BATCHED=entries != 1,
        CHUNKS=ceil_div(experts, lanes) if scores_all else 0,
        PREFETCH=is_few and not scores_all,
        INDEX_BITS=(ceil_div(experts, lanes) * lanes - 1).bit_length(),
        SLOTS=slots,
        LANES=lanes,
        TOKENS=tokens_per_block,
        num_warps=warps,
        num_stages=1,
        # Experts must rank by the rounded score plus the bias, not by a fused multiply-add.
        backend_options={"enable_fp_fusion": False},
    )


@triton.jit
def route_tokens(
    logits: tl.tensor,
    token_ids: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    entry_tokens: tl.tensor,
    vocabulary: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    scores: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SCALE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EPSILON: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BATCHED: tl.constexpr,
    CHUNKS: tl.constexpr,
    PREFETCH: tl.constexpr,
    INDEX_BITS: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token_count, table_rows = read_size(tokens), read_size(vocabulary)
    thread = tl.arange(0, TOKENS * LANES)
    lane = thread % LANES
    for first in range(tl.program_id(0) * TOKENS, token_count, tl.num_programs(0) * TOKENS):
        # Spare threads repeat the last token, and store what its own threads do.
        token = tl.minimum(first + thread // LANES, token_count - 1).to(tl.int64)
        entry = token // read_size(entry_tokens) if BATCHED else 0
        row = logits + token * EXPERTS

        # Score.
        xs: tl.tuple = ()
        for c in tl.static_range(CHUNKS):
            x = tl.load(row + c * LANES + lane, c * LANES + lane < EXPERTS, -float("inf"))
            xs += (x.to(tl.float32),)
        peak, total = 0.0, 1.0
        if ACTIVATION == "softmax":
            peak = reduce_lanes(xs, "max", LANES)
            total = reduce_lanes([tl.exp(x - peak) for x in xs], "sum", LANES)
        ranks: tl.tuple = ()
        for c in tl.static_range(CHUNKS):
            column = c * LANES + lane
            merit = _activate(xs[c], peak, total, ACTIVATION)
            if scores is not None:
                tl.store(scores + token * EXPERTS + column, merit, column < EXPERTS)
            if bias is not None:
                merit += tl.load(bias + entry * EXPERTS + column, column < EXPERTS)
            ranks += (tl.where(column < EXPERTS, rank_of(merit), NO_RANK),)

        # Choose.
        is_real = lane < K
        if table is not None:
            token_id = tl.load(token_ids + token)
            if PREFETCH:
                # Loads spread over the row bring it into L1 while the table is being read.
                early_column = lane * EXPERTS // LANES
                early = tl.load(row + early_column)
                tl.debug_barrier()  # Or the assembler delays them until their use.
            is_real &= (token_id >= 0) & (token_id < table_rows)
            table_row = table + (entry * table_rows + token_id.to(tl.int64)) * K
            expert = tl.load(table_row + lane, is_real, -1)
            is_real = (expert >= 0) & (expert < EXPERTS)
        else:
            if GROUPS > 1:
                SIZE: tl.constexpr = EXPERTS // GROUPS
                BY_TWO: tl.constexpr = bias is not None and SIZE > 1
                ranks = keep_best_groups(ranks, lane, GROUPS, SIZE, TOP_GROUPS, BY_TWO, LANES)
            if ACTIVATION == "softmax":  # Its best scores tend to lie far apart.
                expert = select(ranks, lane, K, LANES)
            else:
                expert = select_close(ranks, lane, K, LANES, INDEX_BITS)
        if experts is not None:
            tl.store(experts + token * K + lane, tl.where(is_real, expert, -1), lane < K)

        # Weigh.
        if weights is not None:
            chosen = tl.load(row + expert, is_real)
            if PREFETCH:  # A load that nothing uses would be dropped.
                chosen = tl.where(expert == early_column, early, chosen)
            weight = _activate(chosen.to(tl.float32), peak, total, ACTIVATION)
            if RENORMALIZE:
                weight /= reduce_lanes((tl.where(is_real, weight, 0),), "sum", SLOTS) + EPSILON
            tl.store(weights + token * K + lane, tl.where(is_real, weight * SCALE, 0), lane < K)


@triton.jit
def _activate(
    x: tl.tensor, peak: tl.tensor, total: tl.tensor, ACTIVATION: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "softmax":
        score = tl.exp(x - peak) / total
    elif ACTIVATION == "sigmoid":
        score = tl.sigmoid(x)
    else:
        score = _sqrt_softplus(x)
    return score


@triton.jit
def _sqrt_softplus(x: tl.tensor) -> tl.tensor:
    """With e = exp(-|x|), softplus(x) is max(x, 0) + e * ratio, where ratio = log1p(e) / e.

    For negative x the root of e is taken apart, since e underflows long before it does.
    """
    root_e = tl.exp2(tl.abs(x) * (-0.5 * _LOG2_E))
    e = root_e * root_e
    # A minimax fit on [0, 1], within 2.2e-7. The hardware logarithm is too coarse for small e.
    ratio = tl.fma(e, -0.00877879438, 0.0449860853)
    ratio = tl.fma(e, ratio, -0.109022156)
    ratio = tl.fma(e, ratio, 0.178471578)
    ratio = tl.fma(e, ratio, -0.24536849)
    ratio = tl.fma(e, ratio, 0.332840611)
    ratio = tl.fma(e, ratio, -0.499981802)
    ratio = tl.fma(e, ratio, 1.0)
    root = tl.sqrt(tl.where(x < 0, ratio, tl.fma(e, ratio, x)))
    return tl.where(x < 0, root_e * root, root)
