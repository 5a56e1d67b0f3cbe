// Chooses a schedule for a problem from the device's limits, and launches it.

#pragma once

#include "top_k/device.cuh"
#include "top_k/filtering_kernel.cuh"
#include "top_k/resident_kernel.cuh"

namespace jax_dsa::top_k {

constexpr uint32_t kMaxK = Block<512>::kMaxK;

struct Scratch {
  void* data;
  size_t bytes;
};

template <typename Score, uint32_t kThreads, template <typename> class Team, typename Epilogue>
using ResidentKernel =
    Kernel<resident_kernel<Score, kThreads, Team, Epilogue>, kThreads,
           sizeof(ResidentShared<Block<kThreads, false>, Team>), Epilogue::kStartsEarly>;

template <typename Score, uint32_t kThreads, typename Epilogue>
using FilteringKernel = Kernel<filtering_kernel<Score, kThreads, Epilogue>, kThreads,
                               sizeof(typename Block<kThreads>::Shared), Epilogue::kStartsEarly>;

template <typename Score, typename Epilogue = NoEpilogue>
class TopK {
  using Bits = typename Score::Bits;
  static constexpr int64_t kPerChunk = Filter<Score, Block<512>>::kPerChunk;

 public:
  TopK(cudaStream_t stream, Scratch scratch, const Epilogue& epilogue = {})
      : stream(stream), scratch(scratch), epilogue(epilogue) {}

  cudaError_t launch(const Problem& problem) const {
    // A row that starts within a 16-byte vector takes up room from the start of that vector.
    const bool is_aligned = is_whole_vectors(problem, problem.columns);
    const int64_t reach = int64_t{problem.columns} + (is_aligned ? 0 : Score::kPerVector - 1);
    if (reach <= 2048 && problem.k <= Block<128>::kMaxK) {
      return launch<ResidentKernel<Score, 128, BlockTeam, Epilogue>>(problem, 1, 1, epilogue);
    }
    const int64_t blocks = (reach - 1) / 8192 + 1;
    if (blocks <= 1)
      return launch<ResidentKernel<Score, 512, BlockTeam, Epilogue>>(problem, 1, 1, epilogue);

    using Clustered = ResidentKernel<Score, 512, ClusterTeam, Epilogue>;
    Limits limits;
    JAX_DSA_TRY(Clustered::read_limits(limits));
    if (blocks <= kMaxClusterSize && problem.rows <= limits.active_clusters[blocks]) {
      return launch<Clustered>(problem, blocks, 1, epilogue);
    }
    return filter(problem);
  }

 private:
  cudaError_t filter(const Problem& problem) const {
    using Whole = FilteringKernel<Score, 512, Epilogue>;
    Limits limits;
    JAX_DSA_TRY(Whole::read_limits(limits));
    const uint32_t cluster_size = cluster_size_for(problem, limits);
    const uint32_t splits = splits_for(problem, limits, cluster_size);
    if (splits == 1) return launch<Whole>(problem, cluster_size, 1, epilogue);

    // Each split of a row gets its own top k. Side by side, those make a short row with the same
    // top k, in the same order.
    Problem split = problem, combine = problem;
    split.offsets = nullptr;
    split.by_score = split.has_wide_indices = false;
    split.indices = scratch.data;
    split.values = static_cast<int32_t*>(scratch.data) + problem.rows * splits * problem.k;
    JAX_DSA_TRY((launch<FilteringKernel<Score, 512, NoEpilogue>>(split, 1, splits, NoEpilogue{})));
    combine.scores = split.values;
    combine.labels = static_cast<int32_t*>(split.indices);
    combine.starts = combine.ends = nullptr;
    combine.columns = splits * problem.k;
    return TopK(stream, {}, epilogue).launch(combine);
  }

  // As many blocks a row as have a multiprocessor and a chunk each, and can all run at once.
  static uint32_t cluster_size_for(const Problem& problem, const Limits& limits) {
    if (problem.columns <= 2 * kPerChunk) return 1;
    int64_t size = std::min({limits.multiprocessors / problem.rows,
                             (problem.columns - 1) / kPerChunk + 1, int64_t{kMaxClusterSize}});
    while (size > 1 && limits.active_clusters[size] < problem.rows) --size;
    return std::max<int64_t>(size, 1);
  }

  // Splitting costs a second launch, so it is for rows that would keep a few blocks busy for long.
  uint32_t splits_for(const Problem& problem, const Limits& limits, uint32_t cluster_size) const {
    constexpr int64_t kChunksPerLaunch = 6;
    const int64_t chunks = problem.columns / kPerChunk;
    const int64_t bytes_per_split = problem.rows * problem.k * (sizeof(int32_t) + sizeof(Bits));
    const auto chunks_in_turn = [&](int64_t splits) {
      return chunks / splits + kChunksPerLaunch + splits * problem.k / kPerChunk / cluster_size;
    };
    const int64_t most =
        std::min<int64_t>(limits.multiprocessors / problem.rows, scratch.bytes / bytes_per_split);
    int64_t best = 1, least = chunks / cluster_size;
    for (int64_t splits = 2; splits <= most; splits *= 2) {
      if (chunks_in_turn(splits) < least) best = splits, least = chunks_in_turn(splits);
    }
    return best;
  }

  static bool is_whole_vectors(const Problem& problem, int64_t scores) {
    return (reinterpret_cast<uintptr_t>(problem.scores) | scores * sizeof(Bits)) % sizeof(uint4) ==
           0;
  }

  template <typename Kernel, typename KernelEpilogue>
  cudaError_t launch(const Problem& problem, uint32_t cluster_size, uint32_t splits,
                     const KernelEpilogue& kernel_epilogue) const {
    const bool is_guarded = !is_whole_vectors(problem, problem.rows * problem.columns);
    const Schedule schedule = {cluster_size, splits, is_guarded};
    return Kernel::launch(dim3(problem.rows, cluster_size, splits), stream, problem, schedule,
                          kernel_epilogue);
  }

  cudaStream_t stream;
  Scratch scratch;
  Epilogue epilogue;
};

template <typename Score>
cudaError_t launch_top_k(const Problem& problem, Scratch scratch, cudaStream_t stream) {
  return TopK<Score>(stream, scratch).launch(problem);
}

}  // namespace jax_dsa::top_k
