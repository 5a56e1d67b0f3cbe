// The XLA FFI handler of sparse MLA's backward pass with exact sums. README.md has its format.

#include "sm90/attention_backward/operands.cuh"
#include "sm90/attention_unions/tasks.cuh"

namespace jax_dsa::sm90::attention::backward {
namespace {

ffi::Error exact_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                         ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                         ffi::AnyBuffer d_out, Floats lse, Floats kept, Floats d_common,
                         Floats rounders, ffi::Result<ffi::AnyBuffer> d_q,
                         ffi::ResultBuffer<ffi::F32> d_kv, ffi::Result<unions::Scratch> scratch,
                         float scale, float key_cost) {
  auto problem = read_gradients<ExactSum>(q, kv, indices, lengths, d_out, lse, kept, d_common, *d_q,
                                          *d_kv, scale);
  if (!problem) return problem.error();
  if (!problem->keys || rounders.element_count() != size_t(kv.dimensions()[0]) * problem->keys) {
    return ffi::Error::InvalidArgument(
        "sparse_mla's exact sums take rounders[B, N] for at least one key");
  }
  problem->rounders = rounders.typed_data();
  if (!scratch->element_count()) {
    return clear_and_launch<ExactSum>(*problem, q, stream, [&](auto element, auto has_tail) {
      return launch<decltype(element), has_tail, ExactSum>(*problem, stream);
    });
  }
  const auto plan = unions::read_plan(*problem, *scratch, key_cost);
  if (!plan) return plan.error();
  return clear_and_launch<ExactSum>(*problem, q, stream, [&](auto element, auto has_tail) {
    return unions::launch_backward<decltype(element), has_tail, ExactSum>(*problem, *plan, stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaExactMlaBackwardV1, exact_handler,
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
                                  .Arg<Floats>()                   // rounders
                                  .Ret<ffi::AnyBuffer>()           // d_q
                                  .Ret<ffi::Buffer<ffi::F32>>()    // d_kv
                                  .Ret<unions::Scratch>()          // scratch
                                  .Attr<float>("scale")
                                  .Attr<float>("key_cost"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::backward
