// The XLA FFI handler of sparse MLA's forward pass. docs/native-attention.md gives the format of
// the call.

#include "sm90/attention_common/operands.cuh"
#include "sm90/attention_forward/combine.cuh"
#include "sm90/attention_forward/kernel.cuh"

namespace jax_dsa::mla {
namespace {

template <typename Element>
cudaError_t launch_all(Problem problem, Merge merge, int64_t channels, cudaStream_t stream) {
  const auto attend = channels > kValueDim ? launch<Element, true> : launch<Element, false>;
  if (merge.parts == 1) return attend(problem, stream);
  std::swap(problem.sinks, merge.sinks);
  problem.out = const_cast<char*>(merge.part_out);
  problem.lse = const_cast<float*>(merge.part_lse);
  if (auto error = attend(problem, stream)) return error;
  return launch_merge<Element>(merge, problem.tasks / problem.head_tiles.value() / merge.parts,
                               stream);
}

ffi::Error attend(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                  ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths, Floats sinks,
                  ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                  ffi::Result<ffi::AnyBuffer> part_out, ffi::Result<Floats> part_lse, float scale) {
  ffi::ErrorOr<Problem> problem = read_problem(q, kv, indices, lengths, scale);
  if (!problem) return problem.error();
  const ffi::DataType type = q.element_type();
  const size_t channels = q.dimensions()[3], heads = q.element_count() / channels;
  const uint32_t parts = problem->splits.value();
  const size_t part_heads = parts > 1 ? heads * parts : 0;
  if (out->element_type() != type || out->element_count() != heads * kValueDim ||
      part_out->element_type() != type || part_out->element_count() != part_heads * kValueDim ||
      lse->element_count() != heads || part_lse->element_count() != part_heads ||
      part_out->element_count() > INT32_MAX || !is_empty_or_holds(sinks, heads)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes sinks[B * T, H] or none, and gives out[B * T, H, 512] and "
        "lse[B * T, H], and both again for each part");
  }
  problem->sinks = data_or_null(sinks);
  problem->out = bytes(*out);
  problem->lse = lse->typed_data();
  const Merge merge = {bytes(*part_out), part_lse->typed_data(), nullptr,
                       problem->out,     problem->lse,           parts,
                       problem->heads};
  const auto run = type == ffi::F16 ? launch_all<half> : launch_all<nv_bfloat16>;
  return launch_error("sparse_mla", run(*problem, merge, channels, stream));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaSparseMlaV1, attend,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // kv
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // indices
                                  .Arg<ffi::BufferR1<ffi::S32>>()  // lengths
                                  .Arg<Floats>()                   // sinks
                                  .Ret<ffi::AnyBuffer>()           // out
                                  .Ret<Floats>()                   // lse
                                  .Ret<ffi::AnyBuffer>()           // part_out
                                  .Ret<Floats>()                   // part_lse
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::mla
