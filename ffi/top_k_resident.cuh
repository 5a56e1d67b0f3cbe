// Selects from a window that fits in one block's registers, 16 scores a thread, with no filter.
#pragma once

#include "top_k_select.cuh"

namespace jax_dsa {

template <typename Score, typename Block>
class ResidentRow {
  static constexpr uint32_t kPerThread = 16, kVectors = kPerThread / Score::kPerVector;
  static constexpr uint32_t kStride = Block::kThreads * Score::kPerVector;

  Block& block;
  const Window<Score>& window;
  uint4 vectors[kVectors] = {};
  uint32_t probe;

 public:
  static constexpr uint32_t kLength = kPerThread * Block::kThreads;

  __device__ ResidentRow(Block& block, const Window<Score>& window, bool is_guarded)
      : block(block), window(window) {
    // Every warp probes the same 32 scores, and so agrees on the bins without a barrier.
    probe = window.bits_at(window.begin + __umulhi(block.lane * 0x9E3779B9u, window.length()));
    if (__builtin_expect(is_guarded, false)) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; ++i) {
        if (is_inside(i)) Score::put(vectors[i / Score::kPerVector], i % Score::kPerVector, window.bits_at(position(i)));
      }
      return;
    }
    const auto* own = reinterpret_cast<const uint4*>(window.origin) + block.thread;
    __builtin_assume(__isGlobal(own));
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (position(v * Score::kPerVector) < window.end) vectors[v] = own[v * Block::kThreads];
    }
  }

  // Writes the positions of the k winners, in order.
  __device__ void select(uint32_t k) {
    auto& shared = block.shared;
    if (block.thread == 0) shared.finalist_count = 0;
    __syncthreads();
    uint32_t bins[kPerThread];
    fill_histogram(bins);
    const uint4 found = block.find_bin(k, [&](Bin bin) { return uint4{bin.index, k - bin.before, bin.count}; });
    const uint32_t bar = found.x, rank = found.y, count = found.z;
    if (__builtin_expect(count <= Block::kMaxFinalists, true)) {
      publish(mask_of([&](uint32_t i) { return bins[i] < bar; }));
      mark_finalists(mask_of([&](uint32_t i) { return bins[i] == bar; }), count, rank);
      collect(own_marks());
    } else {
      collect(marks_by_keys(k));
    }
  }

 private:
  __device__ uint32_t position(uint32_t i) const {
    return block.thread * Score::kPerVector + i / Score::kPerVector * kStride + i % Score::kPerVector;
  }

  __device__ bool is_inside(uint32_t i) const { return position(i) - window.begin < window.length(); }

  __device__ uint32_t bits(uint32_t i) const {
    return Score::get(vectors[i / Score::kPerVector], i % Score::kPerVector);
  }

  // The bins cut the probes' range, and some more, into equal steps. Any steps give the right
  // answer, because a better score never gets a later bin. NaN saturates to the first.
  __device__ void fill_histogram(uint32_t (&bins)[kPerThread]) {
    const uint32_t key = Score::key(probe);
    const bool is_finite = key > kLowestKey && key < Score::kNanKey - 1;
    const float high = Score::value(Score::bits(__reduce_max_sync(kAllLanes, is_finite ? key : kLowestKey)));
    const float low = Score::value(Score::bits(__reduce_min_sync(kAllLanes, is_finite ? key : Score::kNanKey)));
    const float slope = fminf(fmaxf(0.6f * reciprocal(high - low), 1e-30f), 1e30f);
    const float intercept = fmaf(high, slope, 0.35f);
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) {
      const float depth = __saturatef(fmaf(Score::value(bits(i)), -slope, intercept));
      bins[i] = __float_as_uint(depth * __uint_as_float(Block::kBins - 1));  // Denormals count in ones.
    }
    if (window.begin || window.end < kLength) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; ++i) bins[i] = is_inside(i) ? bins[i] : Block::kBins;
    }
#pragma unroll
    for (const uint32_t bin : bins) atomicAdd(&block.shared.histogram[bin], 1);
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
    auto* bytes = reinterpret_cast<uint8_t*>(block.shared.marks);
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      bytes[v * Block::kThreads + block.thread] = mask >> v * Score::kPerVector & (1 << Score::kPerVector) - 1;
    }
  }

  __device__ uint32_t own_marks() const {
    __syncthreads();
    if constexpr (kVectors == 2) return reinterpret_cast<uint16_t*>(block.shared.marks)[block.thread];
    const uint32_t nibbles = block.shared.marks[block.thread];
    return __byte_perm(nibbles | nibbles >> 4, 0, 0x4420);
  }

  // Marks the `rank` best of the `count` scores in the last winner's bin. A warp ranks each.
  __device__ void mark_finalists(uint32_t mask, uint32_t count, uint32_t rank) {
    auto& shared = block.shared;
    while (mask) {
      const uint32_t at = position(take_highest_bit(mask));
      shared.spare[atomicInc(&shared.finalist_count, Block::kMaxFinalists)] = {window.key_at(at), at};
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t i = block.warp; i < count; i += Block::kWarps) {
      const Candidate finalist = shared.spare[i];
      uint32_t better = 0;
#pragma unroll 1
      for (uint32_t j = block.lane; j < count; j += 32) better += beats(shared.spare[j], finalist);
      if (__reduce_add_sync(kAllLanes, better) < rank && block.lane == 0) {
        const uint32_t bit = finalist.position / Score::kPerVector * 8 + finalist.position % Score::kPerVector;
        atomicOr(&shared.marks[bit / 32], 1u << bit % 32);
      }
    }
  }

  // For a bin with too many scores in it: ties, or a range that the probes misjudged.
  __device__ uint32_t marks_by_keys(uint32_t k) {
    uint32_t keys[kPerThread];
#pragma unroll
    for (uint32_t i = 0; i < kPerThread; ++i) keys[i] = is_inside(i) ? Score::key(bits(i)) : kNoKey;
    const auto for_each_group = [&](auto visit) {
#pragma unroll
      for (uint32_t i = 0; i < kPerThread; i += 4) visit(uint4{keys[i], keys[i + 1], keys[i + 2], keys[i + 3]});
    };
    const LastWinner bar = find_last_winner(block, for_each_group, k, {kLowestKey, kEverywhere, kNoKey});
    publish(mask_of([&](uint32_t i) { return keys[i] == bar.key; }));
    uint32_t ties = own_marks();
    const uint32_t ties_before = block.sum(__popc(ties)).before;
    if (ties_before >= bar.ties) ties = 0;
    while (ties && ties_before + __popc(ties) > bar.ties) take_highest_bit(ties);
    publish(mask_of([&](uint32_t i) { return keys[i] > bar.key; }));
    return ties | own_marks();
  }

  __device__ void collect(uint32_t marks) {
    const uint32_t own_count = __popc(marks);
    Candidate* next = block.shared.winners + block.sum(own_count).before + own_count;
    while (marks) (--next)->position = block.thread * kPerThread + take_highest_bit(marks);
    __syncthreads();
  }
};

}  // namespace jax_dsa
