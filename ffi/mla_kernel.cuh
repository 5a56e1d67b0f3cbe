// Sparse MLA's forward pass on Hopper.
//
// A task is 64 heads of one query, and a block works through its tasks as one stream of 64-row
// tiles: a task's queries, then its keys. One warpgroup scores, and two sum the values. Since the
// queries live in the scorer's registers, shared memory has room for three tiles, and the gather
// never stops, not even between tasks.

#pragma once

#include <algorithm>

#include "mla_scorer.cuh"
#include "mla_summer.cuh"

namespace jax_dsa::mla {

constexpr int kThreads = 3 * kWarpgroup;

template <typename Element, bool kHasTail>
__global__ __launch_bounds__(kThreads, 1) void sparse_mla(const __grid_constant__ Problem problem) {
  if (threadIdx.x < 2 * kStages) {
    const Stage stage{threadIdx.x / 2};
    init_barrier(stage.loaded(threadIdx.x % 2), kWarpgroup);
    init_barrier(stage.scored(threadIdx.x % 2), kWarpgroup);
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0);
  if (warpgroup == 0) {
    grow_registers<184>();
    Scorer<Element, kHasTail> scorer;
    scorer.run(problem);
  } else {
    shrink_registers<160>();
    Summer<Element, kHasTail>{problem, warpgroup - 1}.run();
  }
}

template <typename Element, bool kHasTail>
cudaError_t launch(const Problem& problem, cudaStream_t stream) {
  const auto kernel = sparse_mla<Element, kHasTail>;
  int device, multiprocessors;
  if (auto error = cudaGetDevice(&device)) return error;
  if (auto error = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device)) {
    return error;
  }
  if (auto error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes)) {
    return error;
  }
  const uint32_t blocks = std::min<uint32_t>(problem.tasks, multiprocessors);
  kernel<<<blocks, kThreads, kSharedBytes, stream>>>(problem);
  return cudaGetLastError();
}

}  // namespace jax_dsa::mla
