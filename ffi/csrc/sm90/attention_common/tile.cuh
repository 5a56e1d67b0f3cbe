// How the threads of both attention kernels address a tile of 64 rows.

#pragma once

#include "common/warp.cuh"
#include "sm90/attention_common/problem.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/common/warpgroup.cuh"

namespace jax_dsa::sm90::attention {

__device__ inline uint32_t shared_base() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

// A warp copies 16 rows of a panel in four steps, with eight lanes to a row.
__device__ inline uint32_t copied_row(int step) { return warp() * 16 + lane() / 8 + 4 * step; }

// Sets the columns of a tile whose slots name no key. Lane i holds the slots 2i and 2i + 1.
__device__ inline void mask_absent_keys(float (&x)[32], int2 pair, uint32_t keys, float fill) {
  uint32_t present[2] = {__ballot_sync(kAllLanes, uint32_t(pair.x) < keys),
                         __ballot_sync(kAllLanes, uint32_t(pair.y) < keys)};
  if ((present[0] & present[1]) == kAllLanes) return;
#pragma unroll
  for (uint32_t& bits : present) {
    bits >>= threadIdx.x % 4;
    make_opaque(bits);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (!(present[i % 2] & 1u << i / 4 * 4)) x[i] = fill;
  }
}

}  // namespace jax_dsa::sm90::attention
