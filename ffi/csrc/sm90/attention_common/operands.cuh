// The operands with which sparse MLA's handlers begin.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/handler.cuh"
#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::sm90::attention {

using Floats = ffi::BufferR2<ffi::F32>;

inline bool holds_queries(ffi::AnyBuffer q) {
  const auto shape = q.dimensions();
  return (q.element_type() == ffi::BF16 || q.element_type() == ffi::F16) && shape.size() == 4 &&
         (shape[3] == kValueDim || shape[3] == kValueDim + kTile) && q.element_count();
}

// Makes tasks of the queries, each of which has `splits` rows.
inline ffi::Error divide_work(Problem& problem, ffi::AnyBuffer q, size_t splits, float scale) {
  const auto shape = q.dimensions();
  const size_t head_tiles = (shape[2] + kTile - 1) / kTile;
  const size_t tasks = shape[0] * shape[1] * splits * head_tiles;
  if (tasks > INT32_MAX) return ffi::Error::InvalidArgument("sparse_mla takes under 2^31 tasks");
  problem.q = bytes(q);
  problem.tasks = tasks;
  problem.head_tiles = head_tiles;
  problem.heads = shape[2];
  problem.splits = splits;
  problem.rows_per_entry = shape[1] * splits;
  problem.scale_log2 = scale * kLog2E;
  return ffi::Error::Success();
}

inline ffi::ErrorOr<Problem> read_problem(ffi::AnyBuffer q, ffi::AnyBuffer kv,
                                          ffi::BufferR2<ffi::S32> indices,
                                          ffi::BufferR1<ffi::S32> lengths, float scale) {
  const auto q_shape = q.dimensions(), kv_shape = kv.dimensions();
  if (!holds_queries(q) || kv.element_type() != q.element_type() || kv_shape.size() != 3 ||
      q_shape[0] != kv_shape[0] || q_shape[3] != kv_shape[2] || kv_shape[1] > INT32_MAX) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "sparse_mla takes bfloat16 or float16 q[B, T, H, D] and kv[B, N, D], with D 512 or 576"));
  }
  const size_t queries = q_shape[0] * q_shape[1];
  const size_t rows = indices.dimensions()[0], slots = indices.dimensions()[1];
  if (!rows || rows % queries || !slots || slots % kTile || !is_empty_or_holds(lengths, rows)) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "sparse_mla takes indices[B * T * splits, a multiple of 64], and a length for each of "
        "those rows or for none"));
  }
  Problem problem = {nullptr, bytes(kv), indices.typed_data(), data_or_null(lengths)};
  problem.keys = kv_shape[1];
  problem.tiles = slots / kTile;
  const ffi::Error error = divide_work(problem, q, rows / queries, scale);
  if (error.failure()) return ffi::Unexpected(error);
  return problem;
}

// Adds a forward pass's sinks and results to its problem.
inline ffi::Error read_results(Problem& problem, ffi::AnyBuffer q, Floats sinks, ffi::AnyBuffer out,
                               Floats lse) {
  const size_t heads = q.element_count() / q.dimensions().back();
  if (out.element_type() != q.element_type() || out.element_count() != heads * kValueDim ||
      lse.element_count() != heads || !is_empty_or_holds(sinks, heads)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes sinks[B * T, H] or none, and gives out[B * T, H, 512] and lse[B * T, H]");
  }
  problem.sinks = data_or_null(sinks);
  problem.out = bytes(out);
  problem.lse = lse.typed_data();
  return ffi::Error::Success();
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
