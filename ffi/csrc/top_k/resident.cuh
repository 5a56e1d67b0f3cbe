// Selects from a window that fits in the registers of a team of blocks, 16 scores a thread.

#pragma once

#include "top_k/team.cuh"

namespace jax_dsa::top_k {

// Where a block's winners go among the row's, and how many it has.
struct OutputRange {
  uint32_t first, count;
};

// Sets of a thread's scores are masks of 16 bits.
template <typename Score, typename Block, typename Team>
class ResidentRow {
  static constexpr uint32_t kPerThread = 16, kVectors = kPerThread / Score::kPerVector;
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
    bin_by_value(bins, window.length() >= 16 * k);
    for (uint32_t rank = k;;) {
#pragma unroll
      for (const uint32_t bin : bins) atomicAdd(&block.shared.histogram[bin], 1);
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

  __device__ bool is_inside(uint32_t i) const {
    return position(i) - window.begin < window.length();
  }

  __device__ uint32_t bits(uint32_t i) const {
    return Score::get(vectors[i / Score::kPerVector], i % Score::kPerVector);
  }

  // The bins cut the probes' range and some more into equal steps. If few scores win, they cut its
  // upper half, or its upper quarter if that is crowded. Any steps give the right answer, because a
  // better score never gets a later bin. NaN saturates to the first.
  __device__ void bin_by_value(uint32_t (&bins)[kPerThread], bool keeps_few) const {
    const uint32_t key = Score::key(probe);
    const bool is_finite = key > kLowestKey && key < Score::kNanKey - 1;
    const auto value_of = [](uint32_t key) { return Score::value(Score::bits(key)); };
    const float high = value_of(__reduce_max_sync(kAllLanes, is_finite ? key : kLowestKey));
    const float low = value_of(__reduce_min_sync(kAllLanes, is_finite ? key : Score::kNanKey));
    const auto is_top_crowded = [&] {
      return __popc(__ballot_sync(kAllLanes, 4 * Score::value(probe) > 3 * high + low)) >= 7;
    };
    const float zoom = !keeps_few ? 0.6f : is_top_crowded() ? 1.8f : 0.9f;
    const float slope = fminf(fmaxf(zoom * reciprocal(high - low), 1e-30f), 1e30f);
    const float intercept = fmaf(high, slope, keeps_few ? 0.5f : 0.35f);
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) {
      const float depth = __saturatef(fmaf(Score::value(bits(i)), -slope, intercept));
      // Denormals count in ones, so the product's bits are the bin.
      bins[i] = __float_as_uint(depth * __uint_as_float(Team::kBins - 1));
    }
    if (window.begin > base || window.end < base + kLength) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; ++i) bins[i] = is_inside(i) ? bins[i] : Block::kBins;
    }
  }

  __device__ void bin_by_key(uint32_t (&bins)[kPerThread], uint32_t mask, Range keys) const {
    const uint32_t shift = 32 - __clz((keys.high - keys.low) / Team::kBins);
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) {
      bins[i] = mask >> i & 1 ? (keys.high - Score::key(bits(i))) >> shift : Block::kBins;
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
    if constexpr (kVectors == 2)
      return reinterpret_cast<uint16_t*>(block.shared.marks)[block.thread];
    const uint32_t nibbles = block.shared.marks[block.thread];
    return __byte_perm(nibbles | nibbles >> 4, 0, 0x4420);
  }

  // Marks those of the last bin's scores that win. Four threads rank each.
  __device__ void mark_finalists(uint32_t mask, Threshold threshold) {
    auto& shared = block.shared;
    while (mask) {
      const uint32_t at = position(take_highest_bit(mask));
      shared.spare[atomicInc(&shared.finalist_count, Block::kMaxFinalists)] = {window.key_at(at),
                                                                               at};
    }
    __syncthreads();
    const Candidate* finalists = team.share_finalists(threshold);
    if (8 * block.warp >= threshold.count) return;
    const uint32_t own = block.thread / 4;
    const Candidate finalist = finalists[min(own, threshold.count - 1)];
    uint32_t better = 0;
#pragma unroll 4
    for (uint32_t i = block.lane % 4; i < threshold.count; i += 4)
      better += beats(finalists[i], finalist);
    better += __shfl_xor_sync(kAllLanes, better, 1);
    better += __shfl_xor_sync(kAllLanes, better, 2);
    if (better >= threshold.rank || own >= threshold.count || block.lane % 4) return;
    earlier_winners += finalist.position < base;
    if (const uint32_t at = finalist.position - base; at < kLength) {
      const uint32_t bit = at / Score::kPerVector * 8 + at % Score::kPerVector;
      atomicOr(&shared.marks[bit / 32], 1u << bit % 32);
    }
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
