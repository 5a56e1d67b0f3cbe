// What a top-k kernel is asked for, and how a block finds its row's window.

#pragma once

#include <cstdint>

#include "common/dependent_launch.cuh"
#include "top_k/window.cuh"

namespace jax_dsa::top_k {

struct Problem {
  const void* scores;
  const int32_t *starts, *ends;  // Null when absent, like `offsets` and `values`.
  const void* offsets;
  void *values, *indices;
  int64_t rows;
  int32_t columns;
  uint32_t k;
  bool by_score, has_wide_indices;
  const int32_t* labels;  // If not null, the index to report for each score, or -1.
};

struct Schedule {
  uint32_t cluster_size;  // The grid is rows x cluster_size x splits.
  uint32_t splits;        // Each split of a window gets a row of results.
  bool is_guarded;        // The array's first or last 16-byte vector is not whole.
};

// Whole vectors, and no fewer than k scores, so that unused slots come only after all the real
// ones.
inline __host__ __device__ uint32_t split_length(uint32_t length, uint32_t splits, uint32_t k) {
  const uint32_t fair = (length + splits - 1) / splits;
  return ((fair > k ? fair : k) + 7) / 8 * 8;
}

// Keeps the compiler from starting any work on `x` before the loads above it are under way.
inline __device__ uint32_t after_loads(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

struct Span {
  uint32_t start, length;
};

inline __device__ Span clipped_window(const Problem& problem) {
  const int32_t given_start = problem.starts ? problem.starts[blockIdx.x] : 0;
  const int32_t given_end = problem.ends ? problem.ends[blockIdx.x] : problem.columns;
  const int32_t end = max(min(given_end, problem.columns), 0);
  const uint32_t start = max(min(given_start, end), 0);
  return {start, end - start};
}

template <typename Score>
__device__ Window<Score> open_window(const Problem& problem, Span span) {
  const auto* scores = static_cast<const typename Score::Bits*>(problem.scores);
  return {scores + uint64_t{blockIdx.x} * uint32_t(problem.columns) + span.start, span.length};
}

// The top-k is a programmatic dependent launch, and lets the next kernel be one too.
inline __device__ void wait_for_inputs() {
  wait_for_previous_kernel();
  allow_dependent_launch();
}

// Returns the row's window, or this block's split of it, once its scores are safe to read.
template <typename Epilogue>
__device__ Span wait_for_window(const Problem& problem, const Schedule& schedule) {
  if (!Epilogue::kStartsEarly) wait_for_inputs();
  Span span = clipped_window(problem);
  if (Epilogue::kStartsEarly) {
    span = {after_loads(span.start), after_loads(span.length)};
    wait_for_inputs();
  }
  if (__builtin_expect(schedule.splits == 1, true)) return span;
  const uint32_t length = split_length(span.length, schedule.splits, problem.k);
  const uint32_t skipped = min(blockIdx.z * length, span.length);
  return {span.start + skipped, min(length, span.length - skipped)};
}

inline __device__ int64_t result_row() { return blockIdx.x * gridDim.z + blockIdx.z; }

}  // namespace jax_dsa::top_k
