// Puts the winners best first.
#pragma once

#include "top_k_block.cuh"

namespace jax_dsa {

// Merges runs of doubling width. Each entry finds its place by a search in the run beside its own.
template <typename Block>
__device__ void merge_sort(Block& block, uint32_t count) {
  Candidate *from = block.shared.winners, *to = block.shared.spare;
  for (uint32_t width = 1; width < count || from != block.shared.winners; width *= 2) {
#pragma unroll 1
    for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
      const Candidate own = from[i];
      const uint32_t beside = (i & ~(width - 1)) ^ width;
      uint32_t ahead = 0;
#pragma unroll 1
      for (uint32_t step = width; step; step /= 2) {
        const uint32_t probe = beside + ahead + step - 1;
        if (ahead < width && probe < count && beats(from[probe], own)) ahead += step;
      }
      to[(i & ~width) + ahead] = own;
    }
    __syncthreads();
    Candidate* const merged = to;
    to = from;
    from = merged;
  }
}

// Deals the first `count` winners into bins by key, then ranks each among the few in its bin.
template <typename Block>
__device__ void sort_winners(Block& block, uint32_t count) {
  constexpr uint32_t kCrowded = 160;  // From here on, merging is faster.
  auto& shared = block.shared;
  uint32_t best = 0;
#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
    best = max(best, shared.winners[i].key);
  }
  const WideningBins<Block::kBins> bins = {block.max(best)};
#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
    atomicAdd(&shared.histogram[bins.of(shared.winners[i].key)], 1);
  }
  __syncthreads();

  const uint4 own = block.own_bins();
  const uint32_t start = block.sum(own.x + own.y + own.z + own.w).before;
  block.own_bins() = {start, start + own.x, start + own.x + own.y,
                                   start + own.x + own.y + own.z};
  if (__syncthreads_or(max_of(own) > kCrowded)) {
    return merge_sort(block, count);
  }

#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
    const Candidate winner = shared.winners[i];
    shared.spare[atomicAdd(&shared.histogram[bins.of(winner.key)], 1)] = winner;
  }
  __syncthreads();

  // The histogram now holds the end of each bin.
#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
    const Candidate winner = shared.spare[i];
    const uint32_t bin = bins.of(winner.key), end = shared.histogram[bin];
    uint32_t slot = bin ? shared.histogram[bin - 1] : 0;
#pragma unroll 4
    for (uint32_t j = slot; j < end; ++j) slot += beats(shared.spare[j], winner);
    shared.winners[slot] = winner;
  }
  __syncthreads();
}

}  // namespace jax_dsa
