// Steps that all `kThreads` threads of a block take together.

#pragma once

#include <cstdint>

#include "common/warp.cuh"

namespace jax_dsa {

// Lane i gets the value of warp i, or `otherwise` if there is no such warp.
template <int kThreads>
__device__ inline uint32_t from_each_warp(uint32_t value, uint32_t otherwise) {
  __shared__ uint32_t values[kThreads / 32];
  const uint32_t lane = threadIdx.x % 32;
  __syncthreads();
  if (lane == 0) values[threadIdx.x / 32] = value;
  __syncthreads();
  return lane < kThreads / 32 ? values[lane] : otherwise;
}

template <int kThreads>
__device__ inline uint32_t block_min(uint32_t x) {
  return __reduce_min_sync(kAllLanes, from_each_warp<kThreads>(__reduce_min_sync(kAllLanes, x), x));
}

struct BlockSums {
  uint32_t before, total;  // Over the threads before this one, and over all.
};

template <int kThreads>
__device__ inline BlockSums block_sums(uint32_t x) {
  const uint32_t of_warp = from_each_warp<kThreads>(__reduce_add_sync(kAllLanes, x), 0);
  const bool is_earlier = threadIdx.x % 32 < threadIdx.x / 32;
  return {__reduce_add_sync(kAllLanes, is_earlier ? of_warp : 0) + warp_inclusive_sum(x) - x,
          __reduce_add_sync(kAllLanes, of_warp)};
}

}  // namespace jax_dsa
