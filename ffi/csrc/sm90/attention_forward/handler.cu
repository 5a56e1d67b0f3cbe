// The XLA FFI handler of sparse MLA's forward pass. README.md gives the format of the call.

#include "sm90/attention_common/operands.cuh"
#include "sm90/attention_forward/combine.cuh"
#include "sm90/attention_forward/kernel.cuh"

namespace jax_dsa::sm90::attention::forward {
namespace {

template <typename Element>
cudaError_t launch_all(Problem problem, Combine combine, int64_t channels, cudaStream_t stream) {
  const auto attend = channels > kValueDim ? launch<Element, true> : launch<Element, false>;
  if (combine.splits == 1) return attend(problem, stream);
  // With split-KV, the first kernel writes to scratch, and the sinks count only in the combine.
  std::swap(problem.sinks, combine.sinks);
  problem.out = const_cast<char*>(combine.split_out);
  problem.lse = const_cast<float*>(combine.split_lse);
  JAX_DSA_TRY(attend(problem, stream));
  return launch_combine<Element>(
      combine, problem.tasks / problem.head_tiles.value() / combine.splits, stream);
}

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                           ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                           Floats sinks, ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                           ffi::Result<ffi::AnyBuffer> split_out, ffi::Result<Floats> split_lse,
                           float scale) {
  ffi::ErrorOr<attention::Problem> problem = read_problem(q, kv, indices, lengths, scale);
  if (!problem) return problem.error();
  const ffi::DataType type = q.element_type();
  const size_t channels = q.dimensions()[3], heads = q.element_count() / channels;
  const uint32_t splits = problem->splits.value();
  const size_t split_heads = splits > 1 ? heads * splits : 0;
  if (out->element_type() != type || out->element_count() != heads * kValueDim ||
      split_out->element_type() != type || split_out->element_count() != split_heads * kValueDim ||
      lse->element_count() != heads || split_lse->element_count() != split_heads ||
      split_out->element_count() > INT32_MAX || !is_empty_or_holds(sinks, heads)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes sinks[B * T, H] or none, and gives out[B * T, H, 512] and "
        "lse[B * T, H], and both again for each split");
  }
  problem->sinks = data_or_null(sinks);
  problem->out = bytes(*out);
  problem->lse = lse->typed_data();
  const Combine combine = {
      bytes(*split_out), split_lse->typed_data(), nullptr, problem->out, problem->lse, splits,
      problem->heads};
  const auto run = type == ffi::F16 ? launch_all<half> : launch_all<nv_bfloat16>;
  return launch_error("sparse_mla", run({*problem}, combine, channels, stream));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaSparseMlaV1, forward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // kv
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // indices
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // lengths
                                  .Arg<Floats>()                   // sinks
                                  .Ret<ffi::AnyBuffer>()           // out
                                  .Ret<Floats>()                   // lse
                                  .Ret<ffi::AnyBuffer>()           // split_out
                                  .Ret<Floats>()                   // split_lse
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::forward
