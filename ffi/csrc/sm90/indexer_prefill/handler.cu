// The XLA FFI handlers of the prefill indexer. README.md gives the format of the calls.

#include "sm90/indexer_prefill/inputs.cuh"

namespace jax_dsa::sm90::indexer_prefill {
namespace {

ffi::Error scores_handler(const Inputs& inputs, Integers first_entry, ffi::Result<Floats> scores,
                          bool fill_outside) {
  ffi::ErrorOr<Call> call = inputs.call(false);
  if (!call) return call.error();
  Problem& problem = call->problem;
  if (problem.is_interleaved ||
      scores->element_count() != int64_t{problem.entries} * problem.rows * problem.columns) {
    return ffi::Error::InvalidArgument("the indexer gives scores[B, T, N] of FP8 keys");
  }
  problem.first_entry = data_or_null(first_entry);
  const auto run = problem.heads > 32 ? store<64> : problem.heads > 16 ? store<32> : store<16>;
  return launch_error("the indexer", run(*call, scores->typed_data(), fill_outside));
}

ffi::Error select_into(Call& call, Integers offsets, ffi::Result<Floats> scores, Indices indices) {
  const Problem& problem = call.problem;
  const int64_t rows = problem.entries * problem.rows, k = indices->dimensions()[2];
  if (k < 1 || k > kLargestK || indices->element_count() != rows * k ||
      !is_empty_or_holds(offsets, rows) || !is_empty_or_holds(*scores, rows * k)) {
    return ffi::Error::InvalidArgument(
        "the indexer takes offsets[B, T] and gives indices[B, T, 1 to 2048] and scores like them");
  }
  call.selection.offsets = data_or_null(offsets);
  call.selection.scores = data_or_null(*scores);
  call.selection.indices = indices->typed_data();
  call.selection.k = k;
  const auto run = problem.heads > 32 ? select<64> : problem.heads > 16 ? select<32> : select<16>;
  return launch_error("the indexer", run(call));
}

ffi::Error top_k_v1_handler(const Inputs& inputs, Integers offsets, Floats /*earlier_scores*/,
                            Integers earlier_indices, ffi::Result<Floats> scores, Indices indices) {
  ffi::ErrorOr<Call> call = inputs.call(false);
  if (!call) return call.error();
  call->selection.keeps_empty_rows = earlier_indices.element_count();
  return select_into(*call, offsets, scores, indices);
}

ffi::Error top_k_v2_handler(const Inputs& inputs, Integers offsets, Integers blocks,
                            Integers first_entry, ffi::Result<Floats> scores, Indices indices,
                            ffi::ResultBuffer<ffi::U8> scratch, int64_t block_size) {
  ffi::ErrorOr<Call> call = inputs.call(blocks.element_count());
  if (!call) return call.error();
  if (blocks.element_count()) {
    const int64_t rows = call->problem.entries * call->problem.rows;
    const int64_t count = blocks.element_count() / rows;
    if (blocks.element_count() % rows || block_size < kRunKeys || !is_power_of_two(block_size) ||
        block_size > kLargestSize / count) {
      return ffi::Error::InvalidArgument(
          "the indexer takes blocks[B, T, C] of 8 * 2^i keys, and up to 2^30 keys in a row of "
          "them");
    }
    call->candidates = {blocks.typed_data(), int(count), int(block_size / kRunKeys)};
  }
  call->problem.first_entry = data_or_null(first_entry);
  call->scratch = scratch->typed_data(), call->scratch_bytes = scratch->size_bytes();
  return select_into(*call, offsets, scores, indices);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaIndexerScoresV1, with_inputs<scores_handler>,
                              bind_inputs()
                                  .Arg<Integers>()  // first_entry
                                  .Ret<Floats>()    // scores
                                  .Attr<bool>("fill_outside"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaIndexerTopKV1, with_inputs<top_k_v1_handler>,
                              bind_inputs()
                                  .Arg<Integers>()                  // offsets
                                  .Arg<Floats>()                    // earlier scores, aliased
                                  .Arg<Integers>()                  // earlier indices, aliased
                                  .Ret<Floats>()                    // scores
                                  .Ret<ffi::BufferR3<ffi::S32>>(),  // indices
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaIndexerTopKV2, with_inputs<top_k_v2_handler>,
                              bind_inputs()
                                  .Arg<Integers>()                 // offsets
                                  .Arg<Integers>()                 // blocks
                                  .Arg<Integers>()                 // first_entry
                                  .Ret<Floats>()                   // scores
                                  .Ret<ffi::BufferR3<ffi::S32>>()  // indices
                                  .Ret<ffi::Buffer<ffi::U8>>()     // scratch
                                  .Attr<int64_t>("block_size"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::indexer_prefill
