// What the XLA FFI handlers of the CUDA kernels share. An empty buffer stands for an absent one.

#pragma once

#include <cuda_runtime.h>

#include <string>

#include "xla/ffi/api/ffi.h"

namespace jax_dsa {

namespace ffi = xla::ffi;

inline char* bytes(const ffi::AnyBuffer& buffer) {
  return static_cast<char*>(buffer.untyped_data());
}

inline void* data_or_null(const ffi::AnyBuffer& buffer) {
  return buffer.element_count() ? buffer.untyped_data() : nullptr;
}

template <typename Buffer>
auto* data_or_null(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

template <typename Buffer>
bool is_empty_or_holds(const Buffer& buffer, size_t count) {
  return !buffer.element_count() || buffer.element_count() == count;
}

inline ffi::Error launch_error(const std::string& kernel, cudaError_t error) {
  if (!error) return ffi::Error::Success();
  return ffi::Error::Internal(kernel + " did not launch: " + cudaGetErrorString(error));
}

}  // namespace jax_dsa
