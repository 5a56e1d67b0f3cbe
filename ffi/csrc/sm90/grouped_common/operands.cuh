// The operands with which both handlers for grouped heads begin.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <optional>

#include "common/handler.cuh"
#include "sm90/grouped_common/launch.cuh"

namespace jax_dsa::sm90::attention::grouped {

using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;
using Scratch = ffi::BufferR2<ffi::S32>;

constexpr int64_t kMostHeads = 128, kMostGroups = 65535, kLargestCount = 1 << 30;

struct Operands {
  ffi::AnyBuffer q, keys, values;
  ffi::BufferR3<ffi::S32> indices;
  Integers starts, ends;
  std::optional<ffi::BufferR2<ffi::S32>> page_table;
  Scratch scratch;
  float scale;

  int64_t channels() const { return q.dimensions()[4]; }
  size_t heads() const { return q.element_count() / channels(); }

  bool is_like_q(ffi::AnyBuffer x) const {
    return x.element_type() == q.element_type() && x.element_count() == q.element_count();
  }

  ffi::Error read(Problem& problem) const {
    const ffi::DataType type = q.element_type();
    const auto shape = q.dimensions(), table = keys.dimensions();
    if ((type != ffi::BF16 && type != ffi::F16) || keys.element_type() != type ||
        values.element_type() != type || shape.size() != 5 || table.size() != 4 ||
        !q.element_count() || values.element_count() != keys.element_count() ||
        table[2] != shape[2] || table[3] != channels() || shape[2] > kMostGroups ||
        shape[3] > kMostHeads || (channels() != 64 && channels() != 128 && channels() != 256) ||
        !(scale > 0)) {
      return ffi::Error::InvalidArgument(
          "sparse_attention takes bfloat16 or float16 q[B, T, G, H, D], keys and values "
          "[B, N, G, D], and a positive scale, with H up to 128 and D of 64, 128 or 256");
    }
    return read_selection(problem);
  }

  // The rest of `read`, once the vectors are known to fit each other.
  ffi::Error read_selection(Problem& problem) const {
    const auto shape = q.dimensions(), table = keys.dimensions();
    const bool is_paged = page_table && page_table->element_count(),
               has_indices = indices.element_count();
    const int64_t queries = shape[0] * shape[1], slots = has_indices ? indices.dimensions()[2] : 1;
    const int64_t table_keys = table[1] * (is_paged ? table[0] : 1);
    const int64_t positions = table[1] * (is_paged ? page_table->dimensions()[1] : 1);
    const bool has_selection =
        has_indices
            ? indices.element_count() == queries * slots && !is_paged && scratch.size_bytes()
            : ends.element_count() == queries && is_empty_or_holds(starts, queries);
    if (!has_selection || (is_paged ? page_table->dimensions()[0] : table[0]) != shape[0] ||
        std::max({queries * shape[2], 256 * slots, table_keys, positions}) > kLargestCount) {
      return ffi::Error::InvalidArgument(
          "sparse_attention takes indices[B, T, k] with scratch, or else windows [B, T] and "
          "perhaps a page table, for up to 2^22 slots and 2^30 keys");
    }
    problem = {bytes(q),
               bytes(keys),
               bytes(values),
               data_or_null(indices),
               data_or_null(starts),
               data_or_null(ends),
               is_paged ? page_table->typed_data() : nullptr};
    problem.queries = shape[1], problem.groups = shape[2], problem.heads = shape[3];
    problem.table_keys = table_keys, problem.positions = positions, problem.pages = table[0];
    problem.slots = slots, problem.page_size = std::max<int64_t>(table[1], 1);
    problem.scale = scale;
    problem.unions.words = reinterpret_cast<uint32_t*>(scratch.typed_data());
    problem.unions.tile_words = scratch.dimensions()[1];
    return ffi::Error::Success();
  }

  // Launches the `Block` for vectors of the widths `W`. A task moves so many bytes for each channel
  // of a key or a value.
  template <template <typename, typename> typename Block, typename W, typename Problem>
  cudaError_t launch_with(const Problem& problem, size_t channel_bytes, cudaStream_t stream) const {
    const Call call = {uint32_t(q.dimensions()[0]), uint32_t(scratch.dimensions()[0]),
                       channel_bytes * (W::kBody + W::kValue), stream};
    return q.element_type() == ffi::F16 ? launch<Block<half, W>>(problem, call)
                                        : launch<Block<nv_bfloat16, W>>(problem, call);
  }

  // The same for the widths of these vectors.
  template <template <typename, typename> typename Block, typename Problem>
  cudaError_t launch_as(const Problem& problem, size_t channel_bytes, cudaStream_t stream) const {
    return channels() == 64    ? launch_with<Block, Widths<64>>(problem, channel_bytes, stream)
           : channels() == 128 ? launch_with<Block, Widths<128>>(problem, channel_bytes, stream)
                               : launch_with<Block, Widths<256>>(problem, channel_bytes, stream);
  }
};

}  // namespace jax_dsa::sm90::attention::grouped
