// Launches a pass with grouped heads: over indices, a chunk of tiles at a time, each after its
// plan.

#pragma once

#include <algorithm>

#include "sm90/grouped_common/plan.cuh"

namespace jax_dsa::sm90::attention::grouped {

// What a launch needs beside its problem.
struct Call {
  uint32_t entries, chunk_tiles;
  size_t bytes_per_key;  // That a task reads or adds to.
  cudaStream_t stream;
};

// Tasks of a few groups run together, so that their keys stay in L2.
inline cudaError_t choose_groups_at_once(Problem& problem, const Call& call) {
  int cache_bytes;
  JAX_DSA_TRY(read_device(cache_bytes, cudaDevAttrL2CacheSize));
  const size_t fit = cache_bytes / 2 / (call.bytes_per_key * std::max(problem.positions, 1u));
  uint32_t count = std::clamp<size_t>(fit, 1, problem.groups);
  while (problem.groups % count) --count;
  problem.groups_at_once = count;
  return cudaSuccess;
}

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    grouped_kernel(const __grid_constant__ typename Block::Problem problem) {
  Block::run(problem);
}

template <typename Block>
cudaError_t launch(typename Block::Problem problem, const Call& call) {
  constexpr auto kKernel = grouped_kernel<Block>;
  constexpr size_t kBytes = sizeof(typename Block::Shared);
  JAX_DSA_TRY(allow_shared_bytes(kKernel, kBytes));
  JAX_DSA_TRY(choose_groups_at_once(problem, call));
  problem.tile_queries = Block::kRows / problem.heads.value();
  problem.entry_tiles = (problem.queries - 1) / problem.tile_queries + 1;
  if (problem.indices) {
    // 32 slots take a word each for their keys, and one for each member's mask.
    const uint32_t masks = (problem.unions.tile_words - 1) / (32 + problem.tile_queries) / 4;
    problem.unions.capacity = std::min(masks * kSlotsPerMask, kMostUnionKeys);
  }
  const uint32_t tiles = call.entries * problem.entry_tiles.value();
  const uint32_t chunks = problem.indices ? (tiles - 1) / call.chunk_tiles + 1 : 1;
  for (uint64_t chunk = 0; chunk < chunks; ++chunk) {
    problem.first_tile = tiles * chunk / chunks;
    problem.tiles = tiles * (chunk + 1) / chunks - problem.first_tile;
    if (problem.indices) JAX_DSA_TRY(launch_plan(problem, call.stream));
    const uint32_t groups = problem.groups_at_once.value();
    const cudaLaunchConfig_t config = {dim3(problem.tiles * groups, problem.groups / groups),
                                       Block::kThreads, kBytes, call.stream};
    JAX_DSA_TRY(cudaLaunchKernelEx(&config, kKernel, problem));
  }
  return cudaSuccess;
}

}  // namespace jax_dsa::sm90::attention::grouped
