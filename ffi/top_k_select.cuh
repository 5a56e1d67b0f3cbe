// The exact selection: the k best of a block's candidates, which are in order of position.
#pragma once

#include "top_k_block.cuh"
#include "top_k_sample.cuh"

namespace jax_dsa {

// The worst winner's key, and how many candidates with that key win.
struct LastWinner {
  uint32_t key, ties;
};

template <typename Block>
class Selection {
  Block& block;
  const Candidate* own;  // Each thread owns a stretch of the candidates.
  uint32_t own_count;

 public:
  __device__ Selection(Block& block, uint32_t count) : block(block) {
    const uint32_t share = (count + Block::kThreads - 1) / Block::kThreads | 1;  // Odd: no conflicts.
    const uint32_t first = min(block.thread * share, count);
    own = block.shared.candidates + first;
    own_count = min(share, count - first);
  }

  // Narrows the range of keys that holds the k-th best, by one histogram a round.
  __device__ LastWinner find_last_winner(uint32_t k, Cut cut) {
    if (block.thread == 0) block.shared.finalist_count = 0;
    Range range = {cut.key, 0xFFFFFFFFu};
    uint32_t rank = k, top = cut.best;  // The first bin also takes the keys above `top`.
    for (bool is_guessed = top > range.low;; is_guessed = false) {
      if (!is_guessed) {
        range = occupied(range);
        if (range.low == range.high) return {range.low, rank};
        top = range.high;
      }
      const uint32_t span = top - range.low;
      const uint32_t shift = 32 - __clz(span / Block::kBins);
      for_each_key([&](uint32_t key) {
        if (range.holds(key)) atomicAdd(&block.shared.histogram[(top - min(key, top)) >> shift], 1);
      });
      const Bin bin = block.find_bin(rank);
      rank -= bin.before;
      range = {top - min(((bin.index + 1) << shift) - 1, span),
               bin.index ? top - (bin.index << shift) : range.high};
      if (range.low == range.high) return {range.low, rank};
      if (bin.count <= 32) return among_finalists(range, bin.count, rank);
    }
  }

  // Writes the winners in order of position, or with those that tie for last place at the end.
  __device__ void collect(uint32_t k, LastWinner last, bool ties_last) {
    uint32_t counts = 0;  // Better keys in the low half, ties in the high half.
    for_each_key([&](uint32_t key) { counts += (key > last.key) + (key == last.key ? 1 << 16 : 0); });
    const uint32_t before = block.sum(counts).before;
    uint32_t better = before & 0xFFFF, ties = min(before >> 16, last.ties);
#pragma unroll 1
    for (uint32_t i = 0; i < own_count; ++i) {
      const Candidate candidate = own[i];
      const bool is_better = candidate.key > last.key;
      const bool is_tie = candidate.key == last.key && ties < last.ties;
      const uint32_t slot = !ties_last ? better + ties : is_tie ? k - last.ties + ties : better;
      if (is_better || is_tie) block.shared.winners[slot] = candidate;
      better += is_better;
      ties += is_tie;
    }
    __syncthreads();
  }

 private:
  template <typename Visit>
  __device__ void for_each_key(Visit visit) const {
#pragma unroll 1
    for (uint32_t i = 0; i < own_count; i += 3) {
      const uint32_t keys[] = {own[i].key, own[i + 1].key, own[i + 2].key};
      visit(keys[0]);
      if (i + 1 < own_count) visit(keys[1]);
      if (i + 2 < own_count) visit(keys[2]);
    }
  }

  __device__ Range occupied(Range range) {
    Range seen = {0xFFFFFFFFu, 0};
    for_each_key([&](uint32_t key) {
      if (range.holds(key)) seen = {min(seen.low, key), max(seen.high, key)};
    });
    return block.hull(seen);
  }

  // Every warp ranks the few keys that are left, one in each lane.
  __device__ LastWinner among_finalists(Range range, uint32_t count, uint32_t rank) {
    auto& shared = block.shared;
    for_each_key([&](uint32_t key) {
      if (range.holds(key)) shared.finalists[atomicInc(&shared.finalist_count, 32)] = key;
    });
    __syncthreads();
    const uint32_t key = shared.finalists[min(block.lane, count - 1)];
    uint32_t better = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < count; ++i) better += shared.finalists[i] > key;
    return {__reduce_min_sync(kAllLanes, better < rank ? key : 0xFFFFFFFFu),
            rank - __reduce_max_sync(kAllLanes, better < rank ? better : 0)};
  }
};

// Makes room in a full list by keeping its k best. Later positions must then beat them outright.
template <typename Block>
__device__ Cut shrink(Block& block, uint32_t count, uint32_t k, Cut cut) {
  Selection<Block> selection(block, count);
  const LastWinner last = selection.find_last_winner(k, cut);
  selection.collect(k, last, false);
#pragma unroll 1
  for (uint32_t i = block.thread; i < k; i += Block::kThreads) {
    block.shared.candidates[i] = block.shared.winners[i];
  }
  __syncthreads();
  return {last.key, 0, cut.best};
}

}  // namespace jax_dsa
