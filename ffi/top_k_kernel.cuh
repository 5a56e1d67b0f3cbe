// The top-k kernel. One block, or one cluster, selects from one row and reads it once.
// docs/native-top-k.md explains the design.
#pragma once

#include "top_k_cluster.cuh"
#include "top_k_filter.cuh"
#include "top_k_keys.cuh"
#include "top_k_sort.cuh"

namespace jax_dsa {

struct Problem {
  const void* scores;
  const int32_t *starts, *ends;  // Null when absent, like `offsets` and `values`.
  const void* offsets;
  void *values, *indices;
  int64_t rows;
  int32_t columns;
  uint32_t k;
  bool by_score, has_wide_indices;
  const int32_t* labels;  // If not null, the index to report for each score, or -1.
};

struct Schedule {
  int64_t first_row;
  uint32_t cluster_size;  // The grid is rows x cluster_size x parts.
  uint32_t parts;         // Each part of a window gets a row of results.
  uint32_t length_per_run;  // Longer windows get a larger sample.
  uint32_t ahead, trigger;
};

// Leaves candidates that include the window's top k in the cluster's first block. Returns their
// number, which is 0 in the other blocks.
template <typename Score, typename Block>
__device__ uint32_t find_candidates(Block& block, const Window<Score>& window, uint32_t k,
                                    const Schedule& schedule, uint32_t blocks, Cut& cut) {
  using Filter = Filter<Score, Block>;
  uint32_t from = 0, to = window.end;
  if (blocks > 1) {
    const uint32_t share = ((window.end - 1) / Filter::kPerWarp / blocks + 1) * Filter::kPerWarp;
    from = blockIdx.y * share;
    to = min(from + share, window.end);
  }
  // A cut that lets too few pass is tried again lower. The third attempt lets everything pass.
  for (uint32_t caution = 1;; caution = caution == 1 ? 4 : 16 * Block::kThreads) {
    Sample<Score, Block> sample(block, window, k, caution, schedule.length_per_run);
    Filter filter(block, window, from, to);
    if (schedule.ahead && block.thread == 0) window.prefetch(from + Filter::kPerChunk, min(to, from + schedule.ahead * Filter::kPerChunk));
    cut = sample.cut();
    Cut own_cut = cut;
    uint32_t count = filter.run(k, own_cut, schedule.ahead);
#ifdef JAX_DSA_CLUSTERS
    if (blocks > 1) {
      Cluster<Block> cluster(block, blocks, count);
      const bool is_enough = cluster.total() >= k;
      count = is_enough && blockIdx.y == 0 ? cluster.gather(k, cut) : 0;
      cluster.arrive();
      if (is_enough) return count;
      cluster.wait();
    }
#endif
    if (count >= k) return count;
  }
}

template <typename Score, typename Block>
__device__ void write_row(Block& block, const Problem& problem, const Window<Score>& window,
                          int64_t row, uint32_t count, uint32_t start, uint64_t offset) {
  using Bits = typename Score::Bits;
#pragma unroll 1
  for (uint32_t i = block.thread; i < problem.k; i += Block::kThreads) {
    const Candidate winner = i < count ? block.shared.winners[i] : Candidate{};
    const int64_t slot = (row * gridDim.z + blockIdx.z) * problem.k + i;
    int32_t column = i < count ? start - window.begin + winner.position : -1;
    if (problem.labels) column = problem.labels[row * problem.columns + column];
    const uint64_t index = column < 0 ? ~uint64_t{0} : column + offset;
    if (problem.has_wide_indices) {
      static_cast<uint64_t*>(problem.indices)[slot] = index;
    } else {
      static_cast<uint32_t*>(problem.indices)[slot] = uint32_t(index);
    }
    if (problem.values) {
      static_cast<Bits*>(problem.values)[slot] =
          Score::is_shared(winner.key) ? window.origin[winner.position] : Score::bits(winner.key);
    }
  }
}

template <typename Score, uint32_t kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    top_k_kernel(const Problem problem, const Schedule schedule) {
  using Bits = typename Score::Bits;
  using Block = Block<kThreads>;
  extern __shared__ uint4 memory[];
  Block block(*reinterpret_cast<typename Block::Shared*>(memory));
  const int64_t row = schedule.first_row + blockIdx.x;
  const uint32_t k = problem.k;

#if __CUDA_ARCH__ >= 900
  // The launch may overlap the kernel before, whose results are safe to read from here on.
  if (schedule.trigger == 1) asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (schedule.trigger == 2) asm volatile("griddepcontrol.launch_dependents;");
#endif

  // Window
  int32_t start = problem.starts ? problem.starts[row] : 0;
  int32_t end = problem.ends ? problem.ends[row] : problem.columns;
  uint64_t offset = 0;
  if (problem.offsets) {
    offset = problem.has_wide_indices ? static_cast<const uint64_t*>(problem.offsets)[row]
                                      : static_cast<const uint32_t*>(problem.offsets)[row];
  }
  start = min(max(start, 0), problem.columns);
  end = min(max(end, start), problem.columns);
  if (schedule.parts > 1) {
    // No share is below k, so that unused slots come only after all the real ones.
    const uint32_t share = max(k, uint32_t(end - start) / schedule.parts + 1);
    start += min(blockIdx.z * share, uint32_t(end - start));
    end = start + min(share, uint32_t(end - start));
  }
  const Bits* scores = static_cast<const Bits*>(problem.scores);
  const Window<Score> window(scores + row * problem.columns + start, end - start, scores,
                             scores + problem.rows * problem.columns);
  const bool is_short = window.length() <= max(k, Filter<Score, Block>::kPerChunk);
  const uint32_t blocks = is_short ? 1 : schedule.cluster_size;
  if (blockIdx.y >= blocks) return;

  // Winners
  uint32_t unsorted = window.length();
  if (window.length() <= k) {
    const bool needs_keys = problem.values || problem.by_score;
#pragma unroll 1
    for (uint32_t i = block.thread; i < window.length(); i += kThreads) {
      const uint32_t position = window.begin + i;
      block.shared.winners[i] = {needs_keys ? Score::key(window.origin[position]) : 0, position};
    }
    __syncthreads();
  } else {
    Cut cut;
    const uint32_t count = find_candidates(block, window, k, schedule, blocks, cut);
#if __CUDA_ARCH__ >= 900
    if (schedule.trigger == 3) asm volatile("griddepcontrol.launch_dependents;");
#endif
    if (count) {
      Selection<Block> selection(block, count);
      const LastWinner last = selection.find_last_winner(k, cut);
      selection.collect(k, last, problem.by_score);
      unsorted = k - last.ties;
    }
  }

  // Output
  if (blockIdx.y == 0) {
    if (problem.by_score && unsorted > 1) sort_winners(block, unsorted);
    write_row(block, problem, window, row, min(k, window.length()), start, offset);
  }
#ifdef JAX_DSA_CLUSTERS
  if (blocks > 1) Cluster<Block>::wait();
#endif
}

}  // namespace jax_dsa
