// FP4 keys take two kernels besides the main one. The first unpacks them to dense FP8, which all
// the tasks share. A key that this copy cannot stand for gets a scale of NaN, as does such a query,
// so a row that meets one has a NaN among its winners. The last kernel selects for those rows
// again, with the decode scorer.

#pragma once

#include "sm90/indexer_decode/scorer.cuh"
#include "sm90/indexer_prefill/top_k_epilogue.cuh"

namespace jax_dsa::sm90::indexer_prefill {

namespace decode = indexer_decode;

constexpr int kUnpackThreads = 256, kUnpackKeys = kUnpackThreads / 4;

// The grid is entries x shares. Keys before or after all of an entry's windows are left undefined.
__global__ void __launch_bounds__(kUnpackThreads)
    unpack_kernel(const __grid_constant__ decode::Problem problem, uint4* values, float* scales) {
  __shared__ Window warp_windows[kUnpackThreads / 32];
  const int entry = blockIdx.x, lane = threadIdx.x % 32, block = lane % 4;
  const auto cover = [](Window own) {
    return Window{__reduce_min_sync(kAllLanes, own.start), __reduce_max_sync(kAllLanes, own.end)};
  };
  Window seen = {problem.positions, 0};
#pragma unroll 8
  for (int query = threadIdx.x; query < problem.queries; query += kUnpackThreads) {
    const int row = entry * problem.queries + query;
    const auto [start, end] = decode::clipped(problem.starts, problem.ends, row, problem.positions);
    if (start < end) seen = {min(seen.start, start), max(seen.end, end)};
  }
  if (seen = cover(seen); lane == 0) warp_windows[threadIdx.x / 32] = seen;
  __syncthreads();
  seen = cover(warp_windows[lane % (kUnpackThreads / 32)]);

  const decode::KeyFinder finder(problem, entry, entry * problem.queries, {});
  for (int first = seen.start + blockIdx.y * kUnpackKeys; first < seen.end;
       first += gridDim.y * kUnpackKeys) {
    const int position = first + threadIdx.x / 4;
    const int slot = finder.slot(position < seen.end ? position : -1);
    const int64_t from = max(slot, 0), to = int64_t{entry} * problem.positions + position;
    const uint32_t scale = problem.keys.scales[from];
    const VectorScale whole(scale);
    uint32_t words[8];
    unpack_to_fp8(reinterpret_cast<const uint4*>(problem.keys.values)[4 * from + block],
                  whole.largest - byte_of(scale, block), words);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      uint32_t piece[] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      transpose_lanes<1>(piece, lane);
      if (slot >= 0) values[8 * to + i + block] = {piece[0], piece[1], piece[2], piece[3]};
    }
    if (position >= seen.end || block) continue;
    scales[to] = slot < 0 || whole.misfits_key() ? NAN : whole.of_vector();
  }
}

constexpr int kJobTiles = 32;

__device__ inline Window walk_of(const decode::Bundle& row) {
  return Window{row.columns.start, row.columns.end}.whole_steps();
}

// This block's rows that have a NaN, in jobs that go from the newest keys to the oldest.
struct RowsWithNan {
  const decode::Problem& problem;
  const bool* has_nan;

  template <typename Visit>
  __device__ void for_each_job(Visit visit) const {
    const int rows = problem.entries * problem.queries;
    for (int first = blockIdx.x; first < rows; first += 32 * gridDim.x) {
      const int own = first + threadIdx.x % 32 * gridDim.x;
      for (uint32_t left = __ballot_sync(kAllLanes, own < rows && has_nan[own]); left;
           left &= left - 1) {
        const int number = first + (__ffs(left) - 1) * gridDim.x;
        const decode::Bundle row = {number / problem.queries, number, 1,
                                    decode::column_window(problem, number)};
        const int start = walk_of(row).start / kTileKeys;
        for (int end = walk_of(row).end / kTileKeys; end > start; end -= kJobTiles) {
          visit(decode::Job{row, max(end - kJobTiles, start), end});
        }
      }
    }
  }
};

template <typename Scorer>
struct ExactShared {
  using List = Shortlist<uint32_t, 3072>;

  typename Scorer::Shared scorer;
  typename Scorer::QueryTile query;
  float scores[kJobTiles * kTileKeys];
  List::Shared list;
};

// The first warp also selects. The others wait for it once they have loaded the next job's query.
// A `Step` holds a step's scores, and knows whether keys or blocks are selected from them.
template <typename Scorer, typename Step>
__global__ void __launch_bounds__(decode::kBlockThreads)
    exact_kernel(const __grid_constant__ decode::Problem problem, Selection selection) {
  using Shared = ExactShared<Scorer>;
  Shared& shared = block_memory<Shared>();
  if (warpgroup() == 1) {
    return shared.scorer.pipeline.produce(problem, RowsWithNan{problem, selection.has_nan}, false);
  }
  selection.has_nan = nullptr;
  typename Shared::List list(shared.list);
  Scorer scorer(problem, shared.scorer);
  scorer.for_each_job([&](const decode::Job& job) {
    const auto [row, first_tile, end_tile] = job;
    const int first = first_tile * kTileKeys;
    scorer.score(job, {shared.scores, first, INT32_MAX, __int_as_float(kNoScoreBits)});
    if (threadIdx.x >= 32) return;
    const Window walk = walk_of(row);
    for (int end = end_tile * kTileKeys; end > first; end -= kStepKeys) {
      const Step step(shared.scores + (end - kStepKeys - first));
      step.offer(list, walk.end - end, walk.end, {row.columns.start, row.columns.end});
      if (list.count() > list.kFull) list.make_room(selection.k);
    }
    if (first > walk.start) return;
    const decode::KeyFinder finder(problem, row.entry, row.first_row, row.columns);
    selection.write(list, row.first_row, walk.end / Step::kEntryKeys,
                    [&](int at) { return Step::kEntryKeys == 1 ? finder.position(at) : at; });
    list.clear();
  });
}

}  // namespace jax_dsa::sm90::indexer_prefill
