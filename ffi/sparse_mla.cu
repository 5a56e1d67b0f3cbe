// The XLA FFI handler of sparse MLA's forward pass. docs/attention.md gives the format of the call.

#include <string>

#include "mla_kernel.cuh"
#include "mla_merge.cuh"
#include "xla/ffi/api/ffi.h"

namespace jax_dsa::mla {
namespace {

namespace ffi = xla::ffi;

using Floats = ffi::BufferR2<ffi::F32>;

template <typename Buffer>
auto* data_or_null(const Buffer& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

char* bytes(const ffi::AnyBuffer& buffer) { return static_cast<char*>(buffer.untyped_data()); }

template <typename Element>
cudaError_t launch_all(Problem problem, Merge merge, int64_t channels, cudaStream_t stream) {
  const auto attend = channels > kValueDim ? launch<Element, true> : launch<Element, false>;
  if (problem.splits == 1) return attend(problem, stream);
  std::swap(problem.sinks, merge.sinks);
  problem.out = const_cast<char*>(merge.part_out);
  problem.lse = const_cast<float*>(merge.part_lse);
  if (auto error = attend(problem, stream)) return error;
  return launch_merge<Element>(merge, problem.tasks / problem.head_tiles / problem.splits, stream);
}

ffi::Error attend(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer kv,
                  ffi::BufferR2<ffi::S32> indices, ffi::BufferR1<ffi::S32> lengths, Floats sinks,
                  ffi::Result<ffi::AnyBuffer> out, ffi::Result<Floats> lse,
                  ffi::Result<ffi::AnyBuffer> part_out, ffi::Result<Floats> part_lse, float scale) {
  const ffi::DataType type = q.element_type();
  const auto q_shape = q.dimensions(), kv_shape = kv.dimensions();
  if ((type != ffi::BF16 && type != ffi::F16) || kv.element_type() != type ||
      q_shape.size() != 4 || kv_shape.size() != 3 || q_shape[0] != kv_shape[0] ||
      q_shape[3] != kv_shape[2] || (q_shape[3] != kValueDim && q_shape[3] != kValueDim + kTile) ||
      kv_shape[1] > INT32_MAX || !q.element_count()) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes bfloat16 or float16 q[B, T, H, D] and kv[B, N, D], with D 512 or 576");
  }
  const size_t queries = q_shape[0] * q_shape[1], heads = q_shape[2];
  const size_t rows = indices.dimensions()[0], slots = indices.dimensions()[1];
  const size_t splits = rows / queries, head_tiles = (heads + kTile - 1) / kTile;
  const size_t part_heads = splits > 1 ? rows * heads : 0;
  if (!splits || rows % queries || !slots || slots % kTile || rows * head_tiles > INT32_MAX ||
      (lengths.element_count() && lengths.element_count() != rows) ||
      (sinks.element_count() && sinks.element_count() != queries * heads)) {
    return ffi::Error::InvalidArgument(
        "sparse_mla takes indices[B * T * parts, a multiple of 64], and lengths[B * T * parts] "
        "and sinks[B * T, H] that may be empty instead");
  }
  if (out->element_type() != type || out->element_count() != queries * heads * kValueDim ||
      part_out->element_type() != type || part_out->element_count() != part_heads * kValueDim ||
      lse->element_count() != queries * heads || part_lse->element_count() != part_heads ||
      part_out->element_count() > INT32_MAX) {
    return ffi::Error::InvalidArgument(
        "sparse_mla gives out[B * T, H, 512] and lse[B * T, H], and both again for each part");
  }

  Problem problem = {bytes(q),              bytes(kv),           indices.typed_data(),
                     data_or_null(lengths), data_or_null(sinks), bytes(*out),
                     lse->typed_data()};
  problem.tasks = rows * head_tiles;
  problem.head_tiles = head_tiles;
  problem.heads = heads;
  problem.keys = kv_shape[1];
  problem.tiles = slots / kTile;
  problem.splits = splits;
  problem.rows_per_entry = q_shape[1] * splits;
  problem.scale_log2 = scale * kLog2E;
  const Merge merge = {bytes(*part_out), part_lse->typed_data(), nullptr,      problem.out,
                       problem.lse,      problem.splits,         problem.heads};
  const auto run = type == ffi::F16 ? launch_all<half> : launch_all<nv_bfloat16>;
  if (const cudaError_t error = run(problem, merge, q_shape[3], stream)) {
    return ffi::Error::Internal(std::string("sparse_mla did not launch: ") +
                                cudaGetErrorString(error));
  }
  return ffi::Error::Success();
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
