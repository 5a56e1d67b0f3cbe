// The top-k's epilogue: turns the columns that it chose into positions, and keeps absent keys out.
//
// An absent key scores -inf, so it is chosen only if fewer than k keys score more. The block that
// finds one walks its row again, and takes the keys that score more and then the first keys that
// are present.

#pragma once

#include <cmath>

#include "common/warp.cuh"
#include "sm90/indexer_decode/problem.cuh"

namespace jax_dsa::sm90::indexer_decode {

// The top-k's results, which are changed in place. It has added the offsets to the columns.
struct TopKResults {
  const int32_t* offsets;  // Null when absent, like `values`.
  float* values;
  int32_t* indices;
  int k;
  bool by_score;
};

// How many threads before this one have `is_set`. All of them are added to `total`.
__device__ inline int count_before(bool is_set, int& total) {
  __shared__ int warp_counts[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t votes = __ballot_sync(kAllLanes, is_set);
  if (lane == 0) warp_counts[warp] = __popc(votes);
  __syncthreads();
  const int before = __reduce_add_sync(kAllLanes, lane < warp ? warp_counts[lane] : 0);
  total += __syncthreads_count(is_set);
  return before + __popc(votes & (1u << lane) - 1);
}

struct TopKEpilogue {
  static constexpr bool kStartsEarly = true;
  Problem problem;
  TopKResults results;

  __device__ bool is_needed(bool may_have_lowest) const {
    if (problem.blocks || !problem.page_table || !may_have_lowest) return problem.blocks;
    const int row = blockIdx.x, bits = problem.page_bits;
    const Window window = column_window(problem, row);
    if (window.is_empty()) return false;
    const KeyFinder finder(problem, row / problem.queries, row, window);
    bool misses_a_page = false;
#pragma unroll 4
    for (int page = (window.start >> bits) + threadIdx.x; page <= window.end - 1 >> bits;
         page += blockDim.x) {
      misses_a_page |= finder.slot(page << bits) < 0;
    }
    return __syncthreads_or(misses_a_page);
  }

  __device__ void operator()() const;
};

__device__ inline void TopKEpilogue::operator()() const {
  const int row = blockIdx.x;
  const Window window = column_window(problem, row);
  if (window.is_empty()) return;
  const KeyFinder finder(problem, row / problem.queries, row, window);
  const uint32_t offset = results.offsets ? results.offsets[row] : 0;
  const volatile float* scores = problem.scores + int64_t{row} * problem.columns;
  int32_t* indices = results.indices + int64_t{row} * results.k;
  const auto put = [&](int place, int index, float value) {
    indices[place] = index;
    if (results.values) results.values[int64_t{row} * results.k + place] = value;
  };
  const int chosen = min(results.k, window.end - window.start);
  int above = 0;
  bool has_absent = false;
  for (int first = 0; first < chosen; first += blockDim.x) {
    const int place = first + threadIdx.x;
    bool is_above = false;
    if (place < chosen) {
      const int column = indices[place] - offset, position = finder.position(column);
      is_above = scores[column] != -INFINITY;
      has_absent |= !is_above && finder.slot(position) < 0;
      indices[place] = position + offset;
    }
    above += __syncthreads_count(is_above);
  }
  if (above == chosen || !__syncthreads_or(has_absent)) return;

  // In best-first order, the keys above -inf keep their places.
  int lowest = 0, placed = results.by_score ? above : 0;
  for (int first = window.start; first < window.end; first += blockDim.x) {
    const int column = first + threadIdx.x, position = finder.position(column);
    const bool is_present = finder.slot(position) >= 0;
    const float score = is_present ? scores[column] : 0;
    const int room = results.k - above - lowest, next = placed;
    const bool is_lowest = score == -INFINITY, has_room = count_before(is_lowest, lowest) < room;
    const bool is_kept = is_lowest ? has_room : is_present && !results.by_score;
    const int place = next + count_before(is_kept, placed);
    if (is_kept) put(place, position + offset, score);
  }
  for (int place = placed + threadIdx.x; place < chosen; place += blockDim.x) {
    put(place, -1, -INFINITY);
  }
}

}  // namespace jax_dsa::sm90::indexer_decode
