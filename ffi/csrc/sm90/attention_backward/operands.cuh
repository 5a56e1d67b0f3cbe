// The operands that follow the slots in a call of the backward pass, over indices or over unions.

#pragma once

#include "sm90/attention_backward/kernel.cuh"
#include "sm90/attention_common/operands.cuh"

namespace jax_dsa::sm90::attention::backward {

template <bool kUnions, typename Sum>
ffi::Error check_and_launch(attention::Problem common, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                            ffi::AnyBuffer d_out, Floats lse, Floats kept, Floats d_common,
                            const float* rounders, ffi::AnyBuffer d_q, ffi::Buffer<ffi::F32> d_kv,
                            float scale, cudaStream_t stream) {
  const size_t heads = q.element_count() / q.dimensions()[3];
  if (common.splits.value() != 1 || d_out.element_type() != q.element_type() ||
      d_out.element_count() != heads * kValueDim || lse.element_count() != heads ||
      kept.element_count() != heads || d_common.element_count() != heads ||
      d_q.size_bytes() != q.size_bytes() || d_kv.size_bytes() != kv.element_count() * sizeof(Sum)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla's backward pass takes whole rows, d_out[B * T, H, 512] and three factors "
        "[B * T, H], and gives gradients like q and kv");
  }
  common.lse = lse.typed_data();
  Problem problem = {
      common, bytes(d_out), kept.typed_data(), d_common.typed_data(), bytes(d_q), d_kv.typed_data(),
      scale};
  problem.rounders = rounders;
  const bool has_tail = q.dimensions()[3] > kValueDim;
  const auto run =
      q.element_type() == ffi::F16
          ? (has_tail ? launch<half, true, kUnions, Sum> : launch<half, false, kUnions, Sum>)
          : (has_tail ? launch<nv_bfloat16, true, kUnions, Sum>
                      : launch<nv_bfloat16, false, kUnions, Sum>);
  const cudaError_t error = cudaMemsetAsync(problem.d_kv, 0, d_kv.size_bytes(), stream);
  return launch_error("sparse_mla's backward pass", error ? error : run(problem, stream));
}

}  // namespace jax_dsa::sm90::attention::backward
