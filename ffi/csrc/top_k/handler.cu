// The XLA FFI handler of the CUDA top-k. README.md gives the format of the call.

#include "common/handler.cuh"
#include "top_k/launch.cuh"

namespace jax_dsa::top_k {
namespace {

bool is_empty_or_like(const ffi::AnyBuffer& buffer, ffi::DataType type, size_t count) {
  return !buffer.element_count() ||
         (buffer.element_type() == type && buffer.element_count() == count);
}

ffi::Error top_k_handler(cudaStream_t stream, ffi::AnyBuffer scores, ffi::BufferR1<ffi::S32> starts,
                         ffi::BufferR1<ffi::S32> ends, ffi::AnyBuffer offsets,
                         ffi::Result<ffi::AnyBuffer> values, ffi::Result<ffi::AnyBuffer> indices,
                         ffi::ResultBuffer<ffi::U8> scratch, bool by_score) {
  const ffi::DataType score_type = scores.element_type(), index_type = indices->element_type();
  const auto launch = score_type == ffi::F32    ? launch_top_k<Float32>
                      : score_type == ffi::BF16 ? launch_top_k<BFloat16>
                      : score_type == ffi::F16  ? launch_top_k<Float16>
                                                : nullptr;
  if (!launch || scores.dimensions().size() != 2 || scores.dimensions()[1] > INT32_MAX) {
    return ffi::Error::InvalidArgument(
        "top_k takes float32, bfloat16 or float16 scores[rows, N] with N below 2^31");
  }
  const int64_t rows = scores.dimensions()[0];
  if ((index_type != ffi::S32 && index_type != ffi::S64) || indices->dimensions().size() != 2 ||
      indices->dimensions()[0] != rows || indices->dimensions()[1] > kMaxK) {
    return ffi::Error::InvalidArgument(
        "top_k gives int32 or int64 indices[rows, k] with k at most " + std::to_string(kMaxK));
  }
  if (!is_empty_or_holds(starts, rows) || !is_empty_or_holds(ends, rows) ||
      !is_empty_or_like(offsets, index_type, rows) ||
      !is_empty_or_like(*values, score_type, indices->element_count())) {
    return ffi::Error::InvalidArgument(
        "top_k takes starts[rows], ends[rows] and offsets[rows] of the indices' type, and gives "
        "values[rows, k] of the scores' type. Each may be empty instead");
  }
  if (indices->element_count() == 0) return ffi::Error::Success();

  Problem problem = {};
  problem.scores = scores.untyped_data();
  problem.starts = data_or_null(starts);
  problem.ends = data_or_null(ends);
  problem.offsets = data_or_null(offsets);
  problem.values = data_or_null(*values);
  problem.indices = indices->untyped_data();
  problem.rows = rows;
  problem.columns = scores.dimensions()[1];
  problem.k = indices->dimensions()[1];
  problem.by_score = by_score;
  problem.has_wide_indices = index_type == ffi::S64;
  return launch_error("top_k",
                      launch(problem, {scratch->untyped_data(), scratch->size_bytes()}, stream));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaTopKV1, top_k_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // scores
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // starts
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // ends
                                  .Arg<ffi::AnyBuffer>()           // offsets
                                  .Ret<ffi::AnyBuffer>()           // values
                                  .Ret<ffi::AnyBuffer>()           // indices
                                  .Ret<ffi::Buffer<ffi::U8>>()     // scratch
                                  .Attr<bool>("by_score"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::top_k
