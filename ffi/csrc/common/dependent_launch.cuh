// Programmatic dependent launch: a kernel may start while the one before it in the stream runs.
// It starts once that kernel allows it, and must wait before it reads that kernel's results.
// Chips before Hopper run kernels in turn, so the device functions do nothing there.

#pragma once

#include <cuda_runtime.h>

namespace jax_dsa {

__device__ inline void allow_dependent_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline cudaLaunchAttribute dependent_launch_attribute() {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  return attribute;
}

// Blocks that start early crowd onto the multiprocessors that the previous kernel leaves first.
// Asking for this much shared memory, used or not, lets at most `blocks` share a multiprocessor of
// about `capacity` bytes: one more does not fit, because the system reserves 1 KB for each block.
constexpr int spreading_bytes(int capacity, int blocks) { return capacity / (blocks + 1); }

}  // namespace jax_dsa
