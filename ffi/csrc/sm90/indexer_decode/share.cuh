// Shares out the work. A bundle is a few neighbouring queries that read the same keys, and a group
// is 256 bundles. A block lays the tiles of keys that one group sees end to end, and takes an equal
// share of them, so neither ragged lengths nor a wide page table leave it idle.

#pragma once

#include "common/warp.cuh"
#include "sm90/indexer_decode/problem.cuh"

namespace jax_dsa::sm90::indexer_decode {

constexpr int kTileKeys = 64;
constexpr int kMaxBundleQueries = 4;
constexpr int kGroupBundles = 256;

// The grid is groups x shares.
struct Schedule {
  int bundles, entry_bundles, bundle_queries;
  int min_tiles;      // In a share.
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

// This block's share. One warp works it out, 32 bundles at a time.
class Share {
 public:
  __device__ Share(const Problem& problem, const Schedule& schedule)
      : problem_(problem), schedule_(schedule), own_(own_bundle()) {
    const int end = min(first_ + kGroupBundles, schedule.bundles);
    uint32_t total = own_.tiles();
    if (end > first_ + 32) {
      total += schedule.bundle_queries == 1 ? later_rows_tiles(end) : later_tiles(end);
    }
    total = __reduce_add_sync(kAllLanes, total);
    const uint32_t fair = max(total / gridDim.y, schedule.min_tiles);
    const uint32_t extra = total - min(fair * gridDim.y, total);
    done_ = blockIdx.y * fair + min(blockIdx.y, extra);
    stop_ = min(done_ + fair + (blockIdx.y < extra), total);
  }

  template <typename Visit>
  __device__ void for_each_job(Visit visit) {
#pragma unroll 1
    for (uint32_t passed = 0; done_ < stop_;) {
      const uint32_t so_far = warp_inclusive_sum(own_.tiles());
      const int owner = __popc(__ballot_sync(kAllLanes, passed + so_far <= done_));
      const auto of_owner = [&](int x) { return __shfl_sync(kAllLanes, x, min(owner, 31)); };
      if (owner == 32) {
        first_ += 32, passed += of_owner(so_far);
        own_ = own_bundle();
        continue;
      }
      const Bundle bundle = {of_owner(own_.entry),
                             of_owner(own_.first_row),
                             of_owner(own_.queries),
                             {of_owner(own_.columns.start), of_owner(own_.columns.end)}};
      const uint32_t left = passed + of_owner(so_far) - done_, tiles = min(left, stop_ - done_);
      const int first_tile = bundle.end_tile() - left;
      visit(Job{bundle, first_tile, int(first_tile + tiles)});
      done_ += tiles;
    }
  }

 private:
  __device__ Bundle own_bundle() const { return find_bundle(problem_, schedule_, first_ + lane_); }

  __device__ uint32_t later_tiles(int end) const {
    uint32_t tiles = 0;
#pragma unroll 1
    for (int number = first_ + 32; number < end; number += 32) {
      tiles += find_bundle(problem_, schedule_, number + lane_).tiles();
    }
    return tiles;
  }

  // The same where a bundle is a row, with all the loads in flight at once.
  __device__ uint32_t later_rows_tiles(int end) const {
    uint32_t tiles = 0;
#pragma unroll
    for (int i = 32; i < kGroupBundles; i += 32) {
      const int row = first_ + i + lane_;
      tiles += (row < end) * Bundle{0, row, 1, column_window(problem_, min(row, end - 1))}.tiles();
    }
    return tiles;
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const int lane_ = threadIdx.x % 32;
  int first_ = blockIdx.x * kGroupBundles;  // The lanes hold the bundles from this one on.
  Bundle own_;
  uint32_t done_, stop_;  // In the group's tiles.
};

}  // namespace jax_dsa::sm90::indexer_decode
