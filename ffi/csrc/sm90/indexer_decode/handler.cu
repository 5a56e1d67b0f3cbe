// The XLA FFI handler of the decode indexer. README.md gives the format of the call.
//
// It launches both the scorer and the top-k, so that the second can be a dependent launch.

#include "sm90/indexer_decode/launch.cuh"
#include "sm90/indexer_decode/operands.cuh"
#include "sm90/indexer_decode/top_k_epilogue.cuh"
#include "top_k/launch.cuh"

namespace jax_dsa::sm90::indexer_decode {
namespace {

using Integers = ffi::Buffer<ffi::S32>;

constexpr int64_t kLargestSize = 1 << 30;  // Leaves room to step past the end in 32 bits.

Vectors to_vectors(ffi::AnyBuffer values, ffi::AnyBuffer scales) {
  return {static_cast<const uint8_t*>(values.untyped_data()),
          static_cast<const uint32_t*>(scales.untyped_data()), values.element_type() == ffi::U8};
}

cudaError_t select(const Problem& problem, const TopKResults& results, top_k::Scratch scratch,
                   cudaStream_t stream) {
  top_k::Problem selection = {};
  selection.scores = problem.scores;
  selection.starts = problem.blocks ? nullptr : problem.starts;
  selection.ends = problem.ends;
  selection.offsets = results.offsets;
  selection.values = results.values;
  selection.indices = results.indices;
  selection.rows = problem.entries * problem.queries;
  selection.columns = problem.columns;
  selection.k = results.k;
  selection.by_score = results.by_score;
  using TopK = top_k::TopK<top_k::Float32, TopKEpilogue>;
  return TopK(stream, scratch, {problem, results}).launch(selection);
}

ffi::Error decode_handler(cudaStream_t stream, int32_t device, ffi::AnyBuffer q,
                          ffi::AnyBuffer q_scales, ffi::AnyBuffer keys, ffi::AnyBuffer key_scales,
                          ffi::AnyBuffer weights, Integers starts, Integers ends, Integers offsets,
                          ffi::BufferR2<ffi::S32> page_table, Integers blocks, Integers first_entry,
                          ffi::ResultBuffer<ffi::F32> values, ffi::ResultBufferR3<ffi::S32> indices,
                          ffi::ResultBufferR3<ffi::F32> scores, ffi::ResultBuffer<ffi::U8> scratch,
                          int64_t block_size, bool by_score) {
  if (!are_vectors(q, q_scales, 4) || !are_vectors(keys, key_scales, 3) ||
      (q.element_type() == ffi::U8 && keys.element_type() != ffi::U8)) {
    return ffi::Error::InvalidArgument(
        "decode takes FP8 or FP4 q[B, T, H, 128] and keys of rank 3 that are no wider");
  }
  const int64_t entries = q.dimensions()[0], rows = entries * q.dimensions()[1];
  const int64_t heads = q.dimensions()[2], k = indices->dimensions()[2];
  const int64_t pages = keys.dimensions()[0], page_size = keys.dimensions()[1];
  const bool is_paged = page_table.element_count();
  const int64_t positions = is_paged ? page_table.dimensions()[1] * page_size : page_size;
  const int64_t columns =
      blocks.element_count() ? blocks.element_count() / rows * block_size : positions;
  const int64_t sizes = kTileKeys | page_size | (blocks.element_count() ? block_size : 0);
  const int64_t run_keys = sizes & -sizes;  // The largest power of two that divides them all.
  const ffi::DataType weight_type = weights.element_type();
  if (heads > 64 || k > top_k::kMaxK || (is_paged && !is_power_of_two(page_size)) ||
      !is_power_of_two(block_size) || run_keys < kShortestRun || pages * page_size > INT32_MAX ||
      std::max({rows, positions, columns, block_size}) > kLargestSize) {
    return ffi::Error::InvalidArgument(
        "decode takes up to 64 heads, pages and blocks of 8 * 2^i keys, from 8 to 2^30 keys in "
        "eights, at most 2^30 queries, and k up to " +
        std::to_string(top_k::kMaxK));
  }
  if ((weight_type != ffi::F32 && weight_type != ffi::BF16 && weight_type != ffi::F16) ||
      weights.element_count() != rows * heads || !is_empty_or_holds(starts, rows) ||
      !is_empty_or_holds(ends, rows) || !is_empty_or_holds(offsets, rows) ||
      blocks.element_count() % rows || (is_paged ? page_table.dimensions()[0] : pages) < entries ||
      indices->element_count() != rows * k || !is_empty_or_holds(*values, rows * k) ||
      scores->element_count() != rows * columns) {
    return ffi::Error::InvalidArgument(
        "decode's operands and results do not match q[B, T, H, 128]");
  }

  Problem problem = {to_vectors(q, q_scales), to_vectors(keys, key_scales), weights.untyped_data()};
  problem.weight_type = weight_type == ffi::F32    ? WeightType::kFloat32
                        : weight_type == ffi::BF16 ? WeightType::kBFloat16
                                                   : WeightType::kFloat16;
  problem.starts = data_or_null(starts);
  problem.ends = data_or_null(ends);
  problem.page_table = data_or_null(page_table);
  problem.blocks = data_or_null(blocks);
  problem.first_entry = data_or_null(first_entry);
  problem.scores = scores->typed_data();
  problem.entries = entries;
  problem.queries = q.dimensions()[1];
  problem.heads = heads;
  problem.positions = positions;
  problem.columns = columns;
  problem.pages = pages;
  problem.page_bits = __builtin_ctzll(page_size);
  problem.block_bits = __builtin_ctzll(block_size);
  problem.run_bits = __builtin_ctzll(run_keys);
  cudaError_t error = (heads > 32 ? score<64> : score<32>)(problem, device, stream);
  if (!error && k) {
    const TopKResults results = {data_or_null(offsets), data_or_null(*values),
                                 indices->typed_data(), static_cast<int>(k), by_score};
    error = select(problem, results, {scratch->untyped_data(), scratch->size_bytes()}, stream);
  }
  return launch_error("decode", error);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaDecodeV1, decode_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // q_scales
                                  .Arg<ffi::AnyBuffer>()           // keys
                                  .Arg<ffi::AnyBuffer>()           // key_scales
                                  .Arg<ffi::AnyBuffer>()           // weights
                                  .Arg<Integers>()                 // starts
                                  .Arg<Integers>()                 // ends
                                  .Arg<Integers>()                 // offsets
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // page_table
                                  .Arg<Integers>()                 // blocks
                                  .Arg<Integers>()                 // first_entry
                                  .Ret<ffi::Buffer<ffi::F32>>()    // values
                                  .Ret<ffi::BufferR3<ffi::S32>>()  // indices
                                  .Ret<ffi::BufferR3<ffi::F32>>()  // scores
                                  .Ret<ffi::Buffer<ffi::U8>>()     // scratch
                                  .Attr<int64_t>("block_size")
                                  .Attr<bool>("by_score"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::indexer_decode
