// The top-k kernel. One block, or one cluster, selects from one row and reads it once.
// docs/native-top-k.md explains the design.
#pragma once

#include "top_k_cluster.cuh"
#include "top_k_filter.cuh"
#include "top_k_keys.cuh"
#include "top_k_resident.cuh"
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
  uint32_t cluster_size;    // The grid is rows x cluster_size x parts.
  uint32_t parts;           // Each part of a window gets a row of results.
  uint32_t length_per_run;  // Longer windows get a larger sample.
  bool is_guarded;          // The array's first or last 16-byte vector is not whole.
  uint32_t ahead, trigger;
};

// Keeps the compiler from starting any work on `x` before the loads above it are under way.
inline __device__ uint32_t after_loads(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Leaves candidates that include the window's top k in the cluster's first block. Returns the
// number of their groups, which is 0 in the other blocks.
template <typename Score, typename Block>
__device__ uint32_t find_candidates(Block& block, const Window<Score>& window, uint32_t k,
                                    const Schedule& schedule, uint32_t blocks, Cut& cut) {
  using Filter = Filter<Score, Block>;
  // A cut that lets too few pass is tried again lower. The third attempt lets everything pass.
  for (float caution = 1;; caution = caution == 1 ? 4 : 16 * Block::kThreads) {
    Sample<Score, Block> sample(block, window, schedule.length_per_run);
    uint32_t from = 0, to = after_loads(window.end);
    if (blocks > 1) {
      const uint32_t share = ((to - 1) / Filter::kPerWarp / after_loads(blocks) + 1) * Filter::kPerWarp;
      from = blockIdx.y * share;
      to = min(from + share, to);
    }
    Filter filter(block, window, from, to, schedule.is_guarded);
    if (schedule.ahead && block.thread == 0) window.prefetch(from + Filter::kPerChunk, min(to, from + schedule.ahead * Filter::kPerChunk));
    cut = sample.cut(after_loads(k), caution);
    const uint32_t count = filter.run(after_loads(k), cut, schedule.ahead);
#ifdef JAX_DSA_CLUSTERS
    if (blocks > 1) {
      Cluster<Block> cluster(block, blocks, count);
      const bool is_enough = cluster.total() >= k;
      const uint32_t groups = is_enough && blockIdx.y == 0 ? cluster.gather(after_loads(k), cut) : 0;
      cluster.arrive();
      if (is_enough) return groups;
      cluster.wait();
      continue;
    }
#endif
    const uint32_t groups = block.close_list(count);
    if (count >= k) return groups;
  }
}

template <typename Index, typename Block>
__device__ void write_indices(Block& block, const Problem& problem, int64_t first_slot,
                              uint32_t count, uint32_t column_of_origin) {
  const Index offset = problem.offsets ? static_cast<const Index*>(problem.offsets)[blockIdx.x] : 0;
  Index* indices = static_cast<Index*>(problem.indices) + first_slot;
#pragma unroll 1
  for (uint32_t i = block.thread; i < problem.k; i += Block::kThreads) {
    int32_t column = i < count ? int32_t(column_of_origin + block.shared.winners[i].position) : -1;
    if (problem.labels) column = problem.labels[int64_t{blockIdx.x} * problem.columns + column];
    indices[i] = column < 0 ? ~Index{0} : column + offset;
  }
}

template <typename Score, typename Block>
__device__ void write_values(Block& block, const Problem& problem, int64_t first_slot,
                             uint32_t count, const Window<Score>& window) {
  auto* values = static_cast<typename Score::Bits*>(problem.values) + first_slot;
#pragma unroll 1
  for (uint32_t i = block.thread; i < problem.k; i += Block::kThreads) {
    const Candidate winner = i < count ? block.shared.winners[i] : Candidate{kLowestKey};
    values[i] = Score::is_shared(winner.key) ? window.bits_at(winner.position) : Score::bits(winner.key);
  }
}

// The launch may overlap the kernel before, whose results are safe to read from here on.
inline __device__ void wait_for_inputs(const Schedule& schedule) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  if (schedule.trigger == 2) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Span {
  uint32_t start, length;
};

inline __device__ Span clipped_window(const Problem& problem) {
  const int32_t given_start = problem.starts ? problem.starts[blockIdx.x] : 0;
  const int32_t given_end = problem.ends ? problem.ends[blockIdx.x] : problem.columns;
  const int32_t end = max(min(given_end, problem.columns), 0);
  const uint32_t start = max(min(given_start, end), 0);
  return {start, end - start};
}

template <typename Score>
__device__ Window<Score> open_window(const Problem& problem, Span span) {
  const auto* scores = static_cast<const typename Score::Bits*>(problem.scores);
  return {scores + uint64_t{blockIdx.x} * uint32_t(problem.columns) + span.start, span.length};
}

template <typename Score, typename Block>
__device__ void write_results(Block& block, const Problem& problem, uint32_t result_row, Span span,
                              const Window<Score>& window) {
  const int64_t first_slot = uint64_t{result_row} * problem.k;
  if (problem.has_wide_indices) {
    write_indices<uint64_t>(block, problem, first_slot, span.length, span.start - window.begin);
  } else {
    write_indices<uint32_t>(block, problem, first_slot, span.length, span.start - window.begin);
  }
  if (problem.values) write_values(block, problem, first_slot, span.length, window);
}

template <typename Block>
__device__ typename Block::Shared& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<typename Block::Shared*>(memory);
}

template <typename Score, uint32_t kThreads>
__device__ void long_rows(const Problem& problem, const Schedule& schedule) {
  using Block = Block<kThreads>;
  Block block(shared_memory<Block>());
  const uint32_t k = problem.k;
  wait_for_inputs(schedule);

  // Window
  Span span = clipped_window(problem);
  if (__builtin_expect(schedule.parts > 1, false)) {
    // No share is below k, so that unused slots come only after all the real ones.
    const uint32_t share = max(k, span.length / schedule.parts + 1);
    const uint32_t skipped = min(blockIdx.z * share, span.length);
    span = {span.start + skipped, min(share, span.length - skipped)};
  }
  const Window<Score> window = open_window<Score>(problem, span);
  const uint32_t blocks = span.length > Filter<Score, Block>::kPerChunk ? schedule.cluster_size : 1;
  if (blockIdx.y >= blocks) return;

  // Winners
  uint32_t unsorted = span.length;
  if (__builtin_expect(span.length > k, true)) {
    Cut cut;
    const uint32_t groups = find_candidates(block, window, k, schedule, blocks, cut);
    if (groups) {
      Selection<Block> selection(block, groups);
      const LastWinner bar = selection.last_winner(k, cut);
      if (problem.by_score) {
        unsorted = selection.collect_ties_last(k, bar);
      } else {
        selection.collect(bar);
      }
    }
  } else {
    const bool needs_keys = problem.values || problem.by_score;
#pragma unroll 1
    for (uint32_t i = block.thread; i < span.length; i += kThreads) {
      const uint32_t position = window.begin + i;
      block.shared.winners[i] = {needs_keys ? window.key_at(position) : kNoKey, position};
    }
  }

  // Output
  if (blockIdx.y == 0) {
    if (problem.by_score && unsorted > 1) sort_winners(block, unsorted);
    write_results(block, problem, blockIdx.x * schedule.parts + blockIdx.z, span, window);
  }
#ifdef JAX_DSA_CLUSTERS
  if (blocks > 1) Cluster<Block>::wait();
#endif
}

template <typename Score, uint32_t kThreads>
__device__ void short_rows(const Problem& problem, const Schedule& schedule) {
  using Block = Block<kThreads, false>;
  Block block(shared_memory<Block>());
  Candidate* const winners = block.shared.winners;
  wait_for_inputs(schedule);

  const Span span = clipped_window(problem);
  const Window<Score> window = open_window<Score>(problem, span);
  const uint32_t count = min(problem.k, span.length);
  if (__builtin_expect(span.length > count, true)) {
    ResidentRow<Score, Block>(block, window, schedule.is_guarded).select(count);
  } else {
#pragma unroll 1
    for (uint32_t i = block.thread; i < count; i += kThreads) winners[i].position = window.begin + i;
  }
  if (problem.by_score || problem.values) {
#pragma unroll 4
    for (uint32_t i = block.thread; i < count; i += kThreads) {
      winners[i].key = window.key_at(winners[i].position);
    }
    if (problem.by_score && count > 1) sort_winners(block, count);
  }
  write_results(block, problem, blockIdx.x, span, window);
}

template <typename Score, uint32_t kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    long_rows_kernel(const Problem problem, const Schedule schedule) {
  long_rows<Score, kThreads>(problem, schedule);
}

template <typename Score, uint32_t kThreads>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    short_rows_kernel(const Problem problem, const Schedule schedule) {
  short_rows<Score, kThreads>(problem, schedule);
}

}  // namespace jax_dsa
