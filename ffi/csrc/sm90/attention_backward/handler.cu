// The XLA FFI handler of sparse MLA's backward pass. README.md gives the format of the call.

#include "sm90/attention_backward/kernel.cuh"
#include "sm90/attention_common/operands.cuh"

namespace jax_dsa::sm90::attention::backward {
namespace {

ffi::Error backward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                            ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths,
                            ffi::AnyBuffer d_out, Floats lse, Floats kept, Floats d_common,
                            ffi::Result<ffi::AnyBuffer> d_q, ffi::ResultBuffer<ffi::F32> d_kv,
                            float scale) {
  ffi::ErrorOr<attention::Problem> common = read_problem(q, kv, indices, lengths, scale);
  if (!common) return common.error();
  const size_t heads = q.element_count() / q.dimensions()[3];
  if (common->splits.value() != 1 || d_out.element_type() != q.element_type() ||
      d_out.element_count() != heads * kValueDim || lse.element_count() != heads ||
      kept.element_count() != heads || d_common.element_count() != heads ||
      d_q->size_bytes() != q.size_bytes() || d_kv->element_count() != kv.element_count()) {
    return ffi::Error::InvalidArgument(
        "sparse_mla's backward pass takes whole rows, d_out[B * T, H, 512] and three factors "
        "[B * T, H], and gives gradients like q and kv");
  }
  common->lse = lse.typed_data();
  const Problem problem = {*common,
                           bytes(d_out),
                           kept.typed_data(),
                           d_common.typed_data(),
                           bytes(*d_q),
                           d_kv->typed_data(),
                           scale};
  const bool has_tail = q.dimensions()[3] > kValueDim;
  const auto run = q.element_type() == ffi::F16
                       ? (has_tail ? launch<half, true> : launch<half, false>)
                       : (has_tail ? launch<nv_bfloat16, true> : launch<nv_bfloat16, false>);
  const cudaError_t error = cudaMemsetAsync(problem.d_kv, 0, d_kv->size_bytes(), stream);
  return launch_error("sparse_mla's backward pass", error ? error : run(problem, stream));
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
