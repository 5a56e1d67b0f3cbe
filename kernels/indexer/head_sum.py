"""The weighted sum over heads, which every scorer does in the same order."""

import triton
import triton.language as tl

PRODUCT_TYPES = {"bfloat16": tl.bfloat16, "float16": tl.float16, "float32": tl.float32}


@triton.jit
def sum_heads(dots: tl.tensor, weight: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """`[keys, queries * HEADS]` to `[keys, queries]`: the weighted sum of each query's ReLUs.

    The order of the sum is spelled out, so that its bits depend on neither tiles nor compiler. It
    suits the tensor cores' layout, in which thread `i` of four holds heads `8j + 2i` and the next.
    """
    KEYS: tl.constexpr = dots.shape[0]
    QUERIES: tl.constexpr = dots.shape[1] // HEADS
    relu = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL)
    by_thread = tl.zeros([KEYS, QUERIES * 4], tl.float32)
    by_thread = _add_products(
        by_thread, _by_thread(relu, HEADS), _by_thread(weight[None, :], HEADS)
    )
    even, odd = by_thread.reshape(KEYS, QUERIES, 2, 2).split()
    low, high = (even + odd).split()
    return low + high


@triton.jit
def _by_thread(x: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """`[rows, queries * HEADS]` to `[rows, queries * 4, HEADS / 4]`."""
    QUERIES: tl.constexpr = x.shape[1] // HEADS
    x = x.reshape(x.shape[0], QUERIES, HEADS // 8, 4, 2).permute(0, 1, 3, 2, 4)
    return x.reshape(x.shape[0], QUERIES * 4, HEADS // 4)


@triton.jit
def _add_products(total: tl.tensor, x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    """One chain of fused multiply-adds over the last axis: its even entries, then its odd ones."""
    COLUMNS: tl.constexpr = x.shape[1]
    TERMS: tl.constexpr = x.shape[2]
    if TERMS == 1:
        weight = weight.reshape(1, COLUMNS).broadcast_to(total.shape)
        return tl.fma(x.reshape(total.shape), weight, total)
    else:
        even, odd = x.reshape(x.shape[0], COLUMNS, TERMS // 2, 2).split()
        even_weight, odd_weight = weight.reshape(1, COLUMNS, TERMS // 2, 2).split()
        return _add_products(_add_products(total, even, even_weight), odd, odd_weight)
