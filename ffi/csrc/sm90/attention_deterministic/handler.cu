// The XLA FFI handler of sparse MLA's backward pass with exact sums. README.md has its format.

#include "sm90/attention_backward/operands.cuh"

namespace jax_dsa::sm90::attention::backward {
namespace {

ffi::Error exact_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                         ffi::BufferR2<ffi::S32> slots, ffi::BufferR1<ffi::S32> lengths,
                         ffi::AnyBuffer d_out, Floats lse, Floats kept, Floats d_common,
                         Floats rounders, ffi::Result<ffi::AnyBuffer> d_q,
                         ffi::ResultBuffer<ffi::F32> d_kv, float scale, bool has_unions) {
  ffi::ErrorOr<attention::Problem> common =
      (has_unions ? read_union_problem : read_problem)(q, kv, slots, lengths, scale);
  if (!common) return common.error();
  if (!common->keys || rounders.element_count() != size_t(kv.dimensions()[0]) * common->keys) {
    return ffi::Error::InvalidArgument(
        "sparse_mla's exact sums take rounders[B, N] for at least one key");
  }
  const auto run = has_unions ? check_and_launch<true, double> : check_and_launch<false, double>;
  return run(*common, q, kv, d_out, lse, kept, d_common, rounders.typed_data(), *d_q, *d_kv, scale,
             stream);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaExactMlaBackwardV1, exact_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // kv
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // slots
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // lengths
                                  .Arg<ffi::AnyBuffer>()           // d_out
                                  .Arg<Floats>()                   // lse
                                  .Arg<Floats>()                   // kept
                                  .Arg<Floats>()                   // d_common
                                  .Arg<Floats>()                   // rounders
                                  .Ret<ffi::AnyBuffer>()           // d_q
                                  .Ret<ffi::Buffer<ffi::F32>>()    // d_kv
                                  .Attr<float>("scale")
                                  .Attr<bool>("has_unions"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::backward
