// The epilogue of `indexer_top_k`: it selects from the scores, so that none reaches global memory.

#pragma once

#include "sm90/indexer_prefill/candidates.cuh"
#include "sm90/indexer_prefill/score_ring.cuh"

namespace jax_dsa::sm90::indexer_prefill {

// Warp w takes query w of a task, and query w + 4 if there are eight.
template <int kQueries>
struct TopKEpilogue {
  static constexpr int kAbsentBits = kNoScoreBits;
  static constexpr int kCapacity = kQueries == 4 ? 3584 : 1408;
  static constexpr int kMaxK = kQueries == 4 ? 2048 : 512;

  struct Shared {
    typename Candidates<kCapacity>::Storage candidates[kQueries];
    int bins[4][kBins + 4];  // The bin past the last takes what is out of range.
  };

  const int32_t* offsets;  // One for each row, or null.
  float* scores;           // [rows, k], or null.
  int32_t* indices;        // [rows, k]
  int k;
  bool keeps_empty_rows;  // Whether the outputs of a row with an empty window stay as they are.

  __device__ void operator()(const Problem& problem, ScoreRing<kQueries>& ring,
                             Shared& shared) const {
    const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32 % 4, 0);
    typename ScoreRing<kQueries>::State consumer;
    for_each_task<kQueries>(problem, [&](const Task& task) {
      Candidates<kCapacity> candidates[kQueries / 4];
      Window windows[kQueries / 4];
#pragma unroll
      for (int i = 0, query = warp; i < kQueries / 4; ++i, query += 4) {
        candidates[i].reset(shared.candidates[query]);
        windows[i] = query < task.queries ? window_of(problem, task.first_row + query) : Window{};
      }
      for_each_step(task, ring, consumer, [&](int first, const auto& scores) {
#pragma unroll
        for (int i = 0; i < kQueries / 4; ++i) {
          if (candidates[i].is_full()) candidates[i].make_room(k, shared.bins[warp]);
          candidates[i].admit(scores[4 * i + warp], first, windows[i]);
        }
      });
#pragma unroll
      for (int i = 0, query = warp; i < kQueries / 4; ++i, query += 4) {
        if (keeps_empty_rows ? windows[i].start < windows[i].end : query < task.queries) {
          write(candidates[i], task.first_row + query, shared.bins[warp]);
        }
      }
    });
  }

  __device__ void write(Candidates<kCapacity>& candidates, int row, int* bins) const {
    const int offset = offsets ? offsets[row] : 0;
    int32_t* const row_indices = indices + int64_t{row} * k;
    float* const row_scores = scores + int64_t{row} * k;
    const auto store = [&](uint32_t slot, int index, float score, bool is_kept) {
      store_if(row_indices + slot, index, is_kept);
      store_if(row_scores + slot, __float_as_int(score), is_kept && scores);
    };
    const int used = candidates.finish(k, bins, [&](int slot, Candidate candidate, bool is_kept) {
      store(slot, candidate.column() + offset, candidate.score(), is_kept);
    });
    for (int slot = used + threadIdx.x % 32; slot < k; slot += 32) store(slot, -1, -INFINITY, true);
  }

  static __device__ void store_if(void* to, int bits, bool is_wanted) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }" ::"l"(to),
                 "r"(bits), "r"(+is_wanted));
  }
};

}  // namespace jax_dsa::sm90::indexer_prefill
