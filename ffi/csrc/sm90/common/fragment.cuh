// Moves WGMMA operands and accumulators between registers and panels, by `ldmatrix` and `stmatrix`.
//
// A fragment is 64 x 16 two-byte elements, in four registers of each thread of a warpgroup.
// Thread t holds two rows of an accumulator: t / 32 * 16 + t % 32 / 4, and that plus 8. Its element
// i is in row i / 2 % 2 of those two, and in column i / 4 * 8 + t % 4 * 2 + i % 2.

#pragma once

#include <cstdint>

#include "sm90/common/math.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/common/warpgroup.cuh"

namespace jax_dsa::sm90 {

__device__ inline uint32_t accumulator_row(int i) { return warp() * 16 + lane() / 4 + 8 * i; }

__device__ inline void load_fragment(uint32_t (&x)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(from)
               : "memory");
}

__device__ inline void store_fragment(uint32_t to, const uint32_t (&x)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// The address that this thread gives for fragment number `step` of side-by-side panels.
__device__ inline uint32_t fragment(uint32_t panels, int step) {
  const uint32_t thread = threadIdx.x % kWarpgroupThreads;
  const uint32_t first = panels + swizzled(thread / 32 * 16 + thread % 16, thread / 16 % 2);
  return (first ^ step % 4 * 32) + step / 4 * kPanelBytes;
}

// A strip is one 64 x 16 fragment on its own, as 8 x 8 blocks in row-major order.
constexpr int kStripBytes = kPanelBytes / 4;

__device__ inline uint32_t strip_offset() {
  const uint32_t thread = threadIdx.x % kWarpgroupThreads;
  return thread / 32 * 512 + thread / 8 % 2 * 256 + thread / 16 % 2 * 128 + thread % 8 * 16;
}

// Rounds the 16 columns of an accumulator from 16 * `step` on to a fragment.
template <typename Element, int kCount>
__device__ inline void round_columns(uint32_t (&x)[4], const float (&c)[kCount], int step) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = pack<Element>(c[8 * step + 2 * i], c[8 * step + 2 * i + 1]);
}

// Rounds those columns, and stores them in their panel.
template <typename Element, int kCount>
__device__ inline void store_columns(uint32_t panels, const float (&c)[kCount], int step) {
  uint32_t pairs[4];
  round_columns<Element>(pairs, c, step);
  store_fragment(fragment(panels, step), pairs);
}

template <typename Element, int kCount>
__device__ inline void store_panel(uint32_t panels, const float (&c)[kCount]) {
#pragma unroll
  for (int step = 0; step < kCount / 8; ++step) store_columns<Element>(panels, c, step);
}

// Rounds an accumulator, and stores its columns as the first rows of a panel.
template <typename Element, int kCount>
__device__ inline void store_transposed(uint32_t panel, const float (&c)[kCount]) {
  const uint32_t to = panel + swizzled(lane() / 16 * 8 + lane() % 8, 2 * warp() + lane() / 8 % 2);
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     to + i / 8 * kStepBytes),
                 "r"(pack<Element>(c[i], c[i + 1])), "r"(pack<Element>(c[i + 2], c[i + 3])),
                 "r"(pack<Element>(c[i + 4], c[i + 5])), "r"(pack<Element>(c[i + 6], c[i + 7]))
                 : "memory");
  }
}

}  // namespace jax_dsa::sm90
