// What both indexer kernels need to sum over heads in the order of the Triton scorers' `sum_heads`,
// so that all of them give the same bits.

#pragma once

namespace jax_dsa::sm90 {

// Unlike `fmaxf`, this keeps a NaN.
__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// Which of its `kTerms` heads, 8 or 16, a lane adds as number `i`: the bits of `i` in reverse.
template <int kTerms>
__device__ constexpr int head_sum_order(int i) {
  return (i % 2 * 8 + i / 2 % 2 * 4 + i / 4 % 2 * 2 + i / 8) * kTerms / 16;
}

}  // namespace jax_dsa::sm90
