// Writes a block's winners to global memory, and the epilogue that may follow.

#pragma once

#include "top_k/block.cuh"
#include "top_k/problem.cuh"

namespace jax_dsa::top_k {

// Results go to `count` slots from `first`. The block has winners for the first `used` of them.
struct Slots {
  int64_t first;
  uint32_t used, count;
};

template <typename Index, typename Block>
__device__ void write_indices(Block& block, const Problem& problem, Slots slots,
                              uint32_t column_of_origin) {
  const Index offset = problem.offsets ? static_cast<const Index*>(problem.offsets)[blockIdx.x] : 0;
  Index* indices = static_cast<Index*>(problem.indices) + slots.first;
#pragma unroll 1
  for (uint32_t i = block.thread; i < slots.count; i += Block::kThreads) {
    int32_t column =
        i < slots.used ? int32_t(column_of_origin + block.shared.winners[i].position) : -1;
    if (problem.labels) column = problem.labels[int64_t{blockIdx.x} * problem.columns + column];
    indices[i] = column < 0 ? ~Index{0} : column + offset;
  }
}

template <typename Score, typename Block>
__device__ void write_values(Block& block, const Problem& problem, Slots slots,
                             const Window<Score>& window) {
  auto* values = static_cast<typename Score::Bits*>(problem.values) + slots.first;
#pragma unroll 1
  for (uint32_t i = block.thread; i < slots.count; i += Block::kThreads) {
    const Candidate winner = i < slots.used ? block.shared.winners[i] : Candidate{kLowestKey};
    values[i] =
        Score::is_ambiguous(winner.key) ? window.bits_at(winner.position) : Score::bits(winner.key);
  }
}

template <typename Score, typename Block>
__device__ void write_results(Block& block, const Problem& problem, Slots slots, Span span,
                              const Window<Score>& window) {
  if (problem.has_wide_indices) {
    write_indices<uint64_t>(block, problem, slots, span.start - window.begin);
  } else {
    write_indices<uint32_t>(block, problem, slots, span.start - window.begin);
  }
  if (problem.values) write_values(block, problem, slots, window);
}

// A kernel's epilogue may change a row's results once they are written. The whole block first calls
// `is_needed`, and tells it whether -inf may be among the winners. This one does nothing.
struct NoEpilogue {
  // Whether the previous kernel allows the dependent launch once all but the scores are ready.
  static constexpr bool kStartsEarly = false;
  __device__ bool is_needed(bool /*may_have_lowest*/) const { return false; }
  __device__ void operator()() const {}
};

}  // namespace jax_dsa::top_k
