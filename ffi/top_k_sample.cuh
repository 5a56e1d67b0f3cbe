// Guesses from a sample where to cut a row, so that a few more than k scores pass.
#pragma once

#include "top_k_block.cuh"
#include "top_k_window.cuh"

namespace jax_dsa {

// Keys above `key` pass, and so does `key` itself before the position `ties_end`. What passes is
// therefore always a head of the ranking: it holds the top k as soon as it holds k scores.
struct Cut {
  uint32_t key, ties_end;
  uint32_t best;  // The best key that the sample saw, or 0 without a sample.
};

constexpr uint32_t kEverywhere = 0xFFFFFFFFu;

// Each thread draws 1, 2, 4 or 8 runs of four scores from its own stretch of the window. The first
// stays in registers. The others borrow the candidates' memory.
template <typename Score, typename Block>
class Sample {
  static constexpr bool kIsPacked = sizeof(typename Score::Bits) == 2;
  static constexpr uint32_t kThreadBits = log2_of(Block::kThreads);

  Block& block;
  uint32_t first_run, window_runs, runs, rank;
  uint4 drawn;

 public:
  // Starts the loads. `caution` multiplies the number of scores that should pass.
  __device__ Sample(Block& block, const Window<Score>& window, uint32_t k, uint32_t caution,
                    uint32_t length_per_run)
      : block(block), first_run((window.begin + 3) / 4), window_runs(window.end / 4 - first_run) {
    const uint32_t run_bits = (window.length() > length_per_run) +
                              (window.length() > 2 * length_per_run) +
                              (window.length() > 4 * length_per_run);
    runs = 1 << run_bits;
    // Four standard deviations: about one row of independent scores in 30,000 falls short.
    const float expected = __fdividef(float(k * runs * Block::kThreads), float(window_runs));
    rank = kEverywhere;
    if (window.length() <= 4 * Block::kThreads) return;

    const auto run_at = [&](uint32_t i) {
      // The jitter keeps periodic rows from fooling the sample.
      const uint32_t stretch = (block.thread << run_bits) + i;
      const uint32_t jitter = (stretch * stretch + 1) * 0x9E3779B9u;
      const uint32_t fraction = __funnelshift_r(jitter, stretch, kThreadBits + run_bits);
      return window.origin + 4 * (first_run + __umulhi(fraction, window_runs));
    };
    if constexpr (kIsPacked) {
      const uint2 pairs = *reinterpret_cast<const uint2*>(run_at(0));
      drawn = {pairs.x, pairs.y};
    } else {
      drawn = *reinterpret_cast<const uint4*>(run_at(0));
    }
#pragma unroll 1
    for (uint32_t i = 1; i < runs; ++i) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                   :
                   : "r"(uint32_t(__cvta_generic_to_shared(&stored(i)))), "l"(run_at(i)),
                     "n"(4 * sizeof(typename Score::Bits))
                   : "memory");
    }
    rank = caution * uint32_t(expected + 4 * expected * rsqrtf(expected) + 4.5f);
  }

  __device__ Cut cut() {
    if (runs > 1) asm volatile("cp.async.wait_all;" ::: "memory");
    if (rank >= 4 * runs * Block::kThreads) return {0, kEverywhere, 0};
    drawn = keys_of(drawn);
#pragma unroll 1
    for (uint32_t i = 1; i < runs; ++i) stored(i) = keys_of(stored(i));

    const uint32_t tolerance = rank / 8 + 2;
    uint32_t ceiling = Score::kNanKey, best = 0;
    while (true) {
      uint32_t own_best = 0;
      for_each_key([&](uint32_t key) { own_best = max(own_best, key <= ceiling ? key : 0); });
      const WideningBins<Block::kBins> bins = {block.max(own_best)};
      best = max(best, bins.best);
      for_each_key([&](uint32_t key) {
        if (key <= ceiling) atomicAdd(&block.shared.histogram[bins.of(key)], 1);
      });
      const Bin bin = block.find_bin(rank);
      const Range keys = bins.keys(bin.index);
      rank -= bin.before;
      if (bin.count - rank <= tolerance) return {keys.low, kEverywhere, best};
      if (keys.low == keys.high) return {keys.low, end_of_ties(keys.low), best};
      ceiling = keys.high;
    }
  }

 private:
  __device__ uint4& stored(uint32_t run) const {
    return reinterpret_cast<uint4*>(block.shared.candidates)[(run - 1) * Block::kThreads + block.thread];
  }

  static __device__ uint4 keys_of(uint4 run) {
    if constexpr (kIsPacked) run = {run.x, run.x >> 16, run.y, run.y >> 16};
    return {Score::key(run.x), Score::key(run.y), Score::key(run.z), Score::key(run.w)};
  }

  template <typename Visit>
  __device__ void for_each_key(Visit visit) const {
    uint4 run = drawn;
#pragma unroll 1
    for (uint32_t i = 1;; run = stored(i++)) {
      visit(run.x), visit(run.y), visit(run.z), visit(run.w);
      if (i == runs) break;
    }
  }

  // The end of the stretch in which the sample meets `tied` for the rank-th time.
  __device__ uint32_t end_of_ties(uint32_t tied) const {
    uint32_t count = 0;
    for_each_key([&](uint32_t key) { count += key == tied; });
    const uint32_t before = block.sum(count).before;
    const bool is_mine = before < rank && rank <= before + count;
    const uint64_t stretches = block.announce(is_mine, {block.thread}).index + 1;
    return 4 * (first_run + uint32_t(stretches * window_runs >> kThreadBits) + 1);
  }
};

}  // namespace jax_dsa
