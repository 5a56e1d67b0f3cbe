// The epilogue of `indexer_scores`: it writes whole lines of scores to global memory.

#pragma once

#include "sm90/indexer_prefill/score_ring.cuh"

namespace jax_dsa::sm90::indexer_prefill {

template <int kTaskQueries>
struct StoreEpilogue {
  static constexpr int kQueries = kTaskQueries;
  static constexpr int kAbsentBits = 0xFF800000;  // -inf

  float* scores;      // [rows, columns]
  bool fill_outside;  // Whether the steps that no query sees must read -inf too.

  struct Shared {};

  template <Layout>
  __device__ void run(const Problem& problem, int query, ScoreRing<kQueries>& ring, Shared&) const {
    const int lane = threadIdx.x % 32;
    const bool is_aligned = problem.columns % 4 == 0;
    for_each_task<kQueries>(problem, [&](const Task& task) {
      const bool is_query = query < task.queries;
      const Window window = is_query ? window_of(problem, task.first_row + query) : Window{};
      float* const row = scores + int64_t{task.first_row + query} * problem.columns;

#pragma unroll 1
      for (int walked = 0; walked < task.length(); walked += kStepKeys) {
        const float* step = ring.wait_until_full().scores[query];
        const int first = task.step_after(walked);
        if (is_aligned && first >= window.start && first + kStepKeys <= window.end) {
          __stcs(reinterpret_cast<float4*>(row + first) + lane,
                 reinterpret_cast<const float4*>(step)[lane]);
        } else if (is_query) {
#pragma unroll 1
          for (int column = first + lane; column < min(first + kStepKeys, task.span.end);
               column += 32) {
            const bool counts = column >= window.start && column < window.end;
            __stcs(row + column, counts ? step[column - first] : -INFINITY);
          }
        }
        ring.mark_empty();
      }

      if (fill_outside && is_query) {
        fill(row, {task.span.start, task.seen.start}, is_aligned);
        fill(row, {task.seen.end, task.span.end}, is_aligned);
      }
    });
  }

  static __device__ void fill(float* row, Window unseen, bool is_aligned) {
    const int width = is_aligned ? 4 : 1;
    for (int column = unseen.start + width * (threadIdx.x % 32); column < unseen.end;
         column += 32 * width) {
      if (is_aligned) {
        __stcs(reinterpret_cast<float4*>(row + column),
               {-INFINITY, -INFINITY, -INFINITY, -INFINITY});
      } else {
        __stcs(row + column, -INFINITY);
      }
    }
  }
};

}  // namespace jax_dsa::sm90::indexer_prefill
