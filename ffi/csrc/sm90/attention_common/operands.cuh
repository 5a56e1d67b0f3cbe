// The operands with which both of sparse MLA's handlers begin.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/handler.cuh"
#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::sm90::attention {

using Floats = ffi::BufferR2<ffi::F32>;

inline char* bytes(const ffi::AnyBuffer& buffer) {
  return static_cast<char*>(buffer.untyped_data());
}

inline ffi::ErrorOr<Problem> read_problem(ffi::AnyBuffer q, ffi::AnyBuffer kv,
                                          ffi::BufferR2<ffi::S32> indices,
                                          ffi::BufferR1<ffi::S32> lengths, float scale) {
  const ffi::DataType type = q.element_type();
  const auto q_shape = q.dimensions(), kv_shape = kv.dimensions();
  if ((type != ffi::BF16 && type != ffi::F16) || kv.element_type() != type || q_shape.size() != 4 ||
      kv_shape.size() != 3 || q_shape[0] != kv_shape[0] || q_shape[3] != kv_shape[2] ||
      (q_shape[3] != kValueDim && q_shape[3] != kValueDim + kTile) || kv_shape[1] > INT32_MAX ||
      !q.element_count()) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "sparse_mla takes bfloat16 or float16 q[B, T, H, D] and kv[B, N, D], with D 512 or 576"));
  }
  const size_t queries = q_shape[0] * q_shape[1], heads = q_shape[2];
  const size_t rows = indices.dimensions()[0], slots = indices.dimensions()[1];
  const size_t splits = rows / queries, head_tiles = (heads + kTile - 1) / kTile;
  if (!splits || rows % queries || !slots || slots % kTile || rows * head_tiles > INT32_MAX ||
      !is_empty_or_holds(lengths, rows)) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "sparse_mla takes indices[B * T * splits, a multiple of 64], and a length for each of "
        "those rows or for none"));
  }
  Problem problem = {bytes(q), bytes(kv), indices.typed_data(), data_or_null(lengths)};
  problem.tasks = rows * head_tiles;
  problem.head_tiles = head_tiles;
  problem.heads = heads;
  problem.keys = kv_shape[1];
  problem.tiles = slots / kTile;
  problem.splits = splits;
  problem.rows_per_entry = q_shape[1] * splits;
  problem.scale_log2 = scale * kLog2E;
  return problem;
}

// Calls `launch(element, has_tail)` with values whose types describe the latents.
template <typename Launcher>
cudaError_t for_latents_of(ffi::AnyBuffer q, Launcher launch) {
  const auto launch_with = [&](auto element) {
    return q.dimensions()[3] > kValueDim ? launch(element, std::true_type{})
                                         : launch(element, std::false_type{});
  };
  return q.element_type() == ffi::F16 ? launch_with(half{}) : launch_with(nv_bfloat16{});
}

}  // namespace jax_dsa::sm90::attention
