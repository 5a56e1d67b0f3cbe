// The epilogue of `indexer_candidates`: it selects blocks of 8 keys by their best scores.

#pragma once

#include "sm90/indexer_prefill/top_k_epilogue.cuh"

namespace jax_dsa::sm90::indexer_candidates {

using namespace indexer_prefill;

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The blocks of one step. Lanes i and i + 16 each have half of the walk's i-th.
class StepBlocks {
 public:
  static constexpr int kEntryKeys = kRunKeys;

  __device__ explicit StepBlocks(const float* step)
      : keys_(*reinterpret_cast<const float4*>(step + first_key())) {}

  // The step comes after `walked` keys, in a walk that began before the column `end`.
  template <typename List>
  __device__ void offer(List& list, int walked, int end, Window window) const {
    const int first = end - kStepKeys - walked + first_key();
    float best = -INFINITY;
    int column = first;
#pragma unroll
    for (const float score : {keys_.x, keys_.y, keys_.z, keys_.w}) {
      const bool is_seen = column >= window.start && column < window.end;
      if (is_seen && __float_as_int(score) != kNoScoreBits) best = max_or_nan(best, score);
      ++column;
    }
    best = max_or_nan(best, __shfl_xor_sync(kAllLanes, best, kStepRuns));
    const bool is_newest = window.start < window.end && (first ^ window.end - 1u) < kRunKeys;
    const float scores[] = {is_newest ? INFINITY : best};
    list.admit(scores, walked / kRunKeys,
               [&](int) { return lane() < kStepRuns && scores[0] != -INFINITY; });
  }

 private:
  static __device__ int first_key() {
    return kStepKeys - (lane() % kStepRuns + 1) * kRunKeys + lane() / kStepRuns * 4;
  }

  float4 keys_;
};

template <int kTaskQueries, typename List>
struct BlockEpilogue : Selection {
  static constexpr int kQueries = kTaskQueries;
  static constexpr int kAbsentBits = kNoScoreBits;

  using Shared = Shortlists<kQueries, List>;

  template <Layout>
  __device__ void run(const Problem& problem, int query, ScoreRing<kQueries>& ring,
                      Shared& shared) const {
    shared.limits[query] = List::kFull;
    for_each_task<kQueries>(problem, [&](const Task& task) {
      List list(shared.lists[query]);
      const int row = task.first_row + query;
      const Window window = query < task.queries ? window_of(problem, row) : Window{};
#pragma unroll 1
      for (int walked = 0; walked < task.length(); walked += kStepKeys) {
        const StepBlocks blocks(ring.wait_until_full().scores[query]);
        const int limit = shared.limits[query];
        ring.mark_empty();
        blocks.offer(list, walked, task.seen.end, window);
        shared.make_room_past(limit, list, query, k);
      }
      if (query >= task.queries) return;
      write(list, row, task.seen.end / kRunKeys, [](int block) { return block; });
    });
  }
};

}  // namespace jax_dsa::sm90::indexer_candidates
