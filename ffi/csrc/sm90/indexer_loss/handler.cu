// The XLA FFI handler of the target of the indexer's loss. README.md gives the format of the call.

#include <algorithm>

#include "common/handler.cuh"
#include "common/runtime.cuh"
#include "sm90/indexer_loss/kernel.cuh"

namespace jax_dsa::sm90::attention::loss {
namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;

constexpr int64_t kLargestSize = 1 << 30;  // Leaves room to step past the end in 32 bits.
constexpr int kTasksPerBlock = 8;          // With fewer, the last round would leave many idle.

template <typename Element, int kPanels>
cudaError_t launch(Problem problem, cudaStream_t stream) {
  int multiprocessors;
  JAX_DSA_TRY(read_device(multiprocessors, cudaDevAttrMultiProcessorCount));
  if (problem.lse) {
    // Loading the heads costs as much as a tile of keys, so a split is never only a few of those.
    const int most = std::max(problem.columns / (8 * kTileKeys), 1);
    problem.splits = std::clamp(kTasksPerBlock * multiprocessors / problem.tasks, 1, most);
    problem.tasks *= problem.splits.value();
  }
  const auto kernel = problem.lse ? target_kernel<Element, kPanels, AttentionEpilogue>
                                  : target_kernel<Element, kPanels, LseEpilogue>;
  JAX_DSA_TRY(allow_shared_bytes(kernel, sizeof(Shared)));
  kernel<<<std::min(problem.tasks, multiprocessors), kThreads, sizeof(Shared), stream>>>(problem);
  return cudaGetLastError();
}

ffi::Error target_handler(cudaStream_t stream, ffi::AnyBuffer q, ffi::AnyBuffer keys,
                          Integers corner, Integers indices, Integers starts,
                          ffi::BufferR2<ffi::S32> ends, Floats lse, ffi::Result<Floats> out,
                          float scale) {
  const auto q_shape = q.dimensions(), key_shape = keys.dimensions();
  const bool is_half = q.element_type() == ffi::F16;
  if ((!is_half && q.element_type() != ffi::BF16) || keys.element_type() != q.element_type() ||
      q_shape.size() != 4 || key_shape.size() != 3 || key_shape[0] != q_shape[0] ||
      (q_shape[3] != 512 && q_shape[3] != 576) || key_shape[2] != q_shape[3] ||
      q_shape[2] > kRows || !q.element_count() || !(scale > 0)) {
    return ffi::Error::InvalidArgument(
        "indexer_loss takes 16-bit q[B, T, up to 128, 512 or 576], keys[B, N, D] like it, "
        "and a positive scale");
  }
  const int64_t entries = ends.dimensions()[0], queries = ends.dimensions()[1];
  const int64_t rows = entries * queries, heads = q_shape[2];
  const bool has_slots = indices.element_count();
  const int64_t columns = has_slots ? indices.dimensions().back() : key_shape[1];
  if (!rows || entries > q_shape[0] || queries > q_shape[1] || !is_empty_or_holds(corner, 2) ||
      !is_empty_or_holds(indices, rows * columns) || !is_empty_or_holds(starts, rows) ||
      !is_empty_or_holds(lse, rows * heads) ||
      out->element_count() != rows * (lse.element_count() ? columns : heads) ||
      std::max({q_shape[0] * q_shape[1], key_shape[1], columns}) > kLargestSize) {
    return ffi::Error::InvalidArgument(
        "indexer_loss takes operands for one chunk of q's rows, and up to 2^30 queries and keys");
  }

  Problem problem = {bytes(q),
                     bytes(keys),
                     data_or_null(corner),
                     data_or_null(indices),
                     data_or_null(starts),
                     ends.typed_data(),
                     data_or_null(lse),
                     out->typed_data(),
                     scale};
  problem.all_queries = q_shape[1], problem.key_count = key_shape[1];
  problem.queries = queries, problem.heads = heads, problem.columns = columns;
  // Queries with slots share no keys. Others take at least the 16 rows of a warp.
  problem.member_bits = 4;
  while (1 << problem.member_bits < (has_slots ? kRows : heads)) ++problem.member_bits;
  problem.query_tiles = (queries - 1) / (kRows >> problem.member_bits) + 1;
  problem.tasks = entries * problem.query_tiles.value();
  const auto run = q_shape[3] == 512 ? (is_half ? launch<half, 8> : launch<nv_bfloat16, 8>)
                                     : (is_half ? launch<half, 9> : launch<nv_bfloat16, 9>);
  return launch_error("indexer_loss", run(problem, stream));
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaLossTargetV1, target_handler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<cudaStream_t>>()
                                  .Arg<ffi::AnyBuffer>()           // q
                                  .Arg<ffi::AnyBuffer>()           // keys
                                  .Arg<Integers>()                 // corner
                                  .Arg<Integers>()                 // indices
                                  .Arg<Integers>()                 // starts
                                  .Arg<ffi::BufferR2<ffi::S32>>()  // ends
                                  .Arg<Floats>()                   // lse
                                  .Ret<Floats>()                   // out
                                  .Attr<float>("scale"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::attention::loss
