// Throttles the blocks of the backward pass that run ahead of the others.
//
// Indices mostly ascend, so blocks that start their tasks together add to the same keys at about
// the same time, while those are in L2. Left alone they drift apart, and most additions miss it.

#pragma once

#include "common/runtime.cuh"
#include "sm90/attention_backward/layout.cuh"
#include "sm90/attention_common/slots.cuh"

namespace jax_dsa::sm90::attention::backward {

// Launches that overlap share this count. Every wait is bounded, so that can cost only time.
__device__ uint32_t finished_tasks;

// Where queries far apart still choose many of the same keys, those stay in L2 anyway, and waiting
// only costs time. The count then starts so high that nobody waits. To find out, a warp looks for
// 32 keys of the last task among those of an earlier one.
template <Launch kLaunch>
__global__ void start_count(const __grid_constant__ Problem problem) {
  constexpr uint32_t kTasksApart = 64, kEnoughInCommon = 8;
  if (!is_needed<kLaunch>(problem.verdict)) return;
  const uint32_t last = problem.tasks - 1, earlier = last - min(last, kTasksApart);
  const auto key_of = [&](uint32_t task, uint32_t slot) {
    return problem.indices_of(task)[slot] & kKeyMask<kLaunch == Launch::kUnions>;
  };
  const uint32_t key = key_of(last, lane() * problem.tiles_of(last) * (kTile / 32));
  uint32_t slot = 0;
  for (uint32_t span = problem.tiles_of(earlier) * kTile; span > 1; span -= span / 2) {
    if (key_of(earlier, slot + span / 2) <= key) slot += span / 2;
  }
  const bool is_common = key < problem.keys && key_of(earlier, slot) == key;
  const uint32_t in_common = __popc(__ballot_sync(kAllLanes, is_common));
  if (lane() == 0) finished_tasks = in_common >= kEnoughInCommon ? problem.tasks : 0;
}

// Blocks are throttled if they have several tasks, unless L2 holds all of an entry's keys with
// their gradients.
template <Launch kLaunch>
cudaError_t set_up_throttle(Problem& problem, int bytes_per_key, cudaStream_t stream) {
  int cache_bytes, multiprocessors;
  JAX_DSA_TRY(read_device(cache_bytes, cudaDevAttrL2CacheSize));
  JAX_DSA_TRY(read_device(multiprocessors, cudaDevAttrMultiProcessorCount));
  if (size_t{problem.keys} * bytes_per_key <= cache_bytes || problem.tasks <= multiprocessors) {
    return cudaSuccess;
  }
  problem.polls_per_tile = 8;  // About as long as a tile takes.
  const cudaLaunchConfig_t config = {1, 32, 0, stream};
  return cudaLaunchKernelEx(&config, start_count<kLaunch>, problem);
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
