// What the indexer is asked for, and how the blocks share out its tasks.

#pragma once

#include <cuda.h>

#include <cstdint>

#include "common/warp.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kChannels = 128;
constexpr int kTileKeys = 64;             // The rows of one WGMMA.
constexpr int kStepKeys = 2 * kTileKeys;  // One tile for each scoring warpgroup.
constexpr int kRunKeys = 8, kStepRuns = kStepKeys / kRunKeys;

// What a column of scores stands for: a position, or a key of its task's runs.
enum class Layout { kDense, kPages, kRuns };

// Eight neighbouring keys that are among the candidates of some of a task's queries.
struct alignas(8) Run {
  uint32_t row : 24;     // Of the first key, over 8.
  uint32_t queries : 8;  // A bit for each.
  int position;
};

struct Problem {
  CUtensorMap keys;  // All rows of 128 bytes. Its box is a tile, or a run if there are runs.
  const uint8_t* q;
  const uint32_t* q_scales;  // Each is a float32, or the four scale bytes of FP4.
  const float *key_scales, *weights;
  const int32_t *starts, *ends;  // One for each row, or null.
  const int32_t* first_entry;    // The entry of the keys that goes with q's first, or null for 0.
  const int32_t* page_table;     // [entries, columns >> page_bits], or null.
  const Run* runs;               // [tasks, columns / kRunKeys], or null.
  int entries, rows, columns;    // The last two count the queries and keys of one entry.
  int heads;
  int pages, page_bits;
  int longest_walk = INT32_MAX;  // Tasks that see more keys are passed over.
  int span;                      // The most keys in one task, a multiple of kStepKeys.
  bool is_interleaved;           // Whether the keys' channels are in the order of unpacked FP4.
  bool is_q_fp4;

  __device__ int key_entry(int entry) const { return entry + (first_entry ? *first_entry : 0); }
};

struct Window {
  int start, end;

  __device__ Window operator&(Window other) const {
    return {max(start, other.start), min(end, other.end)};
  }

  __device__ Window whole_steps() const {
    return {start & -kStepKeys, (end + kStepKeys - 1) & -kStepKeys};
  }
};

__device__ inline Window window_of(const Problem& problem, int row) {
  const int start = problem.starts ? min(max(problem.starts[row], 0), problem.columns) : 0;
  return {start,
          problem.ends ? min(max(problem.ends[row], start), problem.columns) : problem.columns};
}

// A few neighbouring queries, against one span of keys.
struct Task {
  int number, entry, first_row, queries;
  Window span;
  Window seen;  // The whole steps of the span that some query sees.

  __device__ int length() const { return seen.end - seen.start; }

  // The first column of the step that comes after `walked` keys. The walk starts with the newest,
  // which tend to score best.
  __device__ int step_after(int walked) const { return seen.end - kStepKeys - walked; }

  __device__ const Run* runs(const Problem& problem) const {
    return problem.runs + int64_t{number} * (problem.columns / kRunKeys);
  }
};

template <int kQueries>
__host__ __device__ inline int64_t count_tasks(const Problem& problem) {
  const int64_t tiles = (problem.rows + kQueries - 1) / kQueries;
  return problem.entries * tiles * ((problem.columns + problem.span - 1) / problem.span);
}

// A whole warp works it out.
template <int kQueries>
__device__ inline Task find_task(const Problem& problem, int number) {
  const int tiles = (problem.rows + kQueries - 1) / kQueries;
  const int spans = (problem.columns + problem.span - 1) / problem.span;
  const int first_query = number % tiles * kQueries;
  Task task = {number, number / tiles / spans};
  task.first_row = task.entry * problem.rows + first_query;
  task.queries = min(kQueries, problem.rows - first_query);
  task.span.start = number / tiles % spans * problem.span;
  task.span.end = min(task.span.start + problem.span, problem.columns);

  const int query = min(static_cast<int>(threadIdx.x % kQueries), task.queries - 1);
  const auto [start, end] = window_of(problem, task.first_row + query) & task.span;
  const int first = __reduce_min_sync(kAllLanes, start < end ? start : task.span.end);
  const int last = __reduce_max_sync(kAllLanes, start < end ? end : 0);
  task.seen = last ? Window{first, last}.whole_steps() : Window{task.span.start, task.span.start};
  return task;
}

// Calls visit(task) for each task of this block. Causal rows grow longer, so the blocks take tasks
// from the last, in rounds of alternating direction.
template <int kQueries, typename Visit>
__device__ inline void for_each_task(const Problem& problem, Visit visit) {
  int turn = blockIdx.x;
  for (int left = count_tasks<kQueries>(problem); turn < left; left -= gridDim.x) {
    const Task task = find_task<kQueries>(problem, left - 1 - turn);
    if (task.length() <= problem.longest_walk) visit(task);
    turn = gridDim.x - 1 - turn;
  }
}

}  // namespace jax_dsa::sm90::indexer_prefill
