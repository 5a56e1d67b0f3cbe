// Named barriers, at which a given number of a block's threads meet. Name 0 is `__syncthreads`.

#pragma once

#include <cstdint>

namespace jax_dsa::sm90 {

// Unlike `bar.sync`, `barrier.sync` lets warps wait at different instructions.
__device__ inline void named_barrier_sync(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Counts toward `threads`, but does not wait.
__device__ inline void named_barrier_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Waits, and returns whether any thread had `x`.
__device__ inline bool named_barrier_or(int name, int threads, bool x) {
  uint32_t any = x;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, "
      "p; }"
      : "+r"(any)
      : "r"(name), "r"(threads)
      : "memory");
  return any;
}

}  // namespace jax_dsa::sm90
