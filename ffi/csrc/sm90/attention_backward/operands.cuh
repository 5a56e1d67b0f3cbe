// What the handlers of the backward pass share: their first operands, and their last step.

#pragma once

#include "common/runtime.cuh"
#include "sm90/attention_backward/layout.cuh"
#include "sm90/attention_common/exact_sum.cuh"
#include "sm90/attention_common/operands.cuh"

namespace jax_dsa::sm90::attention::backward {

template <typename Sum>
ffi::ErrorOr<Problem> read_gradients(ffi::AnyBuffer q, ffi::AnyBuffer kv,
                                     ffi::BufferR2<ffi::S32> indices,
                                     ffi::BufferR1<ffi::S32> lengths, ffi::AnyBuffer d_out,
                                     Floats lse, Floats kept, Floats d_common, ffi::AnyBuffer d_q,
                                     ffi::Buffer<ffi::F32> d_kv, float scale) {
  ffi::ErrorOr<attention::Problem> common = read_problem(q, kv, indices, lengths, scale);
  if (!common) return ffi::Unexpected(common.error());
  const size_t heads = q.element_count() / q.dimensions()[3];
  if (common->splits.value() != 1 || d_out.element_type() != q.element_type() ||
      d_out.element_count() != heads * kValueDim || lse.element_count() != heads ||
      kept.element_count() != heads || d_common.element_count() != heads ||
      d_q.size_bytes() != q.size_bytes() || d_kv.size_bytes() != kv.element_count() * sizeof(Sum)) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "sparse_mla's backward pass takes whole rows, d_out[B * T, H, 512] and three factors "
        "[B * T, H], and gives gradients like q and kv"));
  }
  common->lse = lse.typed_data();
  Problem problem = {
      *common,           bytes(d_out), kept.typed_data(), d_common.typed_data(), bytes(d_q),
      d_kv.typed_data(), scale};
  problem.d_kv_bytes = d_kv.size_bytes();
  return problem;
}

// `launch` is as for `for_latents_of`.
template <typename Sum, typename Launcher>
ffi::Error clear_and_launch(const Problem& problem, ffi::AnyBuffer q, cudaStream_t stream,
                            Launcher launch) {
  const auto run = [&] {
    JAX_DSA_TRY(cudaMemsetAsync(problem.d_kv, kZeroByte<Sum>, problem.d_kv_bytes, stream));
    JAX_DSA_TRY(for_latents_of(q, launch));
    return finish_sums<Sum>(problem.d_kv, problem.d_kv_bytes, problem.rounders, q.dimensions()[3],
                            stream);
  };
  return launch_error("sparse_mla's backward pass", run());
}

}  // namespace jax_dsa::sm90::attention::backward
