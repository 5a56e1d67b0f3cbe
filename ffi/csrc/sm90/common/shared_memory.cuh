// Shared memory, and how matrices lie in it. Shared addresses are 32-bit integers.
//
// A panel is 64 rows of 128 bytes (64 two-byte elements), with the 16-byte pieces of each row
// permuted by the 128-byte swizzle that TMA and WGMMA know. A wider matrix is panels side by side.

#pragma once

#include <cstdint>

#include "common/warp.cuh"

namespace jax_dsa::sm90 {

constexpr int kPanelSide = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = kPanelSide * kPanelRowBytes;
constexpr int kStepsPerPanel = kPanelSide / 16;  // A WGMMA sums over 16 elements.
constexpr int kStepBytes = 16 * kPanelRowBytes;  // The rows that one WGMMA sums over.
constexpr int kWarpBytes = kPanelBytes / 4;      // The rows of an accumulator that one warp holds.

__device__ inline uint32_t shared_address(const void* x) { return __cvta_generic_to_shared(x); }

// The block's dynamic shared memory. The shuffle keeps its address in a register: ptxas would read
// it again from a slow special one at each use.
template <typename Shared>
__device__ inline Shared& block_memory() {
  extern __shared__ __align__(1024) uint8_t whole[];
  return *static_cast<Shared*>(
      __cvta_shared_to_generic(__shfl_sync(kAllLanes, shared_address(whole), 0)));
}

// Where the 16-byte `piece` of `row` lies in a panel.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t piece) {
  return row * kPanelRowBytes + (piece ^ row % 8) * 16;
}

__device__ inline uint4 load_piece(uint32_t from) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

__device__ inline void store_piece(uint32_t to, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w)
               : "memory");
}

__device__ inline float2 load_pair(uint32_t from) {
  float2 x;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "r"(from) : "memory");
  return x;
}

__device__ inline void store_pair(uint32_t to, const float (&x)[2]) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x[0]), "f"(x[1]) : "memory");
}

// Lets WGMMA and TMA, which work in the async proxy, see what this thread's ordinary stores and
// `cp.async` copies wrote to shared memory.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace jax_dsa::sm90
