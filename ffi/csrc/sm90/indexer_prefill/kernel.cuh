// The Hopper indexer. A block stays on its multiprocessor and works through tasks of 4 or 8
// queries. Two warpgroups score, and hand the scores through a ring in shared memory to a third,
// the sink, which either stores them or selects from them.

#pragma once

#include <algorithm>

#include "sm90/indexer_prefill/score.cuh"

namespace jax_dsa::indexer {

constexpr int kThreads = kScoringThreads + kWarpgroup;

template <int kQueries, typename Sink>
struct Shared {
  Operands operands;
  ScoreRing<kQueries> ring;
  typename Sink::Shared sink;
};

template <int kHeads, bool kPaged, typename Sink>
__global__ __launch_bounds__(kThreads,
                             1) void indexer_kernel(const __grid_constant__ Problem problem,
                                                    const __grid_constant__ Sink sink) {
  auto& shared = block_memory<Shared<kTileColumns / kHeads, Sink>>();
  if (threadIdx.x == 0) {
    for (auto& stages : shared.operands.loaded) {
      for (uint64_t& loaded : stages) init_barrier(shared_address(&loaded), 1);
    }
    for (auto& step : shared.ring.steps) {
      init_barrier(shared_address(&step.filled), 2 * kWarpgroupArrivals);
      init_barrier(shared_address(&step.drained), kWarpgroupArrivals);
    }
    publish_to_products();
  }
  __syncthreads();

  if (threadIdx.x < kScoringThreads) {
    grow_registers<224>();
    score<kHeads, kPaged, Sink::kAbsentBits>(problem, shared.operands, shared.ring);
  } else {
    shrink_registers<56>();
    sink(problem, shared.ring, shared.sink);
  }
}

template <int kHeads, typename Sink>
cudaError_t launch(const Problem& problem, const Sink& sink, int processors, cudaStream_t stream) {
  constexpr int kQueries = kTileColumns / kHeads, kBytes = sizeof(Shared<kQueries, Sink>);
  static_assert(kBytes <= 227 * 1024);
  const auto kernel =
      problem.page_table ? indexer_kernel<kHeads, true, Sink> : indexer_kernel<kHeads, false, Sink>;
  if (const cudaError_t error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes)) {
    return error;
  }
  const int blocks = std::min<int64_t>(count_tasks<kQueries>(problem), processors);
  kernel<<<blocks, kThreads, kBytes, stream>>>(problem, sink);
  return cudaGetLastError();
}

}  // namespace jax_dsa::indexer
