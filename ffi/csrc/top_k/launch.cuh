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

template <typename Score, uint32_t kThreads, template <typename> class Team, typename Epilogue,
          uint32_t kPerThread = 16>
using ResidentKernel =
    Kernel<resident_kernel<Score, kThreads, Team, Epilogue, kPerThread>, kThreads,
           sizeof(ResidentShared<Block<kThreads, false>, Team>), Epilogue::kStartsEarly>;

template <typename Score, uint32_t kThreads, typename Epilogue>
using FilteringKernel = Kernel<filtering_kernel<Score, kThreads, Epilogue>, kThreads,
                               sizeof(typename Block<kThreads>::Shared), Epilogue::kStartsEarly>;

template <typename Score, typename Epilogue = NoEpilogue>
class TopK {
  using Bits = typename Score::Bits;
  static constexpr int64_t kPerChunk = Filter<Score, Block<512>>::kPerChunk;
  static constexpr int64_t kSplitBlocks = 8;  // More make clusters that fit the GPU badly.

  template <uint32_t kPerThread>
  using Clustered = ResidentKernel<Score, 512, ClusterTeam, Epilogue, kPerThread>;

 public:
  TopK(cudaStream_t stream, Scratch scratch, const Epilogue& epilogue = {})
      : stream(stream), scratch(scratch), epilogue(epilogue) {}

  cudaError_t launch(const Problem& problem) const {
    const int64_t reach = reach_of(problem.columns, is_whole_vectors(problem, problem.columns));
    if (reach <= 2048 && problem.k <= Block<128>::kMaxK) {
      return launch<ResidentKernel<Score, 128, BlockTeam, Epilogue>>(problem, 1, 1);
    }
    const int64_t blocks = blocks_for<16>(reach);
    if (blocks <= 1) return launch<ResidentKernel<Score, 512, BlockTeam, Epilogue>>(problem, 1, 1);

    // Threads hold fewer scores where many multiprocessors would be idle, and more where blocks
    // would have to share one.
    Limits limits, long_limits;
    JAX_DSA_TRY(Clustered<16>::read_limits(limits));
    JAX_DSA_TRY(Clustered<32>::read_limits(long_limits));
    const int64_t all_blocks = problem.rows * blocks;
    if (blocks <= 4 && 4 * all_blocks <= limits.multiprocessors &&
        limits.holds(problem.rows, blocks_for<8>(reach))) {
      return launch<Clustered<8>>(problem, blocks_for<8>(reach), 1);
    }
    const bool is_tight = blocks >= 8 && 8 * all_blocks > 7 * limits.multiprocessors;
    if ((is_tight || blocks > kMaxClusterSize) &&
        long_limits.holds(problem.rows, blocks_for<32>(reach))) {
      return launch<Clustered<32>>(problem, blocks_for<32>(reach), 1);
    }
    if (limits.holds(problem.rows, blocks)) return launch<Clustered<16>>(problem, blocks, 1);

    const int64_t splits = (blocks - 1) / kSplitBlocks + 1;
    const int64_t split_blocks =
        blocks_for<16>(reach_of(split_length(problem.columns, splits, problem.k),
                                reach == problem.columns && !problem.starts));
    if (blocks > 2 * kMaxClusterSize && all_blocks <= limits.multiprocessors &&
        splits <= most_splits(problem) && limits.holds(problem.rows * splits, split_blocks)) {
      return launch_splits<Clustered<16>>(problem, split_blocks, splits);
    }
    return filter(problem);
  }

 private:
  // Scores that start within a 16-byte vector take up room from the start of that vector.
  static int64_t reach_of(int64_t length, bool is_aligned) {
    return length + (is_aligned ? 0 : Score::kPerVector - 1);
  }

  template <int kPerThread>
  static int64_t blocks_for(int64_t reach) {
    return (reach - 1) / (512 * kPerThread) + 1;
  }

  cudaError_t filter(const Problem& problem) const {
    using Filtering = FilteringKernel<Score, 512, Epilogue>;
    Limits limits;
    JAX_DSA_TRY(Filtering::read_limits(limits));
    const uint32_t cluster_size = cluster_size_for(problem, limits);
    const uint32_t splits = splits_for(problem, limits, cluster_size);
    return splits == 1 ? launch<Filtering>(problem, cluster_size, 1)
                       : launch_splits<Filtering>(problem, 1, splits);
  }

  // Each split of a row gets its own top k. Side by side, those make a short row with the same
  // top k, in the same order.
  template <typename Kernel>
  cudaError_t launch_splits(const Problem& problem, uint32_t cluster_size, uint32_t splits) const {
    Problem split = problem, combine = problem;
    split.offsets = nullptr;
    split.by_score = split.has_wide_indices = false;
    split.indices = scratch.data;
    split.values = static_cast<int32_t*>(scratch.data) + problem.rows * splits * problem.k;
    JAX_DSA_TRY(launch<Kernel>(split, cluster_size, splits));
    combine.scores = split.values;
    combine.labels = static_cast<int32_t*>(split.indices);
    combine.starts = combine.ends = nullptr;
    combine.columns = splits * problem.k;
    return TopK(stream, {}, epilogue).launch(combine);
  }

  int64_t most_splits(const Problem& problem) const {
    return scratch.bytes / (problem.rows * problem.k * (sizeof(int32_t) + sizeof(Bits)));
  }

  // As many blocks a row as have a multiprocessor and a chunk each, and can all run at once.
  // Clusters larger than pairs leave about a quarter of the multiprocessors out of reach.
  static uint32_t cluster_size_for(const Problem& problem, const Limits& limits) {
    if (problem.columns <= 2 * kPerChunk) return 1;
    const int64_t fair = limits.multiprocessors / problem.rows;
    int64_t size = std::min({fair > 2 ? fair * 3 / 4 : fair, (problem.columns - 1) / kPerChunk + 1,
                             int64_t{kMaxClusterSize}});
    while (size > 1 && !limits.holds(problem.rows, size)) --size;
    return std::max<int64_t>(size, 1);
  }

  // Splitting costs a second launch, so it is for rows that would keep a few blocks busy for long.
  uint32_t splits_for(const Problem& problem, const Limits& limits, uint32_t cluster_size) const {
    constexpr int64_t kChunksPerLaunch = 6;
    const int64_t chunks = problem.columns / kPerChunk;
    const auto chunks_in_turn = [&](int64_t splits) {
      return chunks / splits + kChunksPerLaunch + splits * problem.k / kPerChunk / cluster_size;
    };
    const int64_t most =
        std::min<int64_t>(limits.multiprocessors / problem.rows, most_splits(problem));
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

  template <typename Kernel>
  cudaError_t launch(const Problem& problem, uint32_t cluster_size, uint32_t splits) const {
    const bool is_guarded = !is_whole_vectors(problem, problem.rows * problem.columns);
    const Schedule schedule = {cluster_size, splits, is_guarded};
    return Kernel::launch(dim3(problem.rows, cluster_size, splits), stream, problem, schedule,
                          epilogue);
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
