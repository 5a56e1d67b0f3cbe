// Shares out the work. A bundle is a few neighbouring queries that read the same keys, and a group
// is 128 bundles. A block lays the tiles of keys that one group sees end to end, and takes an equal
// share of them, so neither ragged lengths nor a wide page table leave it idle.

#pragma once

#include "decode_query.cuh"

namespace jax_dsa::decode {

constexpr int kTileKeys = 64;
constexpr int kMostQueries = 4;  // In a bundle.
constexpr int kGroupBundles = kThreads;

// The grid is groups x shares.
struct Schedule {
  int bundle_queries, entry_bundles;
  int least_tiles;    // In a share.
  bool is_read_once;  // Keys should then not push the scores out of L2.
  int trigger;
};

struct Bundle {
  int entry, first_row, queries;
  Window columns;  // Covers those of all its queries.
};

struct Plan {
  Bundle bundles[kGroupBundles];
  uint32_t tiles_so_far[kGroupBundles], warp_tiles[kThreads / 32];
};

__device__ inline int end_tile(Window columns) { return (columns.end + kTileKeys - 1) / kTileKeys; }

__device__ inline Bundle find_bundle(const Problem& problem, const Schedule& schedule, int number) {
  const int entry = schedule.entry_bundles == 1 ? number : number / schedule.entry_bundles;
  const int first = (number - entry * schedule.entry_bundles) * schedule.bundle_queries;
  const int queries = min(schedule.bundle_queries, problem.queries - first);
  Bundle bundle = {entry, entry * problem.queries + first, queries, {problem.columns, 0}};
  if (entry >= problem.entries) return bundle;
  Window windows[kMostQueries];
#pragma unroll
  for (int i = 0; i < kMostQueries; ++i) {
    windows[i] = column_window(problem, bundle.first_row + min(i, queries - 1));
  }
#pragma unroll
  for (const Window& window : windows) {
    if (window.is_empty()) continue;
    bundle.columns = {min(bundle.columns.start, window.start), max(bundle.columns.end, window.end)};
  }
  return bundle;
}

// Calls `visit(bundle, first_tile, end_tile)` for each bundle that has tiles in this block's share.
template <typename Visit>
__device__ inline void for_each_in_share(const Problem& problem, const Schedule& schedule,
                                         Plan& plan, Visit visit) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Bundle own = find_bundle(problem, schedule, blockIdx.x * kGroupBundles + threadIdx.x);
  uint32_t so_far = own.columns.is_empty() ? 0 : end_tile(own.columns) - own.columns.start / kTileKeys;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const uint32_t earlier = __shfl_up_sync(kWholeWarp, so_far, step);
    if (lane >= step) so_far += earlier;
  }
  if (lane == 31) plan.warp_tiles[warp] = so_far;
  plan.bundles[threadIdx.x] = own;
  __syncthreads();
  uint32_t total = 0;
#pragma unroll
  for (int other = 0; other < kThreads / 32; ++other) {
    total += plan.warp_tiles[other];
    if (other < warp) so_far += plan.warp_tiles[other];
  }
  plan.tiles_so_far[threadIdx.x] = so_far;

  const uint32_t fair = max(total / gridDim.y, schedule.least_tiles);
  const uint32_t extra = total - min(fair * gridDim.y, total);
  uint32_t done = blockIdx.y * fair + min(blockIdx.y, extra);
  const uint32_t stop = min(done + fair + (blockIdx.y < extra), total);
  while (done < stop) {
    const int current = __syncthreads_count(so_far <= done);
    const Bundle bundle = plan.bundles[current];
    const uint32_t left = plan.tiles_so_far[current] - done, tiles = min(left, stop - done);
    const int first = end_tile(bundle.columns) - left;
    visit(bundle, first, first + tiles);
    done += tiles;
  }
}

}  // namespace jax_dsa::decode
