// The kernel for longer rows. One block, or one cluster, reads a row once, keeps the scores that
// pass a cut, and selects from those.

#pragma once

#include "top_k/cluster.cuh"
#include "top_k/filter.cuh"
#include "top_k/output.cuh"
#include "top_k/sort.cuh"

namespace jax_dsa::top_k {

// Leaves candidates that include the window's top k in the cluster's first block. Returns the
// number of their groups, which is 0 in the other blocks.
template <typename Score, typename Block>
__device__ uint32_t find_candidates(Block& block, const Window<Score>& window, uint32_t k,
                                    const Schedule& schedule, uint32_t blocks, Cut& cut) {
  using Filter = Filter<Score, Block>;
  // A cut that lets too few pass is tried again lower. The third attempt lets everything pass.
  for (float margin = 1;; margin = margin == 1 ? 4 : 16 * Block::kThreads) {
    Sample<Score, Block> sample(block, window);
    uint32_t from = 0, to = after_loads(window.end);
    if (blocks > 1) {
      const uint32_t share =
          ((to - 1) / Filter::kPerWarp / after_loads(blocks) + 1) * Filter::kPerWarp;
      from = blockIdx.y * share;
      to = min(from + share, to);
    }
    Filter filter(block, window, from, to, schedule.is_guarded);
    filter.prefetch(1);
    cut = sample.cut(after_loads(k), margin);
    const uint32_t count = filter.run(after_loads(k), cut);
#ifdef JAX_DSA_CLUSTERS
    if (blocks > 1) {
      Cluster<Block> cluster(block, blocks, count);
      const bool is_enough = cluster.total() >= k;
      const uint32_t groups =
          is_enough && blockIdx.y == 0 ? cluster.gather(after_loads(k), cut) : 0;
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

template <typename Score, uint32_t kThreads, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    filtering_kernel(const Problem problem, const Schedule schedule,
                     const __grid_constant__ Epilogue epilogue) {
  using Block = Block<kThreads>;
  Block block(shared_memory<typename Block::Shared>());
  const uint32_t k = problem.k;

  // Window
  const Span span = wait_for_window<Epilogue>(problem, schedule);
  const Window<Score> window = open_window<Score>(problem, span);
  const uint32_t blocks = span.length > Filter<Score, Block>::kPerChunk ? schedule.cluster_size : 1;
  if (blockIdx.y >= blocks) return;

  // Winners
  bool may_have_lowest = true;
  if (__builtin_expect(span.length > k, true)) {
    Cut cut;
    const uint32_t groups = find_candidates(block, window, k, schedule, blocks, cut);
    if (groups) {
      Selection<Block> selection(block, groups);
      const LastWinner last = selection.last_winner(k, cut);
      may_have_lowest = last.key <= kLowestKey;
      selection.collect(last);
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
    if (problem.by_score && span.length > 1) sort_winners(block, min(span.length, k));
    write_results(block, problem, {result_row() * k, span.length, k}, span, window);
    if (schedule.splits == 1 && epilogue.is_needed(may_have_lowest)) __syncthreads(), epilogue();
  }
#ifdef JAX_DSA_CLUSTERS
  if (blocks > 1) Cluster<Block>::wait();
#endif
}

}  // namespace jax_dsa::top_k
