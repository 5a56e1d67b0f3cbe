// A thread's place in its warpgroup of four warps, and the warpgroup's registers.

#pragma once

#include <cstdint>

#include "common/warp.cuh"

namespace jax_dsa::sm90 {

constexpr int kWarpgroupThreads = 128;

// The read is volatile, so the compiler repeats it and keeps no register for what follows from it.
__device__ inline uint32_t thread() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline uint32_t lane() { return thread() % 32; }

// Counts within the warpgroup.
__device__ inline uint32_t warp() { return thread() % kWarpgroupThreads / 32; }

// The shuffle shows the compiler that a whole warp agrees.
__device__ inline int warpgroup() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0);
}

// Move registers between the warpgroups of a block. Each thread then has `kCount`.
template <int kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Makes the compiler recompute what follows from `x`, and not keep it all in registers.
__device__ inline void make_opaque(uint32_t& x) { asm volatile("" : "+r"(x)); }

}  // namespace jax_dsa::sm90
