// What the indexer is asked for, and how the blocks share out its tasks.

#pragma once

#include <cuda.h>

#include <cstdint>

#include "common/warp.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kChannels = 128;
constexpr int kTileKeys = 64;             // The rows of one WGMMA.
constexpr int kTileColumns = 256;         // Its columns: all heads of a task's queries.
constexpr int kStepKeys = 2 * kTileKeys;  // One tile for each scoring warpgroup.

struct Problem {
  CUtensorMap keys;  // All rows of 128 bytes, of every batch entry or every page.
  const uint8_t* q;
  const float *q_scales, *key_scales, *weights;
  const int32_t *starts, *ends;  // One for each row, or null.
  const int32_t* first_entry;    // The entry of the keys that goes with q's first, or null for 0.
  const int32_t* page_table;     // [entries, columns >> page_bits], or null.
  int entries, rows, columns;    // The last two count the queries and keys of one entry.
  int pages, page_bits;
  int span;  // The most keys in one task, a multiple of kStepKeys.
};

struct Window {
  int start, end;
};

__device__ inline Window window_of(const Problem& problem, int row) {
  const int start = problem.starts ? min(max(problem.starts[row], 0), problem.columns) : 0;
  return {start,
          problem.ends ? min(max(problem.ends[row], start), problem.columns) : problem.columns};
}

// A few neighbouring queries, against one span of keys.
struct Task {
  int entry, first_row, queries;
  Window span;
  Window seen;  // The whole steps of the span that some query sees.
};

template <int kQueries>
__host__ __device__ inline int64_t count_tasks(const Problem& problem) {
  const int64_t tiles = (problem.rows + kQueries - 1) / kQueries;
  return problem.entries * tiles * ((problem.columns + problem.span - 1) / problem.span);
}

// Calls visit(task) for each task of this block. Causal rows grow longer, so the blocks take tasks
// from the last, in rounds of alternating direction.
template <int kQueries, typename Visit>
__device__ inline void for_each_task(const Problem& problem, Visit visit) {
  const int tiles = (problem.rows + kQueries - 1) / kQueries;
  const int spans = (problem.columns + problem.span - 1) / problem.span;
  int turn = blockIdx.x;
  for (int left = problem.entries * tiles * spans; turn < left; left -= gridDim.x) {
    const int index = left - 1 - turn, first_query = index % tiles * kQueries;
    turn = gridDim.x - 1 - turn;

    Task task;
    task.entry = index / tiles / spans;
    task.first_row = task.entry * problem.rows + first_query;
    task.queries = min(kQueries, problem.rows - first_query);
    task.span.start = index / tiles % spans * problem.span;
    task.span.end = min(task.span.start + problem.span, problem.columns);

    const int query = min(static_cast<int>(threadIdx.x % kQueries), task.queries - 1);
    const Window window = window_of(problem, task.first_row + query);
    const int start = max(window.start, task.span.start), end = min(window.end, task.span.end);
    const int first = __reduce_min_sync(kAllLanes, start < end ? start : task.span.end);
    const int last = __reduce_max_sync(kAllLanes, start < end ? end : 0);
    task.seen = {first & -kStepKeys, (last + kStepKeys - 1) & -kStepKeys};
    if (last == 0) task.seen = {task.span.start, task.span.start};
    visit(task);
  }
}

}  // namespace jax_dsa::sm90::indexer_prefill
