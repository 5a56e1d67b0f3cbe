// What the current device can do with a top-k kernel, and the kernel's launch.

#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <map>

#include "common/dependent_launch.cuh"
#include "common/runtime.cuh"
#include "top_k/cluster.cuh"

// Tests lower this, to run the schedules of chips that have no clusters.
#ifndef JAX_DSA_MAX_CLUSTER_SIZE
#define JAX_DSA_MAX_CLUSTER_SIZE 16
#endif

namespace jax_dsa::top_k {

struct Limits {
  int multiprocessors;
  bool has_dependent_launch;
  int active_clusters[kMaxClusterSize + 1];  // By size, from 2 on.
  // The rest is read only for a kernel that starts early.
  int exclusive_bytes;  // With this much shared memory, a block has its multiprocessor to itself.
  int exclusive_clusters[kMaxClusterSize + 1];  // Of such blocks. By size, from 1 on.

  // Whether so many clusters of a size from 2 on can all run at once.
  bool holds(int64_t clusters, int64_t size) const {
    return size <= kMaxClusterSize && clusters <= active_clusters[size];
  }
};

template <auto kFunction, uint32_t kThreads, size_t kSharedBytes, bool kStartsEarly>
class Kernel {
  static_assert(kSharedBytes <= 99 * 1024, "every supported chip must be able to run this");

 public:
  // The blocks along the grid's second axis make a cluster. Blocks that start early get a
  // multiprocessor each, if they can all run at once that way.
  template <typename... Arguments>
  static cudaError_t launch(dim3 grid, cudaStream_t stream, const Arguments&... arguments) {
    Limits limits;
    JAX_DSA_TRY(read_limits(limits));
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {grid, kThreads, kSharedBytes, stream, attributes, 0};
    if (kStartsEarly && grid.x * grid.y > 1 &&
        grid.x * grid.z <= limits.exclusive_clusters[grid.y]) {
      config.dynamicSmemBytes = limits.exclusive_bytes;
    }
    if (grid.y > 1) attributes[config.numAttrs++] = cluster_of(grid.y);
    if (limits.has_dependent_launch) attributes[config.numAttrs++] = dependent_launch_attribute();
    return cudaLaunchKernelEx(&config, kFunction, arguments...);
  }

  // The queries take longer than the kernel, so each thread asks once for each device.
  static cudaError_t read_limits(Limits& limits) {
    thread_local std::map<int, Limits> known;
    int device;
    JAX_DSA_TRY(cudaGetDevice(&device));
    if (!known.count(device)) {
      JAX_DSA_TRY(prepare(limits));
      known[device] = limits;
    }
    limits = known[device];
    return cudaSuccess;
  }

 private:
  static cudaLaunchAttribute cluster_of(uint32_t size) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {1, size, 1};
    return attribute;
  }

  static cudaError_t prepare(Limits& limits) {
    limits = {};
    cudaFuncAttributes compiled;
    JAX_DSA_TRY(cudaFuncGetAttributes(&compiled, kFunction));
    JAX_DSA_TRY(read_device(limits.multiprocessors, cudaDevAttrMultiProcessorCount));
    if (kStartsEarly) {
      int capacity;
      JAX_DSA_TRY(read_device(capacity, cudaDevAttrMaxSharedMemoryPerMultiprocessor));
      limits.exclusive_bytes = std::max<int>(kSharedBytes, spreading_bytes(capacity, 1));
      limits.exclusive_clusters[1] = limits.multiprocessors;
    }
    JAX_DSA_TRY(
        allow_shared_bytes(kFunction, kStartsEarly ? limits.exclusive_bytes : kSharedBytes));
    limits.has_dependent_launch = compiled.ptxVersion >= 90;
    if (!has_clusters(compiled.ptxVersion)) return cudaSuccess;

    JAX_DSA_TRY(cudaFuncSetAttribute(kFunction, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    for (int size = 2; size <= JAX_DSA_MAX_CLUSTER_SIZE; ++size) {
      limits.active_clusters[size] = count_clusters(size, kSharedBytes);
      if (kStartsEarly) {
        limits.exclusive_clusters[size] = count_clusters(size, limits.exclusive_bytes);
      }
    }
    return cudaSuccess;
  }

  static int count_clusters(uint32_t size, size_t shared_bytes) {
    cudaLaunchAttribute cluster = cluster_of(size);
    const cudaLaunchConfig_t config = {dim3(1, size), kThreads, shared_bytes, {}, &cluster, 1};
    int count;
    if (!cudaOccupancyMaxActiveClusters(&count, kFunction, &config)) return count;
    cudaGetLastError();  // The device refuses this size.
    return 0;
  }
};

}  // namespace jax_dsa::top_k
