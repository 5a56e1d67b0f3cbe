// The pipeline from the scoring warpgroups, its producers, to the epilogue, its consumer.

#pragma once

#include "sm90/common/mbarrier.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

// The scores of one step.
template <int kQueries>
struct alignas(16) ScoreStage {
  float scores[kQueries][kStepKeys + 8];  // The padding spreads the writes over the banks.
  uint64_t full, empty;
};

template <int kQueries>
class ScoreRing {
  using Stage = ScoreStage<kQueries>;

 public:
  // Each thread has a copy, with its own place in the ring.
  __device__ ScoreRing(Stage* stages, int count) : stages_(stages), count_(count) {}

  __device__ Stage& wait_until_empty() const {
    mbarrier_wait(shared_address(&stages_[stage_].empty), phase_ ^ 1);
    return stages_[stage_];
  }

  __device__ const Stage& wait_until_full() const {
    mbarrier_wait(shared_address(&stages_[stage_].full), phase_);
    return stages_[stage_];
  }

  __device__ void mark_full() { arrive_and_advance(stages_[stage_].full); }
  __device__ void mark_empty() { arrive_and_advance(stages_[stage_].empty); }

 private:
  __device__ void arrive_and_advance(uint64_t& barrier) {
    mbarrier_arrive_as_warp(shared_address(&barrier));
    if (++stage_ == count_) stage_ = 0, phase_ ^= 1;
  }

  Stage* const stages_;
  const int count_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace jax_dsa::sm90::indexer_prefill
