// Steps that all 32 lanes of a warp take together.

#pragma once

#include <cstdint>

namespace jax_dsa {

constexpr uint32_t kAllLanes = 0xFFFFFFFFu;

// Lane i gets the sum over the lanes 0 to i.
__device__ inline uint32_t warp_inclusive_sum(uint32_t x) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    asm volatile(
        "{ .reg .pred p; .reg .u32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.u32 %0, %0, y; }"
        : "+r"(x)
        : "r"(step));
  }
  return x;
}

// Among four groups of `kStride` lanes, entry j of the i-th trades places with entry i of the j-th.
template <int kStride, typename T>
__device__ inline void transpose_lanes(T (&x)[4], uint32_t lane) {
#pragma unroll
  for (int step = 1; step < 4; step *= 2) {
    const bool is_upper = lane & kStride * step;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & step) continue;
      const T traded = __shfl_xor_sync(kAllLanes, is_upper ? x[i] : x[i + step], kStride * step);
      x[i] = is_upper ? traded : x[i], x[i + step] = is_upper ? x[i + step] : traded;
    }
  }
}

// Combines `x` over every `kStride`-th lane, within each `kWidth` lanes of a warp.
template <int kStride, int kWidth>
__device__ inline float reduce_lanes(float x, float (&combine)(float, float)) {
#pragma unroll
  for (int step = kStride; step < kWidth; step *= 2) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, step));
  }
  return x;
}

}  // namespace jax_dsa
