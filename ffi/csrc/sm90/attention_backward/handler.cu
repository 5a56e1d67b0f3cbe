// The XLA FFI handler of sparse MLA's backward pass. README.md gives the format of the call.

#include "sm90/attention_backward/kernel.cuh"
#include "sm90/attention_backward/operands.cuh"

namespace jax_dsa::sm90::attention::backward {
namespace {

ffi::Error backward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                            ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                            ffi::AnyBuffer d_out, Floats lse, Floats kept, Floats d_common,
                            ffi::Result<ffi::AnyBuffer> d_q, ffi::ResultBuffer<ffi::F32> d_kv,
                            float scale) {
  const auto problem = read_gradients<float>(q, kv, indices, lengths, d_out, lse, kept, d_common,
                                             *d_q, *d_kv, scale);
  if (!problem) return problem.error();
  return clear_and_launch<float>(*problem, q, stream, [&](auto element, auto has_tail) {
    return launch<decltype(element), has_tail, float>(*problem, stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaSparseMlaBackwardV1, backward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // kv
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // indices
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // lengths
                                  .Arg<ffi::AnyBuffer>()           // d_out
                                  .Arg<Floats>()                   // lse
                                  .Arg<Floats>()                   // kept
                                  .Arg<Floats>()                   // d_common
                                  .Ret<ffi::AnyBuffer>()           // d_q
                                  .Ret<ffi::Buffer<ffi::F32>>()    // d_kv
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::backward
