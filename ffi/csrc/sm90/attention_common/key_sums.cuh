// Adds an accumulator, whose rows are keys and whose columns are channels, to the keys' gradient in
// global memory. The additions bound a backward pass, and whole lines are the quickest to add.

#pragma once

#include <cstdint>

#include "common/warp.cuh"
#include "sm90/attention_common/exact_sum.cuh"
#include "sm90/common/warpgroup.cuh"

namespace jax_dsa::sm90::attention {

template <typename Sum>
struct KeySums {
  Sum* table;
  uint32_t stride;   // From key to key.
  uint32_t keys;     // A key from here on is absent.
  uint32_t channel;  // The accumulator's first.

  __device__ Sum* at(uint32_t key, uint32_t column) const {
    return table + (size_t{key} * stride + (channel + column));
  }
};

// One atomic addition of four neighbouring floats, if their key `is_present`.
__device__ inline void atomic_add(float* to, const float (&x)[4], bool is_present) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4}; }" ::
          "l"(to),
      "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(+is_present)
      : "memory");
}

__device__ inline void atomic_add(ExactSum* to, int64_t x, bool is_present) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.u64 [%0], %1; }" ::"l"(to),
               "l"(x), "r"(+is_present)
               : "memory");
}

// Adds one of this thread's two rows. `keys` are those of the even and the odd row that it is
// among. These trade halves of 32 channels, so that eight lanes add a whole line to a key. A thread
// adds four neighbours at once, so channel 8a + 2b + c of every 16 goes to 4b + 2a + c.
template <int kCount>
__device__ inline void add(KeySums<float> sums, const float (&x)[kCount], int row,
                           const uint32_t (&keys)[2]) {
  const uint32_t column = lane() % 8 * 4;
  const bool is_odd = lane() / 4 % 2;
#pragma unroll
  for (int line = 0; line < kCount / 16; ++line) {
    float parts[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = 16 * line + i / 2 * 4 + 2 * row + i % 2;
      const float traded = __shfl_xor_sync(kAllLanes, is_odd ? x[at] : x[at + 8], 4);
      parts[0][i] = is_odd ? traded : x[at], parts[1][i] = is_odd ? x[at + 8] : traded;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      atomic_add(sums.at(keys[i], column) + 32 * line, parts[i], keys[i] < sums.keys);
    }
  }
}

// Adds a row in whole units, with the channels in order. Four neighbouring rows trade entries, so
// that 16 lanes add a whole line to a key.
template <int kCount>
__device__ inline void add_exactly(KeySums<ExactSum> sums, float (&x)[kCount], int row,
                                   uint32_t own_key, float rounder) {
  const Unit unit(rounder);
  const auto units = [&](int i) -> float& { return x[i / 2 * 4 + 2 * row + i % 2]; };
  bool all_fit = true;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    units(i) = unit.count_in(units(i));
    all_fit &= ExactSum::fits(units(i));
  }
  if (!all_fit && own_key < sums.keys) {
    ExactSum* const own = sums.at(own_key, lane() % 4 * 2);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if (!ExactSum::fits(units(i))) own[i / 2 * 8 + i % 2].overflow(units(i)), units(i) = 0;
    }
  }
  float lines[kCount / 8][4];
#pragma unroll
  for (int line = 0; line < kCount / 8; ++line) {
#pragma unroll
    for (int i = 0; i < 4; ++i) lines[line][i] = units(4 * line + i);
    transpose_lanes<4>(lines[line], lane());
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t key = __shfl_sync(kAllLanes, own_key, 4 * i, 16);
    ExactSum* const first = sums.at(key, (lane() & 8) + lane() % 4 * 2 + lane() / 4 % 2);
#pragma unroll
    for (int line = 0; line < kCount / 8; ++line) {
      atomic_add(first + 16 * line, __float2ll_rn(lines[line][i]), key < sums.keys);
    }
  }
}

}  // namespace jax_dsa::sm90::attention
