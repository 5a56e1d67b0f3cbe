// The launch of a persistent attention kernel.

#pragma once

#include <algorithm>

#include "common/runtime.cuh"
#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::sm90::attention {

// Launches a block for each multiprocessor, in clusters of `cluster_size`.
template <typename Problem>
cudaError_t launch_persistent(void (*kernel)(Problem), const Problem& problem, int shared_bytes,
                              uint32_t cluster_size, cudaStream_t stream) {
  int multiprocessors;
  JAX_DSA_TRY(read_device(multiprocessors, cudaDevAttrMultiProcessorCount));
  JAX_DSA_TRY(allow_shared_bytes(kernel, shared_bytes));
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {cluster_size, 1, 1};
  const uint32_t blocks = std::min(problem.tasks, multiprocessors / cluster_size * cluster_size);
  const cudaLaunchConfig_t config = {blocks, kThreads, size_t(shared_bytes),
                                     stream, &cluster, cluster_size > 1};
  return cudaLaunchKernelEx(&config, kernel, problem);
}

}  // namespace jax_dsa::sm90::attention
