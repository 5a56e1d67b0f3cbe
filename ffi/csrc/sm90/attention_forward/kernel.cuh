// Sparse MLA's forward pass. README.md explains the design.
//
// A persistent block works through its tasks as one stream of 64-row tiles: a task's queries, then
// its keys. One warpgroup finds the softmax, and two multiply it by the values. Since the queries
// live in the first one's registers, shared memory has room for three stages, and the gather never
// stops, not even between tasks.

#pragma once

#include "common/dependent_launch.cuh"
#include "sm90/attention_common/launch.cuh"
#include "sm90/attention_forward/short_kernel.cuh"
#include "sm90/attention_forward/softmax_warpgroup.cuh"
#include "sm90/attention_forward/value_warpgroup.cuh"

namespace jax_dsa::sm90::attention::forward {

template <typename Element, bool kHasTail, Launch kLaunch = Launch::kOnly>
__global__ void __launch_bounds__(kThreads, 1)
    forward_kernel(const __grid_constant__ Problem problem) {
  constexpr bool kUnions = kLaunch == Launch::kUnions;
  if (!is_needed<kLaunch>(problem.verdict)) return;
  if (threadIdx.x < 2 * kStages) {
    const Stage stage{threadIdx.x / 2};
    mbarrier_init(stage.full(threadIdx.x % 2), kWarpgroupThreads);
    mbarrier_init(stage.scored(threadIdx.x % 2), kWarpgroupThreads);
  }
  __syncthreads();
  allow_dependent_launch();
  const int role = warpgroup();
  if (role == 0) {
    grow_registers<184>();
    SoftmaxWarpgroup<Element, kHasTail, kUnions> softmax;
    softmax.run(problem);
  } else {
    shrink_registers<160>();
    ValueWarpgroup<Element, kHasTail, kUnions>{problem, role - 1}.run();
  }
}

template <typename Element, bool kHasTail>
cudaError_t launch(Problem problem, cudaStream_t stream) {
  JAX_DSA_TRY(spread_heads(problem));
  // Tasks have so few heads only if each gets a multiprocessor.
  if (problem.task_heads <= kShortHeads && problem.tiles <= kShortTiles) {
    return problem.tiles == 1 ? launch_short<ShortTask<Element, kHasTail, 1>>(problem, stream)
                              : launch_short<ShortTask<Element, kHasTail, 2>>(problem, stream);
  }
  return launch_persistent(forward_kernel<Element, kHasTail>, problem, kSharedBytes, 1, stream);
}

}  // namespace jax_dsa::sm90::attention::forward
