// The XLA FFI handler of the forward pass with grouped heads. grouped_common/README.md gives the
// format of the call.

#include "sm90/grouped_common/operands.cuh"
#include "sm90/grouped_forward/block.cuh"

namespace jax_dsa::sm90::attention::grouped {
namespace {

ffi::Error forward_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer keys,
                           ffi::AnyBuffer values, ffi::BufferR3<ffi::S32> indices, Integers starts,
                           Integers ends, ffi::BufferR2<ffi::S32> page_table, Floats sinks,
                           ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                           ffi::Result<Scratch> scratch, float scale) {
  const Operands operands = {q, keys, values, indices, starts, ends, page_table, *scratch, scale};
  ForwardProblem problem;
  if (ffi::Error error = operands.read(problem); error.failure()) return error;
  if (!operands.is_like_q(*out) || lse->element_count() != operands.heads() ||
      !is_empty_or_holds(sinks, operands.heads())) {
    return ffi::Error::InvalidArgument(
        "sparse_attention takes sinks[B, T, G, H] or none, and gives out like q and lse[B, T, G, "
        "H]");
  }
  problem.sinks = data_or_null(sinks);
  problem.out = bytes(*out);
  problem.lse = lse->typed_data();
  return launch_error("sparse_attention", operands.launch_as<ForwardBlock>(problem, 2, stream));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaGroupedV1, forward_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // keys
                                  .Arg<ffi::AnyBuffer>()           // values
                                  .Arg<ffi::BufferR3<ffi::S32>>()  // indices
                                  .Arg<Integers>()                 // starts
                                  .Arg<Integers>()                 // ends
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // page_table
                                  .Arg<Floats>()                   // sinks
                                  .Ret<ffi::AnyBuffer>()           // out
                                  .Ret<Floats>()                   // lse
                                  .Ret<Scratch>()                  // scratch
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::grouped
