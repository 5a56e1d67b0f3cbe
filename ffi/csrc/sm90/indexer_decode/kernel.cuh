// The decode kernel. Each block scores its share of the keys, and stores the scores.

#pragma once

#include "common/dependent_launch.cuh"
#include "sm90/indexer_decode/scorer.cuh"

namespace jax_dsa::sm90::indexer_decode {

template <typename Scorer>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    decode_kernel(const __grid_constant__ Problem problem, const Schedule schedule) {
  auto& shared = block_memory<typename Scorer::Shared>();
  allow_dependent_launch();
  if (warpgroup() == 1) {
    return shared.pipeline.produce(problem, Share(problem, schedule), schedule.is_read_once);
  }
  Scorer scorer(problem, shared);
  scorer.for_each_job([&](const Job& job) {
    float* const row = problem.scores + int64_t{job.bundle.first_row} * problem.columns;
    scorer.score(job, {row, 0, problem.columns, -INFINITY});
  });
}

}  // namespace jax_dsa::sm90::indexer_decode
