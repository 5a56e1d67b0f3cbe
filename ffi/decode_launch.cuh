// Launches the scorer on as many blocks as the GPU holds at once.

#pragma once

#include <algorithm>

#include "decode_score.cuh"
#include "tensor_map.cuh"

namespace jax_dsa::decode {

struct Tune { int variant = 0, resident = 0, waves = 1, least = 1, once = 1, trigger = 1; };

template <typename Scorer, int kResident>
cudaError_t launch_scorer(const Problem& problem, int device, cudaStream_t stream, Tune tune) {
  constexpr auto kKernel = score_kernel<Scorer, kResident>;
  const auto shared_bytes = [](int queries) {
    return sizeof(typename Scorer::Shared) + queries * sizeof(typename Scorer::QueryTile);
  };
  const int queries = problem.blocks ? 1 : std::min(problem.queries, kMostQueries);
  int processors, resident;
  cudaError_t error;
  if ((error = cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    shared_bytes(kMostQueries))) ||
      (error = cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)) ||
      (error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kKernel, kBlockThreads,
                                                             shared_bytes(queries)))) {
    return error;
  }
  resident = std::min(resident, tune.resident ? tune.resident : kResident);
  const int entry_bundles = (problem.queries - 1) / queries + 1;
  const int bundles = problem.entries * entry_bundles, groups = (bundles - 1) / kGroupBundles + 1;
  const Schedule schedule = {bundles, entry_bundles, queries, groups > 1 ? 32 : tune.least,
                             entry_bundles == 1 && tune.once, tune.trigger};
  const int64_t most_tiles =
      int64_t{std::min(bundles, kGroupBundles)} * ((problem.columns - 1) / kTileKeys + 1);
  const int shares =
      std::min<int64_t>(resident * processors * tune.waves, (most_tiles - 1) / schedule.least_tiles + 1);

  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      dim3(groups, shares), kBlockThreads, shared_bytes(queries), stream, &overlap, 1};
  return cudaLaunchKernelEx(&config, kKernel, problem, schedule);
}

template <int kHeads>
cudaError_t score(Problem problem, int device, cudaStream_t stream, Tune tune = {}) {
  if (problem.keys.is_fp4) {
    if (tune.variant == 1) return launch_scorer<Scorer<kHeads, true, 4>, 4>(problem, device, stream, tune);
    return launch_scorer<Scorer<kHeads, true, 8>, 3>(problem, device, stream, tune);
  }
  const int64_t slots = problem.page_table ? int64_t{problem.pages} << problem.page_bits
                                           : int64_t{problem.pages} * problem.positions;
  if (const cudaError_t error =
          hopper::map_rows(problem.key_map, problem.keys.values, slots, 1 << problem.run_bits)) {
    return error;
  }
  if (tune.variant == 1) return launch_scorer<Scorer<kHeads, false, 2>, 4>(problem, device, stream, tune);
  return launch_scorer<Scorer<kHeads, false, 4>, 3>(problem, device, stream, tune);
}

}  // namespace jax_dsa::decode
