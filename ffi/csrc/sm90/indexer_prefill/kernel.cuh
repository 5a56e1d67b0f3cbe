// The prefill indexer. A persistent block works through tasks of a few queries. Two warpgroups
// score, and hand the scores through a ring in shared memory to one warp for each query. Those run
// the epilogue, which either stores the scores or selects from them. README.md explains the design.

#pragma once

#include <algorithm>
#include <iterator>

#include "common/runtime.cuh"
#include "sm90/indexer_prefill/scorer.cuh"

namespace jax_dsa::sm90::indexer_prefill {

// The ring takes what is left, so that scoring goes on while a selecting warp makes room.
template <int kHeads, typename Epilogue>
struct Shared {
  using Inputs = Operands<kHeads * Epilogue::kQueries>;
  static constexpr int kRoom = 227 * 1024 - sizeof(Inputs) - sizeof(typename Epilogue::Shared);
  using Stage = ScoreStage<Epilogue::kQueries>;
  static constexpr int kStages = std::min<int>(kRoom / sizeof(Stage), 16);

  Inputs operands;
  Stage stages[kStages];
  typename Epilogue::Shared epilogue;
};

template <int kHeads, Layout kLayout, typename Epilogue, int kQueries = Epilogue::kQueries>
__global__ void __launch_bounds__(kScoringThreads + 32 * kQueries, 1)
    prefill_kernel(const __grid_constant__ Problem problem,
                   const __grid_constant__ Epilogue epilogue) {
  auto& [operands, stages, epilogue_memory] = block_memory<Shared<kHeads, Epilogue>>();
  if (threadIdx.x < std::size(stages)) {
    mbarrier_init(shared_address(&stages[threadIdx.x].full), 2 * kWarpgroupArrivals);
    mbarrier_init(shared_address(&stages[threadIdx.x].empty), kQueries * kWarpArrivals);
  }
  if (threadIdx.x == 0) {
    for (auto& barriers : operands.keys_full) {
      for (uint64_t& full : barriers)
        mbarrier_init(shared_address(&full), KeyTiles<kLayout>::kLoads);
    }
    fence_async_proxy();
  }
  __syncthreads();

  ScoreRing<kQueries> ring(stages, std::size(stages));
  constexpr bool kIsWide = kHeads * kQueries == 256;
  if (threadIdx.x < kScoringThreads) {
    grow_registers<kQueries == 4 ? 224 : kIsWide ? 216 : 168>();
    Scorer<kHeads, kQueries, kLayout, Epilogue::kAbsentBits>(problem, operands, ring).run();
  } else {
    shrink_registers<kQueries == 4 ? 56 : kIsWide ? 40 : 88>();
    const int query = __shfl_sync(kAllLanes, (threadIdx.x - kScoringThreads) / 32, 0);
    epilogue.template run<kLayout>(problem, query, ring, epilogue_memory);
  }
}

template <int kHeads, Layout kLayout, typename Epilogue>
cudaError_t launch(const Problem& problem, const Epilogue& epilogue, int multiprocessors,
                   cudaStream_t stream) {
  constexpr int kQueries = Epilogue::kQueries, kBytes = sizeof(Shared<kHeads, Epilogue>);
  const auto kernel = prefill_kernel<kHeads, kLayout, Epilogue>;
  JAX_DSA_TRY(allow_shared_bytes(kernel, kBytes));
  const int blocks = std::min<int64_t>(count_tasks<kQueries>(problem), multiprocessors);
  kernel<<<blocks, kScoringThreads + 32 * kQueries, kBytes, stream>>>(problem, epilogue);
  return cudaGetLastError();
}

}  // namespace jax_dsa::sm90::indexer_prefill
