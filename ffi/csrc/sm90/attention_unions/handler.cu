// The XLA FFI handlers of sparse MLA over unions. README.md gives the formats of the calls.

#include "sm90/attention_backward/operands.cuh"
#include "sm90/attention_forward/kernel.cuh"
#include "sm90/attention_unions/tasks.cuh"

namespace jax_dsa::sm90::attention::unions {
namespace {

template <typename Element, bool kHasTail>
cudaError_t launch_forward(const forward::Problem& alone, const Plan& plan, cudaStream_t stream) {
  constexpr auto kOverUnions = forward::forward_kernel<Element, kHasTail, Launch::kUnions>;
  constexpr auto kFallback = forward::forward_kernel<Element, kHasTail, Launch::kFallback>;
  JAX_DSA_TRY(launch_plan(plan, stream));
  JAX_DSA_TRY(
      launch_persistent(kOverUnions, joined(alone, plan), forward::kSharedBytes, 1, stream));
  return launch_persistent(kFallback, alone, forward::kSharedBytes, 1, stream);
}

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                           ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                           Floats sinks, ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                           ffi::Result<Scratch> scratch, float scale, float key_cost) {
  ffi::ErrorOr<Problem> alone = read_problem(q, kv, indices, lengths, scale);
  if (!alone) return alone.error();
  const ffi::ErrorOr<Plan> plan = read_plan(*alone, *scratch, key_cost);
  if (!plan) return plan.error();
  if (ffi::Error error = read_results(*alone, q, sinks, *out, *lse); error.failure()) return error;
  return launch_error("sparse_mla", for_latents_of(q, [&](auto element, auto has_tail) {
                        return launch_forward<decltype(element), has_tail>({*alone, plan->verdict},
                                                                           *plan, stream);
                      }));
}

ffi::Error backward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                            ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                            ffi::AnyBuffer d_out, Floats lse, Floats kept, Floats d_common,
                            ffi::Result<ffi::AnyBuffer> d_q, ffi::ResultBuffer<ffi::F32> d_kv,
                            ffi::Result<Scratch> scratch, float scale, float key_cost) {
  const auto alone = backward::read_gradients<float>(q, kv, indices, lengths, d_out, lse, kept,
                                                     d_common, *d_q, *d_kv, scale);
  if (!alone) return alone.error();
  const ffi::ErrorOr<Plan> plan = read_plan(*alone, *scratch, key_cost);
  if (!plan) return plan.error();
  return backward::clear_and_launch<float>(*alone, q, stream, [&](auto element, auto has_tail) {
    return launch_backward<decltype(element), has_tail, float>(*alone, *plan, stream);
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaUnionMlaV1, forward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // kv
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // indices
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // lengths
                                  .Arg<Floats>()                   // sinks
                                  .Ret<ffi::AnyBuffer>()           // out
                                  .Ret<Floats>()                   // lse
                                  .Ret<Scratch>()                  // scratch
                                  .Attr<float>("scale")
                                  .Attr<float>("key_cost"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaUnionMlaBackwardV1, backward_handler,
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
                                  .Ret<Scratch>()                  // scratch
                                  .Attr<float>("scale")
                                  .Attr<float>("key_cost"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::unions
