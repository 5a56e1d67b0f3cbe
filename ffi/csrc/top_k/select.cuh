// The exact selection: the k best of a block's candidates, which are in order of position.

#pragma once

#include "top_k/block.cuh"
#include "top_k/sample.cuh"

namespace jax_dsa::top_k {

// The winners are the candidates above `key`, and the first `ties` of those that have it.
struct LastWinner {
  uint32_t key, ties;
};

constexpr uint32_t kAllTies = 0x7FFF;

// `for_each_group(visit)` calls `visit` on each of the thread's groups of four keys.
template <typename Groups, typename Visit>
__device__ void for_each_key(Groups for_each_group, Visit visit) {
  for_each_group([&](uint4 keys) { for_each(keys, visit); });
}

template <typename Block, typename Groups>
__device__ Range occupied_range(Block& block, Groups for_each_group, Range range) {
  Range seen = {0xFFFFFFFFu, 0};
  for_each_key(for_each_group, [&](uint32_t key) {
    if (range.holds(key)) seen = {min(seen.low, key), max(seen.high, key)};
  });
  return block.min_max(seen);
}

// Every warp ranks the few keys that are left, one in each lane.
template <typename Block, typename Groups>
__device__ LastWinner among_finalists(Block& block, Groups for_each_group, Range range,
                                      uint32_t count, uint32_t rank) {
  auto& shared = block.shared;
  for_each_group([&](uint4 keys) {
    if (!(range.holds(keys.x) | range.holds(keys.y) | range.holds(keys.z) | range.holds(keys.w)))
      return;
    for_each(keys, [&](uint32_t key) {
      if (range.holds(key)) shared.finalists[atomicInc(&shared.finalist_count, 32)] = key;
    });
  });
  __syncthreads();
  const uint32_t own = shared.finalists[block.lane];
  uint32_t better = 0;
#pragma unroll 1
  for (uint32_t i = 0; i < (count + 7) / 8 * 2; i += 2) {
    for_each(group(shared.finalists, i), [&](uint32_t key) { better += key > own; });
    for_each(group(shared.finalists, i + 1), [&](uint32_t key) { better += key > own; });
  }
  return {__reduce_min_sync(kAllLanes, better < rank ? own : 0xFFFFFFFFu),
          rank - __reduce_max_sync(kAllLanes, better < rank ? better : 0)};
}

// Narrows the range of keys that holds the k-th best, by one histogram a round.
template <typename Block, typename Groups>
__device__ LastWinner find_last_winner(Block& block, Groups for_each_group, uint32_t k, Cut cut) {
  if (block.thread < 32) block.shared.finalists[block.thread] = kNoKey;
  if (block.thread == 0) block.shared.finalist_count = 0;
  Range range = {cut.key, 0xFFFFFFFFu};
  uint32_t rank = k, top = cut.best;  // The first bin also takes the keys above `top`.
  if (top <= range.low) range = occupied_range(block, for_each_group, range), top = range.high;
  while (range.low != range.high) {
    const uint32_t span = top - range.low, shift = 32 - __clz(span / Block::kBins);
    for_each_key(for_each_group, [&](uint32_t key) {
      const uint32_t bin = (top - min(key, top)) >> shift;
      atomicAdd(&block.shared.histogram[range.holds(key) ? bin : Block::kBins], 1);
    });
    const auto [low, high, rank_inside, count] = block.find_bin(rank, [&](Bin bin) {
      return uint4{top - min(((bin.index + 1) << shift) - 1, span),
                   bin.index ? top - (bin.index << shift) : range.high, rank - bin.before,
                   bin.count};
    });
    range = {low, high};
    rank = rank_inside;
    if (count == rank) return {low, kAllTies};
    if (low == high) break;
    if (count <= 32) return among_finalists(block, for_each_group, range, count, rank);
    range = occupied_range(block, for_each_group, range), top = range.high;
  }
  return {range.low, rank};
}

template <typename Block>
class Selection {
  Block& block;
  uint32_t first, last;  // Each thread owns a stretch of the groups of candidates.

 public:
  __device__ Selection(Block& block, uint32_t groups) : block(block) {
    const uint32_t share = (groups + Block::kThreads - 1) / Block::kThreads;
    first = block.thread * share;
    last = min(first + share, groups);
  }

  __device__ LastWinner last_winner(uint32_t k, Cut cut) {
    const auto groups = [&](auto visit) {
      for_each_group([&](uint4 keys, uint32_t) { visit(keys); });
    };
    return find_last_winner(block, groups, k, cut);
  }

  // Writes the winners in order of position.
  __device__ void collect(LastWinner threshold) {
    const Sum counts = count(threshold.key);
    int32_t ties_left = threshold.ties - counts.before / kTie;
    Candidate* next =
        block.shared.winners + counts.before % kTie + min(counts.before / kTie, threshold.ties);
    for_each_candidate([&](Candidate candidate) {
      const bool wins = candidate.key >= threshold.key + (ties_left <= 0);
      ties_left -= candidate.key == threshold.key;
      if (wins) *next++ = candidate;
    });
    __syncthreads();
  }

 private:
  static constexpr uint32_t kTie = 1 << 16;

  template <typename Visit>
  __device__ void for_each_group(Visit visit) const {
#pragma unroll 1
    for (uint32_t i = first; i < last; ++i) visit(group(block.shared.candidates.keys, i), i);
  }

  template <typename Visit>
  __device__ void for_each_key(Visit visit) const {
    for_each_group([&](uint4 keys, uint32_t) { for_each(keys, visit); });
  }

  template <typename Visit>
  __device__ void for_each_candidate(Visit visit) const {
    for_each_group([&](uint4 keys, uint32_t i) {
      const uint4 at = group(block.shared.candidates.positions, i);
      visit({keys.x, at.x}), visit({keys.y, at.y}), visit({keys.z, at.z}), visit({keys.w, at.w});
    });
  }

  // Counts 1 for each better key and kTie for each equal one.
  __device__ Sum count(uint32_t threshold) {
    uint32_t counts = 0;
    for_each_key([&](uint32_t key) {
      asm("{ .reg .pred p, q; setp.gt.u32 p, %1, %2; setp.eq.u32 q, %1, %2;"
          "  @p add.u32 %0, %0, 1; @q add.u32 %0, %0, %3; }"
          : "+r"(counts)
          : "r"(key), "r"(threshold), "n"(kTie));
    });
    return block.sum(counts);
  }
};

// Makes room in a full list by keeping its k best. Later positions must then beat them outright.
template <typename Block>
__device__ Cut shrink(Block& block, uint32_t groups, uint32_t k, Cut cut) {
  Selection<Block> selection(block, groups);
  const LastWinner threshold = selection.last_winner(k, cut);
  selection.collect(threshold);
#pragma unroll 1
  for (uint32_t i = block.thread; i < k; i += Block::kThreads) {
    const Candidate winner = block.shared.winners[i];
    block.shared.candidates.keys[i] = winner.key;
    block.shared.candidates.positions[i] = winner.position;
  }
  block.close_list(k);
  return {threshold.key, 0, cut.best};
}

}  // namespace jax_dsa::top_k
