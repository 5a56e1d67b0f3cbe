// The launch of a persistent attention kernel.

#pragma once

#include <algorithm>

#include "common/runtime.cuh"
#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::sm90::attention {

// Where multiprocessors would be idle, a task takes fewer heads. They take less time to load and to
// write, which is most of what a short task does.
inline cudaError_t spread_heads(Problem& problem) {
  int multiprocessors;
  JAX_DSA_TRY(read_device(multiprocessors, cudaDevAttrMultiProcessorCount));
  const uint32_t rows = problem.tasks / problem.head_tiles.value();
  for (uint32_t heads = kTile / 2; heads >= 16; heads /= 2) {
    const uint32_t head_tiles = (problem.heads - 1) / heads + 1;
    if (uint64_t{rows} * head_tiles > multiprocessors) break;
    problem.task_heads = heads, problem.head_tiles = head_tiles, problem.tasks = rows * head_tiles;
  }
  return cudaSuccess;
}

// Launches a block for each multiprocessor, in clusters of `cluster_size`.
template <int kBlockThreads = kThreads, typename Problem>
cudaError_t launch_persistent(void (*kernel)(Problem), const Problem& problem, int shared_bytes,
                              uint32_t cluster_size, cudaStream_t stream) {
  int multiprocessors;
  JAX_DSA_TRY(read_device(multiprocessors, cudaDevAttrMultiProcessorCount));
  JAX_DSA_TRY(allow_shared_bytes(kernel, shared_bytes));
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {cluster_size, 1, 1};
  const uint32_t blocks = std::min(problem.tasks, multiprocessors / cluster_size * cluster_size);
  const cudaLaunchConfig_t config = {blocks, kBlockThreads, size_t(shared_bytes),
                                     stream, &cluster,      cluster_size > 1};
  return cudaLaunchKernelEx(&config, kernel, problem);
}

}  // namespace jax_dsa::sm90::attention
