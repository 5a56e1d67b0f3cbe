// Chooses a schedule for a problem from the device's limits, and launches it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <map>

#include "top_k_kernel.cuh"

// Tests lower this, to run the schedules of chips that have no clusters.
#ifndef JAX_DSA_MAX_CLUSTER_SIZE
#define JAX_DSA_MAX_CLUSTER_SIZE 16
#endif

#define JAX_DSA_TRY(call) \
  if (const cudaError_t error = (call)) return error

namespace jax_dsa {

struct Scratch {
  void* data;
  size_t bytes;
};

// What one kernel can do on one device.
struct Limits {
  int multiprocessors;
  bool overlaps_launches;
  int resident_clusters[kMaxClusterSize + 1];  // By size. Size 1 counts plain blocks.
};

template <typename Score, uint32_t kThreads>
class Launcher {
  static constexpr size_t kSharedBytes = sizeof(typename Block<kThreads>::Shared);
  static constexpr int64_t kPerChunk = Filter<Score, Block<kThreads>>::kPerChunk;
  static constexpr auto kKernel = long_rows_kernel<Score, kThreads>;
  static_assert(kSharedBytes <= 99 * 1024, "every supported chip must be able to run this");

 public:
  static cudaError_t run(const Problem& problem, Scratch scratch, cudaStream_t stream) {
    Limits limits;
    JAX_DSA_TRY(read_limits(limits));
    const uint32_t cluster_size = cluster_size_for(problem, limits);
    const uint32_t parts = parts_for(problem, limits, cluster_size, scratch);
    if (parts == 1) return launch(problem, limits, cluster_size, 1, stream);

    // Each part of a row gets its own top k. Side by side, those make a short row with the same
    // top k, in the same order.
    Problem split = problem, merge = problem;
    split.offsets = nullptr;
    split.by_score = split.has_wide_indices = false;
    split.indices = scratch.data;
    split.values = static_cast<int32_t*>(scratch.data) + problem.rows * parts * problem.k;
    JAX_DSA_TRY(launch(split, limits, 1, parts, stream));
    merge.scores = split.values;
    merge.labels = static_cast<int32_t*>(split.indices);
    merge.starts = merge.ends = nullptr;
    merge.columns = parts * problem.k;
    return launch(merge, limits, cluster_size_for(merge, limits), 1, stream);
  }

 private:
  // As many blocks a row as have a multiprocessor and a chunk each, and can all run at once.
  static uint32_t cluster_size_for(const Problem& problem, const Limits& limits) {
    if (problem.columns <= 2 * kPerChunk) return 1;
    int64_t size = std::min({limits.multiprocessors / problem.rows,
                             (problem.columns - 1) / kPerChunk + 1, int64_t{kMaxClusterSize}});
    while (size > 1 && limits.resident_clusters[size] < problem.rows) --size;
    return std::max<int64_t>(size, 1);
  }

  // Splitting costs a second launch, so it is for rows that would keep a few blocks busy for long.
  static uint32_t parts_for(const Problem& problem, const Limits& limits, uint32_t cluster_size,
                            Scratch scratch) {
    constexpr int64_t kChunksPerLaunch = 8;
    const int64_t chunks = problem.columns / kPerChunk;
    const int64_t bytes_per_part =
        problem.rows * problem.k * (sizeof(int32_t) + sizeof(typename Score::Bits));
    const auto chunks_in_turn = [&](int64_t parts) {
      return chunks / parts + kChunksPerLaunch + parts * problem.k / kPerChunk / cluster_size;
    };
    const int64_t most =
        std::min<int64_t>(limits.multiprocessors / problem.rows, scratch.bytes / bytes_per_part);
    int64_t best = 1, least = chunks / cluster_size;
    for (int64_t parts = 2; parts <= most; parts *= 2) {
      if (chunks_in_turn(parts) < least) best = parts, least = chunks_in_turn(parts);
    }
    return best;
  }

  static cudaError_t launch(const Problem& problem, const Limits& limits, uint32_t cluster_size,
                            uint32_t parts, cudaStream_t stream) {
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {{}, kThreads, kSharedBytes, stream, attributes, 0};
    if (cluster_size > 1) attributes[config.numAttrs++] = cluster_of(cluster_size);
    if (limits.overlaps_launches) {
      cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
      overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      overlap.val.programmaticStreamSerializationAllowed = 1;
    }
    const size_t bytes = problem.rows * problem.columns * sizeof(typename Score::Bits);
    const bool is_guarded = (reinterpret_cast<uintptr_t>(problem.scores) | bytes) % sizeof(uint4);
    config.gridDim = dim3(problem.rows, cluster_size, parts);
    const Schedule schedule = {cluster_size, parts, 512 * kThreads, is_guarded, 2, 2};
    return cudaLaunchKernelEx(&config, kKernel, problem, schedule);
  }

  static cudaLaunchAttribute cluster_of(uint32_t size) {
    cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {1, size, 1};
    return attribute;
  }

  // The queries take longer than the kernel, so each thread asks once for each device.
  static cudaError_t read_limits(Limits& limits) {
    thread_local std::map<int, Limits> known;
    int device;
    JAX_DSA_TRY(cudaGetDevice(&device));
    if (!known.count(device)) {
      JAX_DSA_TRY(prepare(device, limits));
      known[device] = limits;
    }
    limits = known[device];
    return cudaSuccess;
  }

  static cudaError_t prepare(int device, Limits& limits) {
    limits = {};
    cudaFuncAttributes compiled;
    JAX_DSA_TRY(cudaFuncGetAttributes(&compiled, kKernel));
    JAX_DSA_TRY(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    JAX_DSA_TRY(
        cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
    limits.overlaps_launches = compiled.ptxVersion >= 90;
    if (!has_clusters(compiled.ptxVersion)) return cudaSuccess;

    JAX_DSA_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    for (int size = 2; size <= JAX_DSA_MAX_CLUSTER_SIZE; ++size) {
      cudaLaunchAttribute cluster = cluster_of(size);
      const cudaLaunchConfig_t config = {dim3(1, size), kThreads, kSharedBytes, {}, &cluster, 1};
      if (cudaOccupancyMaxActiveClusters(&limits.resident_clusters[size], kKernel, &config)) {
        cudaGetLastError();  // The device refuses this size.
        limits.resident_clusters[size] = 0;
      }
    }
    return cudaSuccess;
  }
};

template <typename Score, uint32_t kThreads>
cudaError_t launch_short(const Problem& problem, cudaStream_t stream) {
  constexpr size_t kSharedBytes = sizeof(typename Block<kThreads, false>::Shared);
  const auto kernel = short_rows_kernel<Score, kThreads>;
  JAX_DSA_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {dim3(problem.rows), kThreads, kSharedBytes, stream, &overlap, 1};
  const size_t bytes = problem.rows * problem.columns * sizeof(typename Score::Bits);
  const bool is_guarded = (reinterpret_cast<uintptr_t>(problem.scores) | bytes) % sizeof(uint4);
  return cudaLaunchKernelEx(&config, kernel, problem, Schedule{1, 1, 0, is_guarded, 0, 2});
}

template <typename Score>
cudaError_t launch_top_k(const Problem& problem, Scratch scratch, cudaStream_t stream) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(problem.scores) | problem.columns * sizeof(typename Score::Bits)) % sizeof(uint4) == 0;
  const int64_t reach = int64_t{problem.columns} + (is_aligned ? 0 : Score::kPerVector - 1);
  if (reach <= 2048 && problem.k <= Block<128>::kMaxK) return launch_short<Score, 128>(problem, stream);
  if (reach <= 8192) return launch_short<Score, 512>(problem, stream);
  return Launcher<Score, 512>::run(problem, scratch, stream);
}

constexpr uint32_t kMaxK = Block<512>::kMaxK;

}  // namespace jax_dsa
