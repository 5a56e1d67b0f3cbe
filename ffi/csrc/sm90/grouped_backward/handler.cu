// The XLA FFI handler of the backward pass with grouped heads. grouped_common/README.md gives the
// call's format.

#include "sm90/grouped_backward/block.cuh"
#include "sm90/grouped_common/operands.cuh"

namespace jax_dsa::sm90::attention::grouped {
namespace {

template <typename Sum>
cudaError_t launch_with_sums(const Operands& operands, const BackwardProblem& problem,
                             cudaStream_t stream) {
  const size_t size = operands.keys.element_count() * sizeof(Sum);
  for (void* sums : problem.sums) {
    if (sums) JAX_DSA_TRY(cudaMemsetAsync(sums, kZeroByte<Sum>, size, stream));
  }
  JAX_DSA_TRY(operands.launch_as<BackwardBlock>(problem, 2 + sizeof(Sum), stream));
  for (int i = 0; i < 2; ++i) {
    if (!problem.sums[i]) continue;
    JAX_DSA_TRY(
        finish_sums<Sum>(problem.sums[i], size, problem.rounders[i], operands.channels(), stream));
  }
  return cudaSuccess;
}

ffi::Error backward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer keys,
                            ffi::AnyBuffer values, ffi::BufferR3<ffi::S32> indices, Integers starts,
                            Integers ends, ffi::BufferR2<ffi::S32> page_table, ffi::AnyBuffer d_out,
                            Floats shift, Floats bias, Floats key_rounders, Floats value_rounders,
                            ffi::Result<ffi::AnyBuffer> d_q, ffi::Result<Floats> d_keys,
                            ffi::Result<Floats> d_values, ffi::Result<Scratch> scratch,
                            float scale) {
  const Operands operands = {q, keys, values, indices, starts, ends, page_table, *scratch, scale};
  BackwardProblem problem;
  if (ffi::Error error = operands.read(problem); error.failure()) return error;
  const bool is_exact = key_rounders.element_count();
  const size_t rounders = is_exact ? keys.element_count() / operands.channels() : 0;
  const size_t sums = keys.element_count() * (is_exact ? 2 : 1);
  if (!operands.is_like_q(d_out) || !operands.is_like_q(*d_q) ||
      shift.element_count() != operands.heads() || bias.element_count() != operands.heads() ||
      key_rounders.element_count() != rounders || value_rounders.element_count() != rounders ||
      !is_empty_or_holds(*d_keys, sums) || !is_empty_or_holds(*d_values, sums)) {
    return ffi::Error::InvalidArgument(
        "sparse_attention's backward pass takes d_out like q, two terms [B, T, G, H] and both "
        "rounders [B, N, G] or neither, and gives d_q like q and sums like the keys");
  }
  problem.d_out = bytes(d_out);
  problem.shift = shift.typed_data(), problem.bias = bias.typed_data();
  problem.d_q = bytes(*d_q);
  problem.sums[0] = data_or_null(*d_keys), problem.rounders[0] = data_or_null(key_rounders);
  problem.sums[1] = data_or_null(*d_values), problem.rounders[1] = data_or_null(value_rounders);
  const auto run = is_exact ? launch_with_sums<ExactSum> : launch_with_sums<float>;
  return launch_error("sparse_attention's backward pass", run(operands, problem, stream));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaGroupedBackwardV1, backward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // keys
                                  .Arg<ffi::AnyBuffer>()           // values
                                  .Arg<ffi::BufferR3<ffi::S32>>()  // indices
                                  .Arg<Integers>()                 // starts
                                  .Arg<Integers>()                 // ends
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // page_table
                                  .Arg<ffi::AnyBuffer>()           // d_out
                                  .Arg<Floats>()                   // shift
                                  .Arg<Floats>()                   // bias
                                  .Arg<Floats>()                   // key_rounders
                                  .Arg<Floats>()                   // value_rounders
                                  .Ret<ffi::AnyBuffer>()           // d_q
                                  .Ret<Floats>()                   // d_keys
                                  .Ret<Floats>()                   // d_values
                                  .Ret<Scratch>()                  // scratch
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::grouped
