// The XLA FFI handlers of sparse MLA over unions. README.md gives the formats of the calls.

#include "sm90/attention_backward/operands.cuh"
#include "sm90/attention_common/operands.cuh"
#include "sm90/attention_forward/kernel.cuh"
#include "sm90/attention_unions/plan.cuh"

namespace jax_dsa::sm90::attention::unions {
namespace {

using Slots = ffi::BufferR2<ffi::S32>;
using Counts = ffi::BufferR1<ffi::S32>;

ffi::Error plan_handler(cudaStream_t stream, ffi::BufferR3<ffi::S32> indices,
                        ffi::Result<Slots> unions, ffi::Result<Counts> sizes,
                        ffi::Result<Counts> chosen, int32_t heads, int32_t keys) {
  const size_t tasks = indices.dimensions()[0], queries = indices.dimensions()[1];
  const size_t slots = indices.dimensions()[2], capacity = unions->dimensions()[1];
  if (heads <= 0 || heads % kHeadsPerOwnerBit || queries * heads > kTile || keys < 0 ||
      keys > kNoKey || !indices.element_count() || indices.element_count() > INT32_MAX ||
      unions->dimensions()[0] != tasks || capacity < queries * slots || capacity % kTile ||
      sizes->element_count() != tasks || chosen->element_count() != tasks) {
    return ffi::Error::InvalidArgument(
        "the unions of sparse_mla take indices[tasks, queries, k] for up to 64 heads in all, in "
        "eights, and fewer than 2^24 keys, and give whole tiles of slots and two counts a task");
  }
  const Plan plan = {reinterpret_cast<uint32_t*>(indices.typed_data()),
                     reinterpret_cast<uint32_t*>(unions->typed_data()),
                     sizes->typed_data(),
                     chosen->typed_data(),
                     uint32_t(queries),
                     uint32_t(slots),
                     uint32_t(capacity),
                     uint32_t(keys),
                     uint32_t(heads / kHeadsPerOwnerBit)};
  return launch_error("the unions of sparse_mla", launch_plan(plan, tasks, stream));
}

template <typename Element>
cudaError_t launch_forward(const Problem& problem, bool has_tail, cudaStream_t stream) {
  const auto kernel = has_tail ? forward::forward_kernel<Element, true, true>
                               : forward::forward_kernel<Element, false, true>;
  return launch_persistent(kernel, problem, forward::kSharedBytes, 1, stream);
}

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv, Slots unions,
                           Counts sizes, Floats sinks, ffi::Result<ffi::AnyBuffer> out,
                           ffi::Result<Floats> lse, float scale) {
  ffi::ErrorOr<Problem> problem = read_union_problem(q, kv, unions, sizes, scale);
  if (!problem) return problem.error();
  const size_t channels = q.dimensions()[3], heads = q.element_count() / channels;
  if (out->element_type() != q.element_type() || out->element_count() != heads * kValueDim ||
      lse->element_count() != heads || !is_empty_or_holds(sinks, heads)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes sinks[tasks, H] or none, and gives out[tasks, H, 512] and lse[tasks, H]");
  }
  problem->sinks = data_or_null(sinks);
  problem->out = bytes(*out);
  problem->lse = lse->typed_data();
  const auto run =
      q.element_type() == ffi::F16 ? launch_forward<half> : launch_forward<nv_bfloat16>;
  return launch_error("sparse_mla", run(*problem, channels > kValueDim, stream));
}

ffi::Error backward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv, Slots unions,
                            Counts sizes, ffi::AnyBuffer d_out, Floats lse, Floats kept,
                            Floats d_common, ffi::Result<ffi::AnyBuffer> d_q,
                            ffi::ResultBuffer<ffi::F32> d_kv, float scale) {
  ffi::ErrorOr<Problem> problem = read_union_problem(q, kv, unions, sizes, scale);
  if (!problem) return problem.error();
  return backward::check_and_launch<true, float>(*problem, q, kv, d_out, lse, kept, d_common,
                                                 nullptr, *d_q, *d_kv, scale, stream);
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaUnionsV1, plan_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::BufferR3<ffi::S32>>()  // indices
                                  .Ret<Slots>()                    // unions
                                  .Ret<Counts>()                   // sizes
                                  .Ret<Counts>()                   // chosen
                                  .Attr<int32_t>("heads")
                                  .Attr<int32_t>("keys"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaUnionMlaV1, forward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()  // q
                                  .Arg<ffi::AnyBuffer>()  // kv
                                  .Arg<Slots>()           // unions
                                  .Arg<Counts>()          // sizes
                                  .Arg<Floats>()          // sinks
                                  .Ret<ffi::AnyBuffer>()  // out
                                  .Ret<Floats>()          // lse
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaUnionMlaBackwardV1, backward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()         // q
                                  .Arg<ffi::AnyBuffer>()         // kv
                                  .Arg<Slots>()                  // unions
                                  .Arg<Counts>()                 // sizes
                                  .Arg<ffi::AnyBuffer>()         // d_out
                                  .Arg<Floats>()                 // lse
                                  .Arg<Floats>()                 // kept
                                  .Arg<Floats>()                 // d_common
                                  .Ret<ffi::AnyBuffer>()         // d_q
                                  .Ret<ffi::Buffer<ffi::F32>>()  // d_kv
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::unions
