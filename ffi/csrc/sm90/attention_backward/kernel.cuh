// Sparse MLA's backward pass on Hopper.
//
// A task is 64 heads of one query. Its queries and d_out stay in shared memory and its d_q in
// registers. For each tile of keys, one warpgroup finds the softmax and another its gradient. Then
// all three add to d_q, and add the keys' gradient to global memory, which is what takes longest.
//
// So with 128 heads two blocks pair up. Each takes half of the channels of both tasks, and adds to
// each key once for both. They trade partial products, and then the results of their own heads.

#pragma once

#include "sm90/attention_backward/warpgroup.cuh"

namespace jax_dsa::mla::backward {

template <typename Element, bool kHasTail, int kSides>
__global__ __launch_bounds__(kThreads,
                             1) void sparse_mla_backward(const __grid_constant__ Problem problem) {
  using L = Layout<kHasTail, kSides>;
  if (threadIdx.x == 0) {
    init_barrier(L::loaded(), kThreads);
    init_barrier(L::spent(), kSides * kThreads / 32);
    init_barrier(L::delivered(), 1);
    init_barrier(L::joined(), 1);
  }
  sync_cluster();
  const int role = warpgroup();
  if (role == 0) {
    Worker<Element, kHasTail, kSides, 0>{problem}.run();
  } else if (role == 1) {
    Worker<Element, kHasTail, kSides, 1>{problem}.run();
  } else {
    Worker<Element, kHasTail, kSides, 2>{problem}.run();
  }
  sync_cluster();  // The partner may still write to this block's barriers.
}

template <typename Element, bool kHasTail>
cudaError_t launch(Problem problem, cudaStream_t stream) {
  if (auto error = set_pace(problem, kValueDim + kHasTail * kTile, stream)) return error;
  constexpr int kBytes = Layout<kHasTail, 1>::kBytes;
  if (problem.head_tiles.value() % 2 == 0) {
    return launch_resident(sparse_mla_backward<Element, kHasTail, 2>, problem, kBytes, 2, stream);
  }
  return launch_resident(sparse_mla_backward<Element, kHasTail, 1>, problem, kBytes, 1, stream);
}

}  // namespace jax_dsa::mla::backward
