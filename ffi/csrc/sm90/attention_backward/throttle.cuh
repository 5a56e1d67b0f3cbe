// Throttles the blocks of the backward pass that run ahead of the others.
//
// Indices mostly ascend, so blocks that start their tasks together add to the same keys at about
// the same time, while those are in L2. Left alone they drift apart, and most additions miss it.

#pragma once

#include "common/runtime.cuh"
#include "sm90/attention_backward/layout.cuh"

namespace jax_dsa::sm90::attention::backward {

// Launches that overlap share this count. Every wait is bounded, so that can cost only time.
__device__ uint32_t finished_tasks;

// Blocks are throttled unless L2 holds all of an entry's keys with their gradients.
inline cudaError_t set_up_throttle(Problem& problem, int bytes_per_key, cudaStream_t stream) {
  int cache_bytes;
  void* count;
  JAX_DSA_TRY(read_device(cache_bytes, cudaDevAttrL2CacheSize));
  if (size_t{problem.keys} * bytes_per_key <= cache_bytes) {
    return cudaSuccess;
  }
  problem.polls_per_tile = 8;  // About as long as a tile takes.
  JAX_DSA_TRY(cudaGetSymbolAddress(&count, finished_tasks));
  return cudaMemsetAsync(count, 0, sizeof(finished_tasks), stream);
}

__device__ inline void report_finished_task(const Problem& problem) {
  if (problem.polls_per_tile) atomicAdd(&finished_tasks, 1);
}

// Waits until all but an eighth of the blocks have finished the round before `task`.
__device__ inline void throttle(const Problem& problem, uint32_t task) {
  const volatile uint32_t& finished = finished_tasks;
#pragma unroll 1
  for (int polls = problem.polls_per_tile * problem.tiles_of(task); polls; --polls) {
    if (finished + gridDim.x / 8 >= task - blockIdx.x) return;
    __nanosleep(500);
  }
}

}  // namespace jax_dsa::sm90::attention::backward
