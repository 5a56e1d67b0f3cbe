// Launches the scorer on as many blocks as the GPU holds at once.

#pragma once
#define SWEEP

#include <cuda_runtime.h>

#include <algorithm>

#include "decode_score.cuh"

namespace jax_dsa::decode {

struct Tune { int variant = 0, resident = 0, waves = 1, least = 1, once = 1, trigger = 1; };

// The kernel may start before the one ahead of it in the stream has ended.
template <typename... Arguments>
cudaError_t launch_early(void (*kernel)(Arguments...), dim3 grid, int threads, size_t shared_bytes,
                         cudaStream_t stream, Arguments... arguments) {
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {grid, dim3(threads), shared_bytes, stream, &early, 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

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
      (error = cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kKernel, kThreads,
                                                             shared_bytes(queries)))) {
    return error;
  }
  if (tune.resident) resident = std::min(resident, tune.resident);
  const int entry_bundles = (problem.queries - 1) / queries + 1;
  const int bundles = problem.entries * entry_bundles, groups = (bundles - 1) / kGroupBundles + 1;
  const Schedule schedule = {queries, entry_bundles, groups > 1 ? 8 : tune.least,
                             entry_bundles == 1 && tune.once, tune.trigger};
  const int64_t most_tiles =
      int64_t{std::min(bundles, kGroupBundles)} * ((problem.columns - 1) / kTileKeys + 1);
  const int shares =
      std::min<int64_t>(resident * processors * tune.waves, (most_tiles - 1) / schedule.least_tiles + 1);
  return launch_early(kKernel, dim3(groups, shares), kThreads, shared_bytes(queries), stream, problem,
                      schedule);
}

template <int kHeads>
cudaError_t score(const Problem& problem, int device, cudaStream_t stream, Tune tune = {}) {
  if (problem.keys.is_fp4) {
#ifdef SWEEP
    if (tune.variant == 1) return launch_scorer<Scorer<kHeads, true, 4, 32>, 5>(problem, device, stream, tune);
    if (tune.variant == 2) return launch_scorer<Scorer<kHeads, true, 8, 64>, 3>(problem, device, stream, tune);
#endif
    return launch_scorer<Scorer<kHeads, true, 6, 64>, 4>(problem, device, stream, tune);
  }
#ifdef SWEEP
  if (tune.variant == 1) return launch_scorer<Scorer<kHeads, false, 2, 64>, 4>(problem, device, stream, tune);
  if (tune.variant == 2) return launch_scorer<Scorer<kHeads, false, 8, 64>, 2>(problem, device, stream, tune);
#endif
  return launch_scorer<Scorer<kHeads, false, 4, 32>, 4>(problem, device, stream, tune);
}

}  // namespace jax_dsa::decode
