// The XLA FFI handler that picks candidates in prefill. README.md gives the format of the call.

#include "sm90/indexer_candidates/block_epilogue.cuh"
#include "sm90/indexer_prefill/inputs.cuh"

namespace jax_dsa::sm90::indexer_candidates {
namespace {

template <int kHeads>
cudaError_t pick_from_fp8(const Call& call) {
  using List = LongestList<kHeads>;
  if (call.problem.columns / kRunKeys > List::kLongestWalk) return cudaErrorInvalidValue;
  return launch_on_tiles<kHeads>(call, BlockEpilogue<kTaskQueries<kHeads>, List>{call.selection});
}

template <int kHeads>
cudaError_t pick(const Call& call) {
  return call.problem.is_interleaved
             ? select_from_fp4<kHeads, StepBlocks>(call, pick_from_fp8<kHeads>)
             : pick_from_fp8<kHeads>(call);
}

ffi::Error candidates_handler(const Inputs& inputs, Indices blocks,
                              ffi::ResultBuffer<ffi::U8> scratch) {
  ffi::ErrorOr<Call> call = inputs.call(false);
  if (!call) return call.error();
  const Problem& problem = call->problem;
  const int64_t k = blocks->dimensions()[2];
  if (k < 1 || k > kLargestK || blocks->element_count() != k * problem.entries * problem.rows) {
    return ffi::Error::InvalidArgument("the indexer gives blocks[B, T, 1 to 2048]");
  }
  call->selection.indices = blocks->typed_data(), call->selection.k = k;
  call->scratch = scratch->typed_data(), call->scratch_bytes = scratch->size_bytes();
  const auto run = problem.heads > 32 ? pick<64> : problem.heads > 16 ? pick<32> : pick<16>;
  return launch_error("the indexer", run(*call));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaIndexerCandidatesV1, with_inputs<candidates_handler>,
                              bind_inputs()
                                  .Ret<ffi::BufferR3<ffi::S32>>()  // blocks
                                  .Ret<ffi::Buffer<ffi::U8>>(),    // scratch
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::indexer_candidates
