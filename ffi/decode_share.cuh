// Shares out the work. A bundle is a few neighbouring queries that read the same keys, and a group
// is 256 bundles. A block lays the tiles of keys that one group sees end to end, and takes an equal
// share of them, so neither ragged lengths nor a wide page table leave it idle.

#pragma once

#include "decode_problem.cuh"

namespace jax_dsa::decode {

constexpr int kTileKeys = 64;
constexpr int kMostQueries = 4;  // In a bundle.
constexpr int kGroupBundles = 256;

// The grid is groups x shares.
struct Schedule {
  int bundles, entry_bundles, bundle_queries;
  int least_tiles;    // In a share.
  bool is_read_once;  // Keys should then not push the scores out of L2.
};

struct Bundle {
  int entry, first_row, queries;
  Window columns;  // Covers those of all its queries.

  __device__ int end_tile() const { return (columns.end + kTileKeys - 1) / kTileKeys; }
  __device__ uint32_t tiles() const {
    return columns.is_empty() ? 0 : end_tile() - columns.start / kTileKeys;
  }
};

__device__ inline Bundle find_bundle(const Problem& problem, const Schedule& schedule, int number) {
  const int entry = __builtin_expect(schedule.entry_bundles == 1, true)
                        ? number
                        : number / schedule.entry_bundles;
  const int first = (number - entry * schedule.entry_bundles) * schedule.bundle_queries;
  const int queries = min(schedule.bundle_queries, problem.queries - first);
  Bundle bundle = {entry, entry * problem.queries + first, queries, {problem.columns, 0}};
#pragma unroll 1
  for (int i = 0; i < queries && number < schedule.bundles; ++i) {
    const Window window = column_window(problem, bundle.first_row + i);
    if (window.is_empty()) continue;
    bundle.columns = {min(bundle.columns.start, window.start), max(bundle.columns.end, window.end)};
  }
  return bundle;
}

// A bundle's tiles in one block's share.
struct alignas(16) Job {
  Bundle bundle;
  int first_tile, end_tile;
};

// Calls `visit(job)` for each job of this block. One warp works them out, 32 bundles at a time.
template <typename Visit>
__device__ inline void for_each_in_share(const Problem& problem, const Schedule& schedule,
                                         Visit visit) {
  const int lane = threadIdx.x % 32, first = blockIdx.x * kGroupBundles;
  const int end = min(first + kGroupBundles, schedule.bundles);
  Bundle own = find_bundle(problem, schedule, first + lane);
  uint32_t total = own.tiles();
#pragma unroll 1
  for (int number = first + 32; number < end; number += 32) {
    total += find_bundle(problem, schedule, number + lane).tiles();
  }
  total = __reduce_add_sync(kWholeWarp, total);
  const uint32_t fair = max(total / gridDim.y, schedule.least_tiles);
  const uint32_t extra = total - min(fair * gridDim.y, total);
  uint32_t done = blockIdx.y * fair + min(blockIdx.y, extra), passed = 0;
  const uint32_t stop = min(done + fair + (blockIdx.y < extra), total);

#pragma unroll 1
  for (int number = first; done < stop;) {
    uint32_t so_far = own.tiles();
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const uint32_t earlier = __shfl_up_sync(kWholeWarp, so_far, step);
      if (lane >= step) so_far += earlier;
    }
    const int owner = __popc(__ballot_sync(kWholeWarp, passed + so_far <= done));
    const auto of_owner = [&](int x) { return __shfl_sync(kWholeWarp, x, min(owner, 31)); };
    if (owner == 32) {
      number += 32, passed += of_owner(so_far);
      own = find_bundle(problem, schedule, number + lane);
      continue;
    }
    const Bundle bundle = {of_owner(own.entry),
                           of_owner(own.first_row),
                           of_owner(own.queries),
                           {of_owner(own.columns.start), of_owner(own.columns.end)}};
    const uint32_t left = passed + of_owner(so_far) - done, tiles = min(left, stop - done);
    const int first_tile = bundle.end_tile() - left;
    visit(Job{bundle, first_tile, int(first_tile + tiles)});
    done += tiles;
  }
}

}  // namespace jax_dsa::decode
