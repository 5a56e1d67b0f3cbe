// The operands that every handler of the prefill indexer begins with, and their checks.

#pragma once

#include "sm90/indexer_decode/operands.cuh"
#include "sm90/indexer_prefill/launch.cuh"

namespace jax_dsa::sm90::indexer_prefill {

using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Indices = ffi::ResultBufferR3<ffi::S32>;

constexpr int64_t kLargestSize = 1 << 30;  // Leaves room to step past the end in 32 bits.
constexpr int64_t kMostRunKeys = int64_t{kRunKeys} << 24;

using decode::are_vectors, decode::is_power_of_two;

struct Inputs {
  cudaStream_t stream;
  int32_t device;
  ffi::AnyBuffer q, q_scales;
  Floats weights;
  ffi::AnyBuffer keys, key_scales;
  Integers page_table, starts, ends;

  ffi::ErrorOr<Call> call(bool has_candidates) const {
    const bool is_fp4 = keys.element_type() == ffi::U8, is_q_fp4 = q.element_type() == ffi::U8;
    if (!are_vectors(q, q_scales, 4) || !are_vectors(keys, key_scales, 3) || is_q_fp4 > is_fp4) {
      return ffi::Unexpected(ffi::Error::InvalidArgument(
          "the indexer takes FP8 or FP4 q[B, T, H, 128] and keys of rank 3 that are no wider"));
    }
    const int64_t entries = q.dimensions()[0], rows = entries * q.dimensions()[1];
    const int64_t heads = q.dimensions()[2];
    const int64_t pages = keys.dimensions()[0], page_size = keys.dimensions()[1];
    const bool is_paged = page_table.element_count();
    const int64_t width = is_paged ? page_table.dimensions().back() : 1;
    const int64_t side_by_side = is_fp4 || has_candidates ? kRunKeys : is_paged ? kTileKeys : 1;
    if (heads > 64 || weights.element_count() != rows * heads || !is_empty_or_holds(starts, rows) ||
        !is_empty_or_holds(ends, rows) || page_size % side_by_side ||
        (is_paged && !is_power_of_two(page_size)) ||
        (is_paged ? page_table.element_count() / width : pages) < entries ||
        std::max({rows, pages * page_size, (is_fp4 ? entries : 1) * width * page_size}) >
            (has_candidates ? kMostRunKeys : kLargestSize)) {
      return ffi::Unexpected(ffi::Error::InvalidArgument(
          "the indexer takes up to 64 heads, and up to 2^30 queries and keys, or 2^27 with "
          "candidates. Pages hold 64 * 2^i keys. FP4 keys and candidates come in eights"));
    }
    Call call = {};
    Problem& problem = call.problem;
    problem.q = static_cast<const uint8_t*>(q.untyped_data());
    problem.q_scales = static_cast<const uint32_t*>(q_scales.untyped_data());
    problem.key_scales = static_cast<const float*>(key_scales.untyped_data());
    problem.weights = weights.typed_data();
    problem.starts = data_or_null(starts);
    problem.ends = data_or_null(ends);
    problem.page_table = data_or_null(page_table);
    problem.entries = entries;
    problem.rows = q.dimensions()[1];
    problem.columns = width * page_size;
    problem.heads = heads;
    problem.pages = pages;
    problem.page_bits = __builtin_ctzll(page_size);
    problem.span = (problem.columns + kStepKeys - 1) / kStepKeys * kStepKeys;
    problem.is_interleaved = is_fp4;
    problem.is_q_fp4 = is_q_fp4;
    call.keys = static_cast<const uint8_t*>(keys.untyped_data());
    call.key_rows = pages * page_size;
    call.stream = stream;
    cudaDeviceGetAttribute(&call.multiprocessors, cudaDevAttrMultiProcessorCount, device);
    return call;
  }
};

inline auto bind_inputs() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Ctx<ffi::DeviceOrdinal>()
      .Arg<ffi::AnyBuffer>()  // q
      .Arg<ffi::AnyBuffer>()  // q_scales
      .Arg<Floats>()          // weights
      .Arg<ffi::AnyBuffer>()  // keys
      .Arg<ffi::AnyBuffer>()  // key_scales
      .Arg<Integers>()        // page_table
      .Arg<Integers>()        // starts
      .Arg<Integers>();       // ends
}

// Gathers the operands that `bind_inputs` binds into one `Inputs`.
template <auto handler>
constexpr auto with_inputs = [](cudaStream_t stream, int32_t device, auto q, auto q_scales,
                                auto weights, auto keys, auto key_scales, auto page_table,
                                auto starts, auto ends, auto... rest) -> ffi::Error {
  return handler({stream, device, q, q_scales, weights, keys, key_scales, page_table, starts, ends},
                 rest...);
};

}  // namespace jax_dsa::sm90::indexer_prefill
