// The epilogue of `indexer_top_k`: it selects from the scores, so that none reaches global memory.

#pragma once

#include <array>

#include "sm90/indexer_prefill/candidates.cuh"
#include "sm90/indexer_prefill/score_ring.cuh"
#include "sm90/indexer_prefill/shortlist.cuh"

namespace jax_dsa::sm90::indexer_prefill {

struct Selection {
  const int32_t* offsets;  // One for each row, or null.
  float* scores;           // [rows, k], or null.
  int32_t* indices;        // [rows, k]
  bool* has_nan;           // Whether each row has a NaN among its winners, or null.
  int k;
  bool keeps_empty_rows;  // Whether the outputs of a row with an empty window stay as they are.

  // The list's walk began before the column `end`.
  template <typename List, typename PositionOf>
  __device__ void write(List& list, int row, int end, PositionOf position_of) const {
    list.keep_best(k, 0);
    const int lane = threadIdx.x % 32, offset = offsets ? offsets[row] : 0, used = list.size();
    int32_t* const row_indices = indices + int64_t{row} * k;
    float* const row_scores = scores + int64_t{row} * k;
    const auto store = [&](int slot, int index, float score) {
      row_indices[slot] = index;
      if (scores) row_scores[slot] = score;
    };
    bool saw_nan = false;
    list.for_each([&](int number, float score, int place) {
      store(used - 1 - number, position_of(end - 1 - place) + offset, score);
      saw_nan |= isnan(score);
    });
    for (int slot = used + lane; slot < k; slot += 32) store(slot, -1, -INFINITY);
    if (saw_nan = __any_sync(kAllLanes, saw_nan); has_nan && lane == 0) has_nan[row] = saw_nan;
  }
};

// A lane's scores of one step, in the order of the walk.
struct StepScores {
  static constexpr int kEntryKeys = 1;  // How many keys an entry of the list stands for.

  float values[kStepKeys / 32];

  __device__ explicit StepScores(const float* step) {
#pragma unroll
    for (int i = 0; i < kStepKeys / 32; ++i) {
      values[i] = step[kStepKeys - 1 - 32 * i - threadIdx.x % 32];
    }
  }

  __device__ bool is_present(int i) const { return __float_as_int(values[i]) != kNoScoreBits; }

  // For the exact kernel, whose scorer leaves no score outside the window.
  template <typename List>
  __device__ void offer(List& list, int walked, int /*end*/, Window) const {
    list.admit(values, walked, [&](int i) { return is_present(i); });
  }
};

template <int kTaskQueries, typename List, bool kMasks = false>
struct TopKEpilogue : Selection {
  static constexpr int kQueries = kTaskQueries;
  static constexpr int kAbsentBits = kNoScoreBits;

  struct Shared : Shortlists<kQueries, List> {
    std::array<CandidateMask, kMasks ? kQueries : 0> masks;
  };

  Candidates candidates;  // For the masks.

  template <Layout kLayout>
  __device__ void run(const Problem& problem, int query, ScoreRing<kQueries>& ring,
                      Shared& shared) const {
    constexpr bool kHasRuns = kLayout == Layout::kRuns;
    const uint32_t lane = threadIdx.x % 32;
    shared.limits[query] = List::kFull;
    for_each_task<kQueries>(problem, [&](const Task& task) {
      List list(shared.lists[query]);
      const int row = task.first_row + query;
      const Window window = query < task.queries ? window_of(problem, row) : Window{};
      // The window, in keys walked.
      const int start = task.seen.end - window.end, end = task.seen.end - window.start;
      const Run* const runs = task.runs(problem);
      if constexpr (kMasks) shared.masks[query].fill(candidates, row, window, task.seen.end);

#pragma unroll 1
      for (int walked = 0; walked < task.length(); walked += kStepKeys) {
        const uint32_t last_run = (task.seen.end - 1u - walked) / kRunKeys;
        const uint32_t askers = kHasRuns ? runs[last_run - lane % kStepRuns].queries : 0;
        const StepScores scores(ring.wait_until_full().scores[query]);
        const int limit = shared.limits[query];
        ring.mark_empty();
        uint32_t own_runs = kHasRuns ? __ballot_sync(kAllLanes, askers >> query & 1) : 0;
        if constexpr (kMasks) own_runs = shared.masks[query].of_step(walked);
        own_runs >>= lane / kRunKeys;
        const auto is_key = [&](int i) -> bool {
          const bool is_candidate = !(kHasRuns || kMasks) || own_runs & 1 << 32 / kRunKeys * i;
          return is_candidate && (kLayout != Layout::kPages || scores.is_present(i));
        };
        if (walked >= start && walked + kStepKeys <= end) {
          list.admit(scores.values, walked, is_key);
        } else {
          list.admit(scores.values, walked, [&](int i) {
            const int place = walked + 32 * i + lane;
            return place >= start && place < end && is_key(i);
          });
        }
        shared.make_room_past(limit, list, query, k);
      }
      if (keeps_empty_rows ? start >= end : query >= task.queries) return;
      write(list, row, task.seen.end, [&](uint32_t column) {
        return kHasRuns ? runs[column / kRunKeys].position + column % kRunKeys : column;
      });
    });
  }
};

}  // namespace jax_dsa::sm90::indexer_prefill
