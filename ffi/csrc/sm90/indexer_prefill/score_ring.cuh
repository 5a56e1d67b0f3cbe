// The pipeline from the scoring warpgroups, its producers, to the epilogue, its consumer.

#pragma once

#include "sm90/common/mbarrier.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

template <int kQueries>
struct ScoreRing {
  // As many as fit, so that scoring goes on while a selecting warp makes room.
  static constexpr int kStages = kQueries == 4 ? 19 : 15;
  using State = PipelineState<kStages>;

  // The scores of one step.
  struct alignas(16) Stage {
    float scores[kQueries][kStepKeys + 8];  // The padding spreads the writes over the banks.
    uint64_t full, empty;
  } stages[kStages];
};

// Calls visit(first_column, scores) for each step that the task sees. Four warps do this together.
template <int kQueries, typename Visit>
__device__ inline void for_each_step(const Task& task, ScoreRing<kQueries>& ring,
                                     typename ScoreRing<kQueries>::State& consumer, Visit visit) {
#pragma unroll 1
  for (int first = task.seen.start; first < task.seen.end; first += kStepKeys) {
    auto& stage = ring.stages[consumer.stage];
    mbarrier_wait(shared_address(&stage.full), consumer.phase);
    visit(first, stage.scores);
    mbarrier_arrive_as_warp(shared_address(&stage.empty));
    consumer.advance();
  }
}

}  // namespace jax_dsa::sm90::indexer_prefill
