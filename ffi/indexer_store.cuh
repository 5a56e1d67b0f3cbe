// The work of the third warpgroup in `indexer_scores`: it writes whole lines of scores out.

#pragma once

#include "indexer_task.cuh"

namespace jax_dsa::indexer {

template <int kQueries>
struct Storer {
  struct Shared {};

  float* scores;      // [rows, columns]
  bool fill_outside;  // Whether the steps that no query sees must read -inf too.

  __device__ void operator()(const Problem& problem, ScoreRing<kQueries>& ring, Shared&) const {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32 % 4, 0), lane = threadIdx.x % 32;
    Cursor<ScoreRing<kQueries>::kSteps> cursor;
    for_each_task<kQueries>(problem, [&](const Task& task) {
      const auto row_of = [&](int query) {
        return scores + int64_t{task.first_row + query} * problem.columns;
      };
      Window windows[kQueries / 4];
#pragma unroll
      for (int i = 0, query = warp; i < kQueries / 4; ++i, query += 4) {
        windows[i] = query < task.queries ? window_of(problem, task.first_row + query) : Window{};
      }

      for_each_step(task, ring, cursor, [&](int first, const auto& step) {
#pragma unroll
        for (int i = 0, query = warp; i < kQueries / 4; ++i, query += 4) {
          if (query >= task.queries) continue;
#pragma unroll
          for (int key = lane, j = 0; j < kStepKeys / 32; key += 32, ++j) {
            const int column = first + key;
            const float score = step[query][key];
            const bool counts = column >= windows[i].start && column < windows[i].end &&
                                __float_as_int(score) != kAbsentBits;
            if (column < task.span.end) __stcs(row_of(query) + column, counts ? score : -INFINITY);
          }
        }
      });

      if (!fill_outside) return;
      for (int query = warp; query < task.queries; query += 4) {
        for (const Window unseen : {Window{task.span.start, task.seen.start},
                                    Window{task.seen.end, task.span.end}}) {
          for (int column = unseen.start + lane; column < unseen.end; column += 32) {
            __stcs(row_of(query) + column, -INFINITY);
          }
        }
      }
    });
  }
};

}  // namespace jax_dsa::indexer
