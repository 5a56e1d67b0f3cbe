// `cp.async`: each thread copies 16 bytes from global to shared memory. It suits gathered rows.

#pragma once

#include <cstdint>

namespace jax_dsa::sm90 {

// Starts a copy of 16 bytes. Unless `is_present`, it reads nothing and writes zeros.
__device__ inline void cp_async_or_zero(uint32_t to, const void* from, bool is_present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_present ? 16 : 0)
               : "memory");
}

// Waits for all the copies that this thread has started.
__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace jax_dsa::sm90
