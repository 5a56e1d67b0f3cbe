// Lists the union of the candidates of each task's queries, as runs in ascending order. The runs
// laid end to end are the task's columns, and each query's window becomes a window of those.

#pragma once

#include "sm90/indexer_prefill/candidates.cuh"

namespace jax_dsa::sm90::indexer_prefill {

struct UnionPlan {
  Candidates candidates;
  int masked_walk;  // A task whose walk is no longer is left to the masks, and gets no runs.
  Run* runs;        // [tasks, width]
  int width;        // A multiple of kStepRuns.
  int32_t *starts, *ends;
};

constexpr int kPlanThreads = 512, kPlanWarps = kPlanThreads / 32;
constexpr int kMarkedRuns = 32768;  // Longer windows take several passes.

// It is -1 if the run is on no page.
__device__ inline int row_of_run(const Problem& problem, int entry, int position) {
  if (!problem.page_table) return entry * problem.columns + position;
  const int bits = problem.page_bits, place = position >> bits;
  const uint32_t page = problem.page_table[int64_t{entry} * (problem.columns >> bits) + place];
  return page < problem.pages ? position + (int(page) - place) * (1 << bits) : -1;
}

// A block takes one task.
template <int kQueries>
__global__ void __launch_bounds__(kPlanThreads, 4)
    plan_kernel(const __grid_constant__ Problem problem, const UnionPlan plan) {
  __shared__ uint32_t marks[kMarkedRuns / 4];  // A byte for each run, with a bit for each query.
  __shared__ int warp_counts[kPlanWarps], bounds[2 * kQueries];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Task task = find_task<kQueries>(problem, blockIdx.x);
  const int entry = problem.key_entry(task.entry);
  Run* const runs = plan.runs + int64_t{task.number} * plan.width;
  // The first lanes follow a start or an end each, and count the columns before it.
  const Window window = window_of(problem, task.first_row + min(lane / 2, task.queries - 1));
  const int bound = lane % 2 ? window.end : window.start;
  int columns_before = 0, listed = 0;
  if (threadIdx.x < 2 * kQueries) bounds[threadIdx.x] = 0;

  const int end = task.length() > plan.masked_walk ? task.seen.end / kRunKeys : 0;
  for (int first = task.seen.start / kRunKeys; first < end; first += kMarkedRuns) {
    const int length = min(end - first, kMarkedRuns);
    const int warp_runs = ((length - 1) / (128 * kPlanWarps) + 1) * 128;
    uint32_t* const own_marks = marks + warp * warp_runs / 4;
    __syncthreads();
    for (int i = lane; i < warp_runs / 4; i += 32) own_marks[i] = 0;
    __syncthreads();
    constexpr int kStride = kPlanThreads / kQueries;
    if (const int query = threadIdx.x / kStride; query < task.queries) {
      const int row = task.first_row + query;
      const Window keys =
          window_of(problem, row) & Window{first * kRunKeys, (first + length) * kRunKeys};
      plan.candidates.mark_runs<kStride, 4>(
          row, keys, marks, [&](uint32_t run) { return 8 * (run - first) + query; });
    }
    __syncthreads();

    int count = 0;
    for (int i = lane; i < warp_runs / 4; i += 32) count += __popc(__vsetne4(own_marks[i], 0));
    if (count = __reduce_add_sync(kAllLanes, count); lane == 0) warp_counts[warp] = count;
    __syncthreads();
    count = lane < kPlanWarps ? warp_counts[lane] : 0;
    int next = listed + __reduce_add_sync(kAllLanes, lane < warp ? count : 0);
    listed += __reduce_add_sync(kAllLanes, count);

#pragma unroll 1
    for (int i = 0; i < warp_runs; i += 32) {
      const int start = (first + warp * warp_runs + i) * kRunKeys;
      const uint32_t queries = reinterpret_cast<uint8_t*>(own_marks)[i + lane];
      const uint32_t marked = __ballot_sync(kAllLanes, queries);
      if (queries) {
        const int position = start + lane * kRunKeys, row = row_of_run(problem, entry, position);
        runs[next + __popc(marked & (1u << lane) - 1)] =
            row < 0 ? Run{0, 0, position} : Run{uint32_t(row) / kRunKeys, queries, position};
      }
      next += __popc(marked);
      const uint32_t reach = min(max(bound - start, 0), 32 * kRunKeys);
      const uint32_t later = __funnelshift_rc(marked, 0, reach / kRunKeys);
      columns_before +=
          (__popc(marked) - __popc(later)) * kRunKeys + later % 2 * (reach % kRunKeys);
    }
  }

  if (threadIdx.x < -listed % uint32_t{kStepRuns}) runs[listed + threadIdx.x] = {};
  __syncthreads();
  if (lane < 2 * kQueries) atomicAdd(bounds + lane, columns_before);
  __syncthreads();
  if (threadIdx.x < 2 * task.queries) {
    (lane % 2 ? plan.ends : plan.starts)[task.first_row + lane / 2] = bounds[lane];
  }
}

}  // namespace jax_dsa::sm90::indexer_prefill
