// Launches the scorer on as many blocks as the GPU holds at once.

#pragma once

#include <algorithm>

#include "common/runtime.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/indexer_decode/kernel.cuh"

namespace jax_dsa::sm90::indexer_decode {

template <typename Scorer>
cudaError_t launch_scorer(const Problem& problem, int device, cudaStream_t stream) {
  constexpr auto kKernel = decode_kernel<Scorer>;
  const auto shared_bytes = [](int queries) {
    return sizeof(typename Scorer::Shared) + queries * sizeof(typename Scorer::QueryTile);
  };
  const int queries = problem.blocks ? 1 : std::min(problem.queries, kMaxBundleQueries);
  int multiprocessors, resident, cache_bytes;
  JAX_DSA_TRY(allow_shared_bytes(kKernel, shared_bytes(kMaxBundleQueries)));
  JAX_DSA_TRY(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  JAX_DSA_TRY(cudaDeviceGetAttribute(&cache_bytes, cudaDevAttrL2CacheSize, device));
  JAX_DSA_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kKernel, kBlockThreads,
                                                            shared_bytes(queries)));

  const int entry_bundles = (problem.queries - 1) / queries + 1;
  const int bundles = problem.entries * entry_bundles, groups = (bundles - 1) / kGroupBundles + 1;
  const int64_t most_tiles =
      int64_t{std::min(bundles, kGroupBundles)} * ((problem.columns - 1) / kTileKeys + 1);
  const bool floods_cache = most_tiles * kTileKeys * kChannels > cache_bytes / 2;
  const Schedule schedule = {bundles, entry_bundles, queries, groups > 1 ? 32 : 1,
                             entry_bundles == 1 && floods_cache};
  const int shares =
      std::min<int64_t>(std::min(resident, kBlocksPerMultiprocessor) * multiprocessors,
                        (most_tiles - 1) / schedule.min_tiles + 1);

  // No dependent launch: the blocks would crowd where the previous kernel leaves room first.
  const cudaLaunchConfig_t config = {dim3(groups, shares), kBlockThreads, shared_bytes(queries),
                                     stream};
  return cudaLaunchKernelEx(&config, kKernel, problem, schedule);
}

template <int kHeads>
cudaError_t score(Problem problem, int device, cudaStream_t stream) {
  if (problem.keys.is_fp4) return launch_scorer<Scorer<kHeads, true>>(problem, device, stream);
  const int64_t slots = problem.page_table ? int64_t{problem.pages} << problem.page_bits
                                           : int64_t{problem.pages} * problem.positions;
  JAX_DSA_TRY(make_tensor_map(problem.key_map, problem.keys.values, slots, 1 << problem.run_bits));
  return launch_scorer<Scorer<kHeads, false>>(problem, device, stream);
}

}  // namespace jax_dsa::sm90::indexer_decode
