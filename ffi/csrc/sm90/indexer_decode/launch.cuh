// Launches the scorer on as many blocks as the GPU holds at once.

#pragma once

#include <algorithm>

#include "sm90/common/tensor_map.cuh"
#include "sm90/indexer_decode/kernel.cuh"

namespace jax_dsa::decode {

template <typename Scorer>
cudaError_t launch_scorer(const Problem& problem, int device, cudaStream_t stream) {
  constexpr auto kKernel = score_kernel<Scorer>;
  const auto shared_bytes = [](int queries) {
    return sizeof(typename Scorer::Shared) + queries * sizeof(typename Scorer::QueryTile);
  };
  const int queries = problem.blocks ? 1 : std::min(problem.queries, kMostQueries);
  int processors, resident, cache_bytes;
  cudaError_t error;
  if ((error = cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    shared_bytes(kMostQueries))) ||
      (error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)) ||
      (error = cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, device)) ||
      (error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kKernel, kBlockThreads,
                                                             shared_bytes(queries)))) {
    return error;
  }
  const int entry_bundles = (problem.queries - 1) / queries + 1;
  const int bundles = problem.entries * entry_bundles, groups = (bundles - 1) / kGroupBundles + 1;
  const int64_t most_tiles =
      int64_t{std::min(bundles, kGroupBundles)} * ((problem.columns - 1) / kTileKeys + 1);
  const bool floods_cache = most_tiles * kTileKeys * kChannels > cache_bytes / 2;
  const Schedule schedule = {bundles, entry_bundles, queries, groups > 1 ? 32 : 1,
                             entry_bundles == 1 && floods_cache};
  const int shares = std::min<int64_t>(std::min(resident, kBlocksPerProcessor) * processors,
                                       (most_tiles - 1) / schedule.least_tiles + 1);

  // It does not overlap the kernel before: its blocks would crowd where that one leaves room first.
  const cudaLaunchConfig_t config = {dim3(groups, shares), kBlockThreads, shared_bytes(queries),
                                     stream};
  return cudaLaunchKernelEx(&config, kKernel, problem, schedule);
}

template <int kHeads>
cudaError_t score(Problem problem, int device, cudaStream_t stream) {
  if (problem.keys.is_fp4) return launch_scorer<Scorer<kHeads, true>>(problem, device, stream);
  const int64_t slots = problem.page_table ? int64_t{problem.pages} << problem.page_bits
                                           : int64_t{problem.pages} * problem.positions;
  if (const cudaError_t error =
          hopper::map_rows(problem.key_map, problem.keys.values, slots, 1 << problem.run_bits)) {
    return error;
  }
  return launch_scorer<Scorer<kHeads, false>>(problem, device, stream);
}

}  // namespace jax_dsa::decode
