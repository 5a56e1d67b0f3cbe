// The XLA FFI handler of sparse MLA's forward pass. README.md gives the format of the call.

#include "sm90/attention_forward/kernel.cuh"
#include "sm90/attention_forward/split_results.cuh"

namespace jax_dsa::sm90::attention::forward {
namespace {

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                           ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                           Floats sinks, ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                           ffi::Result<ffi::AnyBuffer> split_out, ffi::Result<Floats> split_lse,
                           float scale) {
  ffi::ErrorOr<attention::Problem> problem = read_problem(q, kv, indices, lengths, scale);
  if (!problem) return problem.error();
  if (ffi::Error error = read_results(*problem, q, sinks, *out, *lse); error.failure())
    return error;
  const auto combine = split_results(*problem, q, *split_out, *split_lse);
  if (!combine) return combine.error();
  return launch_error("sparse_mla", for_latents_of(q, [&](auto element, auto has_tail) {
                        JAX_DSA_TRY((launch<decltype(element), has_tail>({*problem}, stream)));
                        return launch_combine<decltype(element)>(*combine, stream);
                      }));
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
