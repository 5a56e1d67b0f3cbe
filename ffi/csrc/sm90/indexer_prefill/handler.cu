// The XLA FFI handlers of the prefill indexer. README.md gives the format of the calls.

#include "common/handler.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/indexer_prefill/kernel.cuh"
#include "sm90/indexer_prefill/store_epilogue.cuh"
#include "sm90/indexer_prefill/top_k_epilogue.cuh"

namespace jax_dsa::sm90::indexer_prefill {
namespace {

using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::Buffer<ffi::S32>;

constexpr int64_t kLargestSize = 1 << 30;  // Leaves room to step past the end in 32 bits.

ffi::Error to_error(cudaError_t error) { return launch_error("the indexer", error); }

// The operands that both handlers begin with.
struct Inputs {
  ffi::AnyBuffer q;
  Floats q_scales, weights;
  ffi::AnyBuffer keys;
  Floats key_scales;
  Integers page_table, starts, ends;

  int heads() const { return q.dimensions()[2]; }

  ffi::ErrorOr<Problem> problem() const {
    const auto q_shape = q.dimensions(), key_shape = keys.dimensions();
    if (q.element_type() != ffi::F8E4M3FN || keys.element_type() != ffi::F8E4M3FN ||
        q_shape.size() != 4 || key_shape.size() != 3) {
      return ffi::Unexpected(ffi::Error::InvalidArgument(
          "the indexer takes FP8 queries of rank 4 and keys of rank 3"));
    }
    const int64_t rows = q_shape[0] * q_shape[1], key_rows = key_shape[0] * key_shape[1];
    const int64_t width = rows ? page_table.element_count() / q_shape[0] : 0;
    const int64_t columns = std::max<int64_t>(width, 1) * key_shape[1];
    const bool has_whole_pages = key_shape[1] >= kTileKeys && !(key_shape[1] & (key_shape[1] - 1));
    if ((heads() != 32 && heads() != 64) || q_shape[3] != kChannels || key_shape[2] != kChannels ||
        q_scales.element_count() != rows * heads() || weights.element_count() != rows * heads() ||
        key_scales.element_count() != key_rows || !is_empty_or_holds(starts, rows) ||
        !is_empty_or_holds(ends, rows) || (width ? !has_whole_pages : key_shape[0] < q_shape[0]) ||
        !rows || !key_rows || std::max({rows, key_rows, columns}) > kLargestSize) {
      return ffi::Unexpected(ffi::Error::InvalidArgument(
          "the indexer takes q[B, T, 32 or 64, 128] and keys[B, N, 128] or pages of 64 * 2^i keys, "
          "with their scales, and from 1 to 2^30 queries and keys"));
    }
    Problem problem = {};
    if (const cudaError_t error =
            make_tensor_map(problem.keys, keys.untyped_data(), key_rows, kTileKeys)) {
      return ffi::Unexpected(to_error(error));
    }
    problem.q = static_cast<const uint8_t*>(q.untyped_data());
    problem.q_scales = q_scales.typed_data();
    problem.key_scales = key_scales.typed_data();
    problem.weights = weights.typed_data();
    problem.starts = data_or_null(starts);
    problem.ends = data_or_null(ends);
    problem.page_table = data_or_null(page_table);
    problem.entries = q_shape[0];
    problem.rows = q_shape[1];
    problem.columns = columns;
    problem.pages = key_shape[0];
    problem.page_bits = __builtin_ctzll(key_shape[1]);
    problem.span = (columns + kStepKeys - 1) / kStepKeys * kStepKeys;
    return problem;
  }
};

int count_multiprocessors(int device) {
  int multiprocessors = 1;
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  return multiprocessors;
}

template <int kHeads, int kQueries = kTileColumns / kHeads>
ffi::Error store(Problem problem, float* scores, bool fill_outside, int multiprocessors,
                 cudaStream_t stream) {
  // Shorter spans until the blocks get even shares, but a task's start must stay cheap beside it.
  const auto tasks = [&] { return count_tasks<kQueries>(problem); };
  while (tasks() < 3 * multiprocessors &&
         problem.span > (tasks() < multiprocessors / 2 ? 256 : 4096)) {
    problem.span = (problem.span / kStepKeys + 1) / 2 * kStepKeys;
  }
  return to_error(launch<kHeads>(problem, StoreEpilogue<kQueries>{scores, fill_outside},
                                 multiprocessors, stream));
}

template <int kHeads, typename Epilogue = TopKEpilogue<kTileColumns / kHeads>>
ffi::Error select(const Problem& problem, const int32_t* offsets, float* scores, int32_t* indices,
                  int64_t k, bool keeps_empty_rows, int multiprocessors, cudaStream_t stream) {
  if (k < 1 || k > Epilogue::kMaxK) {
    return ffi::Error::InvalidArgument("k must be from 1 to " + std::to_string(Epilogue::kMaxK));
  }
  const Epilogue epilogue = {offsets, scores, indices, static_cast<int>(k), keeps_empty_rows};
  return to_error(launch<kHeads>(problem, epilogue, multiprocessors, stream));
}

ffi::Error scores_handler(cudaStream_t stream, int32_t device, const Inputs& inputs,
                          Integers first_entry, ffi::Result<Floats> scores, bool fill_outside) {
  ffi::ErrorOr<Problem> problem = inputs.problem();
  if (!problem) return problem.error();
  if (scores->element_count() != int64_t{problem->entries} * problem->rows * problem->columns) {
    return ffi::Error::InvalidArgument("the indexer gives scores[B, T, N]");
  }
  problem->first_entry = data_or_null(first_entry);
  const auto run = inputs.heads() == 64 ? store<64> : store<32>;
  return run(*problem, scores->typed_data(), fill_outside, count_multiprocessors(device), stream);
}

ffi::Error top_k_handler(cudaStream_t stream, int32_t device, const Inputs& inputs,
                         Integers offsets, Floats /*earlier_scores*/, Integers earlier_indices,
                         ffi::Result<Floats> scores, ffi::ResultBufferR3<ffi::S32> indices) {
  ffi::ErrorOr<Problem> problem = inputs.problem();
  if (!problem) return problem.error();
  const int64_t rows = problem->entries * problem->rows, k = indices->dimensions()[2];
  if (indices->element_count() != rows * k || !is_empty_or_holds(offsets, rows) ||
      (scores->element_count() && scores->element_count() != rows * k)) {
    return ffi::Error::InvalidArgument(
        "the indexer takes offsets[B, T] and gives indices[B, T, k] and scores like them");
  }
  const auto run = inputs.heads() == 64 ? select<64> : select<32>;
  return run(*problem, data_or_null(offsets), data_or_null(*scores), indices->typed_data(), k,
             earlier_indices.element_count(), count_multiprocessors(device), stream);
}

auto bind_inputs() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Ctx<ffi::DeviceOrdinal>()
      .Arg<ffi::AnyBuffer>()  // q
      .Arg<Floats>()          // q_scales
      .Arg<Floats>()          // weights
      .Arg<ffi::AnyBuffer>()  // keys
      .Arg<Floats>()          // key_scales
      .Arg<Integers>()        // page_table
      .Arg<Integers>()        // starts
      .Arg<Integers>();       // ends
}

// Gathers the operands that `bind_inputs` binds into one `Inputs`.
template <auto handler>
constexpr auto with_inputs = [](cudaStream_t stream, int32_t device, auto q, auto q_scales,
                                auto weights, auto keys, auto key_scales, auto page_table,
                                auto starts, auto ends, auto... rest) -> ffi::Error {
  return handler(stream, device, {q, q_scales, weights, keys, key_scales, page_table, starts, ends},
                 rest...);
};

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaIndexerScoresV1, with_inputs<scores_handler>,
                              bind_inputs()
                                  .Arg<Integers>()  // first_entry
                                  .Ret<Floats>()    // scores
                                  .Attr<bool>("fill_outside"),
                              {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxDsaIndexerTopKV1, with_inputs<top_k_handler>,
                              bind_inputs()
                                  .Arg<Integers>()                  // offsets
                                  .Arg<Floats>()                    // earlier scores, aliased
                                  .Arg<Integers>()                  // earlier indices, aliased
                                  .Ret<Floats>()                    // scores
                                  .Ret<ffi::BufferR3<ffi::S32>>(),  // indices
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jax_dsa::sm90::indexer_prefill
