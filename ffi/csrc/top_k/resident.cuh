// Selects from a window that fits in the registers of a team of blocks.

#pragma once

#include "top_k/narrowing.cuh"

namespace jax_dsa::top_k {

// Sets of a thread's scores are masks.
template <typename Score, uint32_t kPerThread, typename Block, typename Team>
class ResidentRow {
  static constexpr uint32_t kVectors = kPerThread / Score::kPerVector;
  static constexpr uint32_t kStride = Block::kThreads * Score::kPerVector;

 public:
  static constexpr uint32_t kLength = kPerThread * Block::kThreads;

  bool may_have_lowest = false;  // Whether -inf may be among the winners of `select`.

  // Starts the loads.
  __device__ ResidentRow(Block& block, Team& team, const Window<Score>& window, bool is_guarded)
      : block(block), team(team), window(window), base(team.member * kLength) {
    // Every warp probes the same 32 scores, and so agrees on the bins without a barrier.
    probe = window.bits_at(window.begin + __umulhi(block.lane * 0x9E3779B9u, window.length()));
    if (__builtin_expect(is_guarded, false)) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; ++i) {
        if (!is_inside(i)) continue;
        Score::put(vectors[i / Score::kPerVector], i % Score::kPerVector,
                   window.bits_at(position(i)));
      }
      return;
    }
    const auto* own = reinterpret_cast<const uint4*>(window.origin + base) + block.thread;
    __builtin_assume(__isGlobal(own));
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (position(v * Score::kPerVector) < window.end) vectors[v] = own[v * Block::kThreads];
    }
  }

  // Writes the positions of this block's winners, in order. Each round narrows the contenders to
  // one bin, and nearly always the first leaves few enough to rank.
  __device__ OutputRange select(uint32_t k) {
    if (block.thread == 0) block.shared.finalist_count = 0;
    __syncthreads();
    uint32_t bins[kPerThread], winners = 0;
    bin_by_value(bins, k);
    for (uint32_t rank = k;;) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; ++i) {
        if (is_held(i)) atomicAdd(&block.shared.histogram[bins[i]], 1);
      }
      const Threshold threshold = team.find_threshold(rank, earlier_winners);
      // -inf lands in the last bin, or in the first if the steps overflow.
      may_have_lowest |= threshold.bin == Team::kBins - 1 || threshold.bin == 0;
      const uint32_t contenders = mask_of([&](uint32_t i) { return bins[i] == threshold.bin; });
      winners |= mask_of([&](uint32_t i) { return bins[i] < threshold.bin; });
      if (__builtin_expect(threshold.count <= Block::kMaxFinalists, true)) {
        publish(winners);
        mark_finalists(contenders, threshold);
        return collect(own_marks());
      }
      const Range keys = team.min_max(min_max_of(contenders));
      if (keys.low == keys.high) {
        const uint32_t ties = first_ties(contenders, threshold);
        publish(winners);
        return collect(ties | own_marks());
      }
      bin_by_key(bins, contenders, keys);
      rank = threshold.rank;
    }
  }

 private:
  __device__ uint32_t position(uint32_t i) const {
    const uint32_t vector = i / Score::kPerVector;
    return base + block.thread * Score::kPerVector + vector * kStride + i % Score::kPerVector;
  }

  // Whether any thread has a score there. Only long threads gain by asking.
  __device__ bool is_held(uint32_t i) const {
    return i < 16 || base + i / Score::kPerVector * kStride < window.end;
  }

  __device__ bool is_inside(uint32_t i) const {
    return position(i) - window.begin < window.length();
  }

  __device__ uint32_t bits(uint32_t i) const {
    return Score::get(vectors[i / Score::kPerVector], i % Score::kPerVector);
  }

  __device__ void bin_by_value(uint32_t (&bins)[kPerThread], uint32_t k) const {
    const ValueBins<Score, Team::kBins> steps(probe, window.length(), k);
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) bins[i] = steps.of(bits(i));
    if (window.begin > base || window.end < base + kLength) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; ++i) bins[i] = is_inside(i) ? bins[i] : Block::kBins;
    }
  }

  __device__ void bin_by_key(uint32_t (&bins)[kPerThread], uint32_t mask, Range keys) const {
    const KeyBins<Team::kBins> steps(keys);
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) {
      bins[i] = mask >> i & 1 ? steps.of(Score::key(bits(i))) : Block::kBins;
    }
  }

  __device__ Range min_max_of(uint32_t mask) {
    // Or the compiler works out the keys ahead of the loop, for rows that never need them.
    for (uint4& v : vectors) asm volatile("" : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w));
    Range keys = {0xFFFFFFFFu, 0};
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) {
      const uint32_t key = Score::key(bits(i));
      if (mask >> i & 1) keys = {min(keys.low, key), max(keys.high, key)};
    }
    return keys;
  }

  template <typename Test>
  static __device__ uint32_t mask_of(Test test) {
    uint32_t mask = 0;
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) {
      asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p add.u32 %0, %0, %2; }"
          : "+r"(mask)
          : "r"(uint32_t{test(i)}), "r"(1u << i));
    }
    return mask;
  }

  // The marks have a byte for each vector. Through them, threads come to own adjacent scores.
  __device__ void publish(uint32_t mask) {
    constexpr uint32_t kWholeVector = (1 << Score::kPerVector) - 1;
    auto* bytes = reinterpret_cast<uint8_t*>(block.shared.marks);
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      bytes[v * Block::kThreads + block.thread] = mask >> v * Score::kPerVector & kWholeVector;
    }
  }

  __device__ uint32_t own_marks() const {
    __syncthreads();
    struct alignas(kVectors) Bytes {
      uint8_t of_vector[kVectors];
    };
    uint32_t words[2] = {};
    const Bytes own = reinterpret_cast<Bytes*>(block.shared.marks)[block.thread];
    memcpy(words, &own, kVectors);
    if constexpr (Score::kPerVector == 8) return words[0];
    return __byte_perm(words[0] | words[0] >> 4, words[1] | words[1] >> 4, 0x6420);
  }

  // Marks those of the last bin's scores that win.
  __device__ void mark_finalists(uint32_t mask, Threshold threshold) {
    auto& shared = block.shared;
    while (mask) {
      const uint32_t at = position(take_highest_bit(mask));
      shared.spare[atomicInc(&shared.finalist_count, Block::kMaxFinalists)] = {window.key_at(at),
                                                                               at};
    }
    for_winning_finalists(block, team, threshold, [&](Candidate finalist) {
      earlier_winners += finalist.position < base;
      if (const uint32_t at = finalist.position - base; at < kLength) {
        const uint32_t bit = at / Score::kPerVector * 8 + at % Score::kPerVector;
        atomicOr(&shared.marks[bit / 32], 1u << bit % 32);
      }
    });
  }

  // The marks of those that win, when all of the last bin's scores tie.
  __device__ uint32_t first_ties(uint32_t mask, Threshold threshold) {
    if (block.thread == 0) earlier_winners += min(threshold.earlier, threshold.rank);
    publish(mask);
    uint32_t ties = own_marks();
    const uint32_t before = threshold.earlier + block.sum(__popc(ties)).before;
    if (before >= threshold.rank) return 0;
    while (before + __popc(ties) > threshold.rank) take_highest_bit(ties);
    return ties;
  }

  __device__ OutputRange collect(uint32_t marks) {
    const uint32_t own_count = __popc(marks);
    const Sum sum = block.sum(own_count | earlier_winners << 16);
    Candidate* next = block.shared.winners + (sum.before & 0xFFFF) + own_count;
    while (marks) (--next)->position = base + block.thread * kPerThread + take_highest_bit(marks);
    __syncthreads();
    return {sum.total >> 16, sum.total & 0xFFFF};
  }

  Block& block;
  Team& team;
  const Window<Score>& window;
  const uint32_t base;  // The position of this block's first score.
  uint4 vectors[kVectors] = {};
  uint32_t probe;
  uint32_t earlier_winners = 0;  // Summed over the threads, the winners in earlier blocks.
};

}  // namespace jax_dsa::top_k
