// The epilogue of `indexer_scores`: it writes whole lines of scores to global memory.

#pragma once

#include "sm90/indexer_prefill/score_ring.cuh"

namespace jax_dsa::sm90::indexer_prefill {

template <int kQueries>
struct StoreEpilogue {
  struct Shared {};
  static constexpr int kAbsentBits = 0xFF800000;  // -inf

  float* scores;      // [rows, columns]
  bool fill_outside;  // Whether the steps that no query sees must read -inf too.

  __device__ void operator()(const Problem& problem, ScoreRing<kQueries>& ring, Shared&) const {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 % 4, 0), lane = threadIdx.x % 32;
    typename ScoreRing<kQueries>::State consumer;
    for_each_task<kQueries>(problem, [&](const Task& task) {
      const auto row_of = [&](int query) {
        return scores + int64_t{task.first_row + query} * problem.columns;
      };
      Window windows[kQueries / 4];
      float* rows[kQueries / 4];
#pragma unroll
      for (int i = 0, query = warp; i < kQueries / 4; ++i, query += 4) {
        windows[i] = query < task.queries ? window_of(problem, task.first_row + query) : Window{};
        rows[i] = row_of(query);
      }
      const bool is_aligned = problem.columns % 4 == 0;

      for_each_step(task, ring, consumer, [&](int first, const auto& step) {
#pragma unroll
        for (int i = 0, query = warp; i < kQueries / 4; ++i, query += 4) {
          if (is_aligned && first >= windows[i].start && first + kStepKeys <= windows[i].end) {
            __stcs(reinterpret_cast<float4*>(rows[i] + first) + lane,
                   reinterpret_cast<const float4*>(step[query])[lane]);
          } else if (query < task.queries) {
#pragma unroll 1
            for (int column = first + lane; column < min(first + kStepKeys, task.span.end);
                 column += 32) {
              const bool counts = column >= windows[i].start && column < windows[i].end;
              __stcs(rows[i] + column, counts ? step[query][column - first] : -INFINITY);
            }
          }
        }
      });

      if (!fill_outside) return;
      for (int query = warp; query < task.queries; query += 4) {
        fill(row_of(query), {task.span.start, task.seen.start}, is_aligned);
        fill(row_of(query), {task.seen.end, task.span.end}, is_aligned);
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
