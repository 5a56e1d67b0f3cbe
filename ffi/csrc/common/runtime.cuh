// Shorthand for calls of the CUDA runtime.

#pragma once

#include <cuda_runtime.h>

namespace jax_dsa {

// Returns from the enclosing function if `call` fails.
#define JAX_DSA_TRY(call) \
  if (const cudaError_t error = (call)) return error

// Reads an attribute of the current device.
inline cudaError_t read_device(int& value, cudaDeviceAttr attribute) {
  int device;
  JAX_DSA_TRY(cudaGetDevice(&device));
  return cudaDeviceGetAttribute(&value, attribute, device);
}

// A kernel must opt in to more than 48 KB of dynamic shared memory.
template <typename Kernel>
cudaError_t allow_shared_bytes(Kernel* kernel, int bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

}  // namespace jax_dsa
