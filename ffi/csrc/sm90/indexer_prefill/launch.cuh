// Chooses the kernels for a call, and launches them.

#pragma once

#include "sm90/indexer_prefill/fp4_keys.cuh"
#include "sm90/indexer_prefill/kernel.cuh"
#include "sm90/indexer_prefill/store_epilogue.cuh"
#include "sm90/indexer_prefill/union_plan.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kLargestK = 2048;

// A task has as many queries as fill a WGMMA with their heads, or as have room for their lists.
template <int kHeads>
constexpr int kTaskQueries = kHeads == 64 ? 4 : 8;

template <int kHeads>
using LongestList =
    std::conditional_t<kHeads == 64, Shortlist<uint32_t, 3584>, Shortlist<uint16_t, 2816>>;

struct Call {
  Problem problem;  // The launch fills in its tensor map.
  const uint8_t* keys;
  int64_t key_rows;
  Selection selection;
  Candidates candidates;
  uint8_t* scratch;
  size_t scratch_bytes;
  int multiprocessors;
  cudaStream_t stream;

  template <typename T>
  cudaError_t take_scratch(T*& part, size_t count) {
    const size_t bytes = (count * sizeof(T) + 255) / 256 * 256;
    if (bytes > scratch_bytes) return cudaErrorInvalidValue;
    part = reinterpret_cast<T*>(scratch);
    scratch += bytes, scratch_bytes -= bytes;
    return cudaSuccess;
  }
};

template <int kHeads, typename Epilogue>
cudaError_t launch_on_tiles(Call call, const Epilogue& epilogue) {
  JAX_DSA_TRY(make_tensor_map(call.problem.keys, call.keys, call.key_rows, kTileKeys));
  const auto run = call.problem.page_table ? launch<kHeads, Layout::kPages, Epilogue>
                                           : launch<kHeads, Layout::kDense, Epilogue>;
  return run(call.problem, epilogue, call.multiprocessors, call.stream);
}

template <int kHeads>
cudaError_t store(Call call, float* scores, bool fill_outside) {
  // Shorter spans until the blocks get even shares, but a task's start must stay cheap beside it.
  Problem& problem = call.problem;
  const auto tasks = [&] { return count_tasks<kTaskQueries<kHeads>>(problem); };
  while (tasks() < 3 * call.multiprocessors &&
         problem.span > (tasks() < call.multiprocessors / 2 ? 256 : 4096)) {
    problem.span = (problem.span / kStepKeys + 1) / 2 * kStepKeys;
  }
  return launch_on_tiles<kHeads>(call, StoreEpilogue<kTaskQueries<kHeads>>{scores, fill_outside});
}

template <int kHeads, typename Epilogue>
cudaError_t launch_on_unions(Call call, const Epilogue& epilogue, int masked_walk) {
  Problem& problem = call.problem;
  UnionPlan plan = {call.candidates, masked_walk};
  const int64_t tasks = count_tasks<Epilogue::kQueries>(problem);
  const int64_t most =
      std::min<int64_t>(int64_t{Epilogue::kQueries} * call.candidates.keys(), problem.columns) /
      kRunKeys;
  plan.width = (most + kStepRuns - 1) / kStepRuns * kStepRuns;
  JAX_DSA_TRY(call.take_scratch(plan.runs, tasks * plan.width));
  JAX_DSA_TRY(call.take_scratch(plan.starts, problem.entries * problem.rows));
  JAX_DSA_TRY(call.take_scratch(plan.ends, problem.entries * problem.rows));
  plan_kernel<Epilogue::kQueries><<<tasks, kPlanThreads, 0, call.stream>>>(problem, plan);
  JAX_DSA_TRY(cudaGetLastError());

  problem.runs = plan.runs, problem.starts = plan.starts, problem.ends = plan.ends;
  problem.span = problem.columns = plan.width * kRunKeys;
  JAX_DSA_TRY(make_tensor_map(problem.keys, call.keys, call.key_rows, kRunKeys));
  return launch<kHeads, Layout::kRuns>(problem, epilogue, call.multiprocessors, call.stream);
}

// A step over runs costs 18% more than one over tiles, and a masked step 5%. So masks win where the
// union is nearly the whole walk, as it is if each query has two thirds of it. With 16 heads,
// selection bounds the kernel, and half is enough.
template <int kHeads>
int longest_masked_walk(const Call& call) {
  if (call.problem.page_table && 1 << call.problem.page_bits < kTileKeys) return 0;
  return std::min<int64_t>(int64_t{call.candidates.keys()} / 2 * (kHeads == 16 ? 4 : 3),
                           CandidateMask::kLongestWalk);
}

template <int kHeads, typename List>
cudaError_t select_with(Call call) {
  if (call.problem.columns > List::kLongestWalk) return cudaErrorInvalidValue;
  const TopKEpilogue<kTaskQueries<kHeads>, List> epilogue = {call.selection};
  if (!call.candidates.blocks) return launch_on_tiles<kHeads>(call, epilogue);
  if constexpr (kHeads == 64) {  // The union of only four queries is smaller.
    return launch_on_unions<kHeads>(call, epilogue, 0);
  } else {
    const int masked_walk = longest_masked_walk<kHeads>(call);
    if (call.problem.span > masked_walk)
      JAX_DSA_TRY(launch_on_unions<kHeads>(call, epilogue, masked_walk));
    if (masked_walk == 0) return cudaSuccess;
    call.problem.longest_walk = masked_walk;
    using Masking = TopKEpilogue<kTaskQueries<kHeads>, List, true>;
    return launch_on_tiles<kHeads>(call, Masking{call.selection, call.candidates});
  }
}

template <int kHeads>
cudaError_t select_from_fp8(const Call& call) {
  // Longer lists need room less often, but leave less for the ring.
  if constexpr (kHeads == 32) {
    if (call.selection.k <= 768) return select_with<kHeads, Shortlist<uint32_t, 1792>>(call);
  }
  return select_with<kHeads, LongestList<kHeads>>(call);
}

inline decode::Problem for_decode_scorer(const Call& call) {
  const Problem& from = call.problem;
  const int block_keys = call.candidates.block_runs * kRunKeys;
  decode::Problem problem = {{from.q, from.q_scales, from.is_q_fp4},
                             {call.keys, reinterpret_cast<const uint32_t*>(from.key_scales), true},
                             from.weights,
                             decode::WeightType::kFloat32,
                             from.starts,
                             from.ends,
                             from.page_table,
                             call.candidates.blocks,
                             from.first_entry};
  problem.entries = from.entries, problem.queries = from.rows, problem.heads = from.heads;
  problem.positions = from.columns;
  problem.columns = problem.blocks ? call.candidates.keys() : from.columns;
  problem.pages = from.pages, problem.page_bits = from.page_bits;
  problem.block_bits = problem.blocks ? __builtin_ctz(block_keys) : 0;
  problem.run_bits =
      __builtin_ctz(kTileKeys | 1 << from.page_bits | (problem.blocks ? block_keys : 0));
  return problem;
}

template <int kHeads, typename Step>
cudaError_t select_from_fp4(Call call, cudaError_t (*from_fp8)(const Call&)) {
  const decode::Problem stored = for_decode_scorer(call);
  const int rows = stored.entries * stored.queries;
  call.key_rows = int64_t{stored.entries} * stored.positions;
  uint4* values;
  float* scales;
  JAX_DSA_TRY(call.take_scratch(values, call.key_rows * kChannels / sizeof(uint4)));
  JAX_DSA_TRY(call.take_scratch(scales, call.key_rows));
  JAX_DSA_TRY(call.take_scratch(call.selection.has_nan, rows));
  const int shares = std::min((8 * call.multiprocessors - 1) / stored.entries,
                              (stored.positions - 1) / kUnpackKeys) +
                     1;
  unpack_kernel<<<dim3(stored.entries, shares), kUnpackThreads, 0, call.stream>>>(stored, values,
                                                                                  scales);
  JAX_DSA_TRY(cudaGetLastError());

  call.keys = reinterpret_cast<uint8_t*>(values), call.problem.key_scales = scales;
  call.problem.page_table = call.problem.first_entry = nullptr;
  JAX_DSA_TRY(from_fp8(call));

  using Scorer = decode::Scorer<std::max(kHeads, 32), true>;
  constexpr int kBytes = sizeof(ExactShared<Scorer>);
  const auto kernel = exact_kernel<Scorer, Step>;
  JAX_DSA_TRY(allow_shared_bytes(kernel, kBytes));
  kernel<<<std::min(rows, 2 * call.multiprocessors), decode::kBlockThreads, kBytes, call.stream>>>(
      stored, call.selection);
  return cudaGetLastError();
}

template <int kHeads>
cudaError_t select(const Call& call) {
  return call.problem.is_interleaved
             ? select_from_fp4<kHeads, StepScores>(call, select_from_fp8<kHeads>)
             : select_from_fp8<kHeads>(call);
}

}  // namespace jax_dsa::sm90::indexer_prefill
