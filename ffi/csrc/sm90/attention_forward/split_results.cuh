// The scratch in which split-KV leaves each split's results for the combine.

#pragma once

#include <utility>

#include "sm90/attention_common/operands.cuh"
#include "sm90/attention_forward/combine.cuh"

namespace jax_dsa::sm90::attention::forward {

// With splits, this makes `problem` write to the scratch, and moves its sinks to the combine.
inline ffi::ErrorOr<Combine> split_results(attention::Problem& problem, ffi::AnyBuffer q,
                                           ffi::AnyBuffer split_out, Floats split_lse) {
  const uint32_t splits = problem.splits.value(), queries = q.dimensions()[0] * q.dimensions()[1];
  const size_t heads = splits > 1 ? size_t{queries} * problem.heads * splits : 0;
  if (split_out.element_type() != q.element_type() ||
      split_out.element_count() != heads * kValueDim || split_lse.element_count() != heads ||
      split_out.element_count() > INT32_MAX) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "with split-KV, sparse_mla needs scratch like out and lse for each split"));
  }
  Combine combine = {bytes(split_out), split_lse.typed_data(), nullptr, problem.out, problem.lse,
                     splits,           problem.heads,          queries};
  if (splits > 1) {
    std::swap(problem.sinks, combine.sinks);
    problem.out = bytes(split_out);
    problem.lse = split_lse.typed_data();
  }
  return combine;
}

}  // namespace jax_dsa::sm90::attention::forward
