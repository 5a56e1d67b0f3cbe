// Finds the keys of a task, for a run of tiles at a time. All of the producer's threads take part.

#pragma once

#include "sm90/attention_key_sets/layout.cuh"

namespace jax_dsa::sm90::attention::key_sets {

// What a query attends to in a set: its indices inside the window, or else the window itself.
struct Selection {
  int start, end, tiles;

  __device__ Selection(const KeySet& set, uint32_t query) {
    const auto clipped = [&](const int32_t* bounds, int otherwise) {
      return bounds ? min(max(__ldg(bounds + query), 0), int(set.positions)) : otherwise;
    };
    start = clipped(set.starts, 0), end = clipped(set.ends, set.positions);
    tiles = ((set.indices ? set.slots : max(end - start, 0)) + kTile - 1) / kTile;
  }
};

// A block's first lookup is a chain of loads, with nothing to hide it. So a warpgroup for each set
// starts to bring the page table into L1, while the producer reads the indices.
__device__ inline void prefetch_first_lookups(const Problem& problem) {
  const KeySet& set = problem.sets[threadIdx.x / kWarpgroupThreads % kSets];
  const uint32_t page = threadIdx.x % kWarpgroupThreads * 8;
  if (!set.page_table || page >= set.max_pages) return;
  const size_t entry = problem.row(blockIdx.x) / problem.rows_per_entry;
  asm volatile("prefetch.global.L1 [%0];" ::"l"(set.page_table + entry * set.max_pages + page));
}

// The tiles of a run that are still to be filled. The second set begins at tile `border`.
struct Run {
  uint32_t due;
  int border;
  bool ends_task;

  __device__ int tile() const { return __ffs(due) - 1; }
  __device__ bool is_in_second_set() const { return tile() >= border; }
  __device__ void advance() { due &= due - 1; }
  __device__ bool has_ended_task() const { return ends_task && !due; }
};

// A query's tiles are those of its first set and then those of its second, and each split has a
// share of them. The run begins `done` tiles into that share.
class RunFinder {
 public:
  __device__ RunFinder(const Problem& problem, uint32_t task, int done)
      : problem(problem),
        query(problem.row(task) / problem.splits),
        entry(problem.row(task) / problem.rows_per_entry),
        selections{{problem.sets[0], query}, {problem.sets[1], query}} {
    const uint32_t tiles = selections[0].tiles + selections[1].tiles;
    const uint32_t share = (tiles + problem.splits.value() - 1) / problem.splits;
    const uint32_t start = problem.row(task) % problem.splits * share;
    first = start + done, end = min(start + share, tiles);
  }

  // Tiles with no key are left out, unless the task needs one to end on. A short run takes shorter
  // code, since the whole block waits for it.
  __device__ Run find(RunRows& found) const {
    const uint32_t due = end - first <= 4 ? look_up<2>(found) : look_up<kRunTiles / 2>(found);
    const bool ends_task = first + kRunTiles >= end;
    return {ends_task && !due ? 1 : due, selections[0].tiles - first, ends_task};
  }

 private:
  // A thread has one slot of every other tile. Returns a bit for each tile with a key.
  template <int kCount>
  __device__ uint32_t look_up(RunRows& found) const {
    uint32_t rows[kCount], with_keys = 0;
#pragma unroll
    for (uint32_t& row : rows) row = kAbsent;
    look_in_set<0>(rows), look_in_set<1>(rows);
    named_barrier_sync(kProducerBarrier, kWarpgroupThreads);  // The last run is done with.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      (&found.pairs[own_tile(i)][0].x)[threadIdx.x % kTile] = rows[i];
      with_keys |= uint32_t{rows[i] != kAbsent} << own_tile(i);
    }
    with_keys = __reduce_or_sync(kAllLanes, with_keys);
    if (lane() == 0) found.tiles_with_keys[warp()] = with_keys;
    named_barrier_sync(kProducerBarrier, kWarpgroupThreads);
    return __reduce_or_sync(kAllLanes, found.tiles_with_keys[lane() % 4]);
  }

  __device__ static int own_tile(int i) { return 2 * i + threadIdx.x / kTile % 2; }

  // Each step is a loop of its own, so that its loads are under way together.
  template <int kSet, int kCount>
  __device__ void look_in_set(uint32_t (&rows)[kCount]) const {
    const KeySet& set = problem.sets[kSet];
    const Selection selection = selections[kSet];
    const int before = kSet * selections[0].tiles;
    if (first >= before + selection.tiles || end <= before) return;
    const uint32_t place = threadIdx.x % kTile;
    const uint32_t column = place / 16 * 16 + place % 2 * 8 + place % 16 / 2;
    int positions[kCount];
    uint32_t pages[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int tile = first + own_tile(i), slot = (tile - before) * kTile + column;
      const bool is_due = before <= tile && tile < min(end, before + selection.tiles);
      positions[i] = is_due && !set.indices ? selection.start + slot : -1;
      if (is_due && slot < set.slots) {
        positions[i] = __ldg(set.indices + size_t{query} * set.slots + slot);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_inside = selection.start <= positions[i] && positions[i] < selection.end;
      pages[i] = is_inside ? entry : kAbsent;
      if (is_inside && set.page_table) {
        pages[i] =
            __ldg(set.page_table + size_t{entry} * set.max_pages + positions[i] / set.page_size);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (pages[i] >= set.pages) continue;
      rows[i] = pages[i] * set.page_size.value() + positions[i] % set.page_size;
    }
  }

  const Problem& problem;
  const uint32_t query, entry;
  const Selection selections[kSets];
  int first, end;
};

}  // namespace jax_dsa::sm90::attention::key_sets
