// The operands with which both of sparse MLA's handlers begin.

#pragma once

#include "common/handler.cuh"
#include "sm90/attention_common/slots.cuh"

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

inline ffi::ErrorOr<Problem> read_union_problem(ffi::AnyBuffer q, ffi::AnyBuffer kv,
                                                ffi::BufferR2<ffi::S32> unions,
                                                ffi::BufferR1<ffi::S32> sizes, float scale) {
  ffi::ErrorOr<Problem> problem = read_problem(q, kv, unions, sizes, scale);
  if (!problem) return problem;
  if (problem->heads > kTile || problem->splits.value() != 1 || problem->keys > kNoKey) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "sparse_mla takes one union for up to 64 heads, and fewer than 2^24 keys"));
  }
  return problem;
}

}  // namespace jax_dsa::sm90::attention
