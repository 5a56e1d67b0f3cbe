// Sparse MLA's forward pass over two sets of keys, which may be quantized. README.md has the
// design.

#pragma once

#include "common/dependent_launch.cuh"
#include "sm90/attention_common/launch.cuh"
#include "sm90/attention_key_sets/consumers.cuh"
#include "sm90/attention_key_sets/producer.cuh"

namespace jax_dsa::sm90::attention::key_sets {

template <typename Element, bool kHasTail>
__global__ void __launch_bounds__(kBlockThreads, 1)
    key_sets_kernel(const __grid_constant__ Problem problem) {
  auto& shared = block_memory<Shared<kHasTail>>();
  if (threadIdx.x == 0) {
    for (auto& notes : shared.notes) {
      for (uint64_t& full : notes.full) mbarrier_init(shared_address(&full), kWarpgroupThreads);
      mbarrier_init(shared_address(&notes.scored), kWarpgroupArrivals);
      for (uint64_t& empty : notes.empty) mbarrier_init(shared_address(&empty), kWarpgroupArrivals);
    }
  }
  if (threadIdx.x >= 2 * kWarpgroupThreads) prefetch_first_lookups(problem);
  __syncthreads();
  allow_dependent_launch();
  const int role = warpgroup();
  if (role == 0) {
    shrink_registers<64>();
    SoftmaxWarpgroup<Element, kHasTail>{problem, shared}.run();
  } else if (role == 1) {
    Producer<Element, kHasTail>(problem, shared).run();
  } else {
    grow_registers<160>();
    ValueWarpgroup<Element, kHasTail>{problem, shared, role - 2}.run();
  }
}

template <typename Element, bool kHasTail>
cudaError_t launch(Problem problem, cudaStream_t stream) {
  JAX_DSA_TRY(spread_heads(problem));
  return launch_persistent<kBlockThreads>(key_sets_kernel<Element, kHasTail>, problem,
                                          sizeof(Shared<kHasTail>), 1, stream);
}

}  // namespace jax_dsa::sm90::attention::key_sets
