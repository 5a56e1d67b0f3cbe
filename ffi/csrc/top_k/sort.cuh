// Puts the winners best first.

#pragma once

#include "top_k/block.cuh"

namespace jax_dsa::top_k {

// A stable sort by one byte of the key at a time, so ties stay in order of position. Each warp has
// a stretch of the winners, and a 16-bit counter for each value of the byte.
template <typename Block>
__device__ void radix_sort(Block& block, uint32_t count, Range keys) {
  Candidate *from = block.shared.winners, *to = block.shared.spare;
  uint16_t* const counters = reinterpret_cast<uint16_t*>(block.shared.histogram) + block.warp;
  const uint32_t stretch = (count + Block::kThreads - 1) / Block::kThreads * 32;
  for (uint32_t shift = 0; shift < 32 && (keys.high - keys.low) >> shift; shift += 8) {
    const auto deal = [&](bool is_placing) {
      __syncthreads();
#pragma unroll 1
      for (uint32_t i = block.warp * stretch + block.lane, n = 0; n < stretch; i += 32, n += 32) {
        const Candidate own = from[min(i, count - 1)];
        const uint32_t digit = (keys.high - own.key) >> shift & 255;
        const uint32_t alike = __match_any_sync(kAllLanes, i < count ? digit : 256);
        const uint32_t slot =
            counters[digit * Block::kWarps] + __popc(alike << 31 - block.lane) - 1;
        __syncwarp();
        if (i < count && alike >> block.lane == 1) counters[digit * Block::kWarps] = slot + 1;
        if (i < count && is_placing) to[slot] = own;
        __syncwarp();
      }
      __syncthreads();
    };
    block.own_bins() = {};
    deal(false);
    const uint4 pairs = block.own_bins();
    uint32_t start = block.sum((pairs.x + pairs.y + pairs.z + pairs.w) * 0x10001u >> 16).before;
    block.own_bins() = map(pairs, [&](uint32_t pair) {
      const uint32_t starts = start * 0x10001u + (pair << 16);
      start += pair * 0x10001u >> 16;
      return starts;
    });
    deal(true);
    Candidate* const sorted = to;
    to = from;
    from = sorted;
  }
#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads)
    block.shared.winners[i] = from[i];
}

// Deals the first `count` winners into bins by key, then ranks each among the few in its bin.
template <typename Block>
__device__ void sort_winners(Block& block, uint32_t count) {
  constexpr uint32_t kCrowded = 128;  // From here on, the radix sort is faster.
  auto& shared = block.shared;
  Range keys = {0xFFFFFFFFu, 0};
#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
    keys = {min(keys.low, shared.winners[i].key), max(keys.high, shared.winners[i].key)};
  }
  keys = block.min_max(keys);
  const WideningBins<Block::kBins> bins = {keys.high};
#pragma unroll 1
  for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
    atomicAdd(&shared.histogram[bins.of(shared.winners[i].key)], 1);
  }
  __syncthreads();

  const uint4 own = block.own_bins();
  const uint32_t start = block.sum(own.x + own.y + own.z + own.w).before;
  block.own_bins() = {start, start + own.x, start + own.x + own.y, start + own.x + own.y + own.z};
  if (__syncthreads_or(max_of(own) > kCrowded)) return radix_sort(block, count, keys);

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

}  // namespace jax_dsa::top_k
