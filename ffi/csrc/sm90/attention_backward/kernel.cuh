// Sparse MLA's backward pass. README.md explains the design.
//
// A task is 64 heads of one query. Its queries and d_out stay in shared memory and its d_q in
// registers. For each tile of keys, one warpgroup finds the softmax and another its gradient. Then
// all three add to d_q, and add the keys' gradient to global memory, which is what takes longest.
//
// So with 128 heads two blocks form a cluster. Each takes half of the channels of both tasks, and
// adds to each key once for both. They exchange partial dot products, and then their results.

#pragma once

#include "sm90/attention_backward/warpgroup.cuh"
#include "sm90/attention_common/launch.cuh"

namespace jax_dsa::sm90::attention::backward {

template <typename Element, bool kHasTail, Launch kLaunch, typename Sum, int kSides>
__global__ void __launch_bounds__(kThreads, 1)
    backward_kernel(const __grid_constant__ Problem problem) {
  using L = Layout<kHasTail, kSides>;
  constexpr bool kUnions = kLaunch == Launch::kUnions;
  if (!is_needed<kLaunch>(problem.verdict)) return;
  if (threadIdx.x == 0) {
    mbarrier_init(L::keys_full(), kThreads);
    mbarrier_init(L::tile_done(), kSides * kThreads / 32);
    mbarrier_init(L::partials_full(), 1);
    mbarrier_init(L::results_full(), 1);
  }
  sync_cluster();
  const int role = warpgroup();
  if (role == kSoftmaxRole) {
    Warpgroup<Element, kHasTail, kUnions, Sum, kSides, kSoftmaxRole>{problem}.run();
  } else if (role == kGradientRole) {
    Warpgroup<Element, kHasTail, kUnions, Sum, kSides, kGradientRole>{problem}.run();
  } else {
    Warpgroup<Element, kHasTail, kUnions, Sum, kSides, kHelperRole>{problem}.run();
  }
  sync_cluster();  // The partner may still write to this block's mbarriers.
}

template <typename Element, bool kHasTail, Launch kLaunch, typename Sum, int kSides>
cudaError_t launch_as(Problem problem, cudaStream_t stream) {
  constexpr int kChannels = kValueDim + kHasTail * kTile;
  JAX_DSA_TRY(
      set_up_throttle<kLaunch>(problem, kChannels * (sizeof(Element) + sizeof(Sum)), stream));
  return launch_persistent(backward_kernel<Element, kHasTail, kLaunch, Sum, kSides>, problem,
                           Layout<kHasTail, kSides>::kBytes, kSides, stream);
}

template <typename Element, bool kHasTail, typename Sum>
cudaError_t launch(const Problem& problem, cudaStream_t stream) {
  return problem.head_tiles.value() % 2 == 0
             ? launch_as<Element, kHasTail, Launch::kOnly, Sum, 2>(problem, stream)
             : launch_as<Element, kHasTail, Launch::kOnly, Sum, 1>(problem, stream);
}

}  // namespace jax_dsa::sm90::attention::backward
