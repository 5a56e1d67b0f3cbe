// The prefill indexer. A persistent block works through tasks of 4 or 8 queries. Two warpgroups
// score, and hand the scores through a ring in shared memory to a third. That one runs the
// epilogue, which either stores the scores or selects from them. README.md explains the design.

#pragma once

#include <algorithm>

#include "common/runtime.cuh"
#include "sm90/indexer_prefill/score.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kThreads = kScoringThreads + kWarpgroupThreads;

template <int kQueries, typename Epilogue>
struct Shared {
  Operands operands;
  ScoreRing<kQueries> ring;
  typename Epilogue::Shared epilogue;
};

template <int kHeads, bool kPaged, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    prefill_kernel(const __grid_constant__ Problem problem,
                   const __grid_constant__ Epilogue epilogue) {
  auto& shared = block_memory<Shared<kTileColumns / kHeads, Epilogue>>();
  if (threadIdx.x == 0) {
    for (auto& stages : shared.operands.keys_full) {
      for (uint64_t& full : stages) mbarrier_init(shared_address(&full), 1);
    }
    for (auto& stage : shared.ring.stages) {
      mbarrier_init(shared_address(&stage.full), 2 * kWarpgroupArrivals);
      mbarrier_init(shared_address(&stage.empty), kWarpgroupArrivals);
    }
    fence_async_proxy();
  }
  __syncthreads();

  if (threadIdx.x < kScoringThreads) {
    grow_registers<224>();
    score<kHeads, kPaged, Epilogue::kAbsentBits>(problem, shared.operands, shared.ring);
  } else {
    shrink_registers<56>();
    epilogue(problem, shared.ring, shared.epilogue);
  }
}

template <int kHeads, typename Epilogue>
cudaError_t launch(const Problem& problem, const Epilogue& epilogue, int multiprocessors,
                   cudaStream_t stream) {
  constexpr int kQueries = kTileColumns / kHeads, kBytes = sizeof(Shared<kQueries, Epilogue>);
  static_assert(kBytes <= 227 * 1024);
  const auto kernel = problem.page_table ? prefill_kernel<kHeads, true, Epilogue>
                                         : prefill_kernel<kHeads, false, Epilogue>;
  JAX_DSA_TRY(allow_shared_bytes(kernel, kBytes));
  const int blocks = std::min<int64_t>(count_tasks<kQueries>(problem), multiprocessors);
  kernel<<<blocks, kThreads, kBytes, stream>>>(problem, epilogue);
  return cudaGetLastError();
}

}  // namespace jax_dsa::sm90::indexer_prefill
