// Guesses from a sample where to cut a row, so that a few more than k scores pass.

#pragma once

#include "top_k/block.cuh"
#include "top_k/window.cuh"

namespace jax_dsa::top_k {

// Keys above `key` pass, and so does `key` itself before the position `ties_end`. What passes is
// therefore always a head of the ranking: it holds the top k as soon as it holds k scores.
struct Cut {
  uint32_t key, ties_end;
  uint32_t best;  // The best key that the sample saw, or kNoKey without a sample.
};

constexpr uint32_t kEverywhere = 0xFFFFFFFFu;

// Each thread draws up to eight runs of four scores from its own stretch of the window. The first
// stays in registers. The others borrow the candidates' memory.
template <typename Score, typename Block>
class Sample {
  static constexpr bool kIsPacked = sizeof(typename Score::Bits) == 2;
  static constexpr uint32_t kThreadBits = log2_of(Block::kThreads);
  static constexpr uint32_t kLengthPerRun = 512 * Block::kThreads;

  Block& block;
  uint32_t first_run, window_runs, runs = 1;
  uint4 drawn = {};

 public:
  // Starts the loads.
  __device__ Sample(Block& block, const Window<Score>& window)
      : block(block), first_run((window.begin + 3) / 4), window_runs(window.end / 4 - first_run) {
    if (window.length() <= 4 * Block::kThreads) {
      runs = 0;
      return;
    }
    // The jitter keeps periodic rows from fooling the sample.
    uint32_t jitter = (block.thread * block.thread + 1) * 0x9E3779B9u;
    const auto next_run = [&] {
      const uint32_t fraction = __funnelshift_r(jitter, block.thread, kThreadBits);
      jitter += 0x9E3779B9u;
      return window.origin + 4 * (first_run + __umulhi(fraction, window_runs));
    };
    if constexpr (kIsPacked) {
      asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                   : "=r"(drawn.x), "=r"(drawn.y)
                   : "l"(next_run()));
    } else {
      load_vector<0>(drawn, next_run(), true);
    }
#pragma unroll 1
    for (; runs < 8 && runs * kLengthPerRun < window.length(); ++runs) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                   :
                   : "r"(uint32_t(__cvta_generic_to_shared(&stored(runs)))), "l"(next_run()),
                     "n"(4 * sizeof(typename Score::Bits))
                   : "memory");
    }
  }

  // `margin` multiplies the number of scores that should pass.
  __device__ Cut cut(uint32_t k, float margin) {
    // Four standard deviations: about one row of independent scores in 30,000 falls short.
    const float expected = float(k * runs * Block::kThreads) * reciprocal(window_runs);
    uint32_t rank = margin * (expected + 4 * square_root(expected) + 4.5f);
    if (runs > 1) asm volatile("cp.async.wait_all;" ::: "memory");
    if (rank >= 4 * runs * Block::kThreads) return {kLowestKey, kEverywhere, kNoKey};
    for_each_run([](uint4& run) {
      if constexpr (kIsPacked) run = {run.x, run.x >> 16, run.y, run.y >> 16};
      run = map(run, Score::key);
    });

    const uint32_t tolerance = rank / 8 + 2;
    for (uint32_t best = kNoKey;;) {
      uint32_t own_best = kNoKey;
      for_each_run([&](uint4 run) { own_best = max(own_best, max_of(run)); });
      const WideningBins<Block::kBins> bins = {block.max(own_best)};
      best = max(best, bins.best);
      for_each_run([&](uint4 run) {
        for_each(run, [&](uint32_t key) { atomicAdd(&block.shared.histogram[bins.of(key)], 1); });
      });
      const auto [low, high, rank_inside, count] = block.find_bin(rank, [&](Bin bin) {
        const Range keys = bins.keys(bin.index);
        return uint4{keys.low, keys.high, rank - bin.before, bin.count};
      });
      if (count - rank_inside <= tolerance) return {low, kEverywhere, best};
      rank = rank_inside;
      if (low == high) return {low, end_of_ties(low, rank), best};
      // The bin is too full: look again without the keys above it.
      for_each_run([high = high](uint4& run) {
        run = map(run, [&](uint32_t key) { return key > high ? kNoKey : key; });
      });
    }
  }

 private:
  __device__ uint4& stored(uint32_t run) const {
    return block.shared.samples[run - 1][block.thread];
  }

  template <typename Visit>
  __device__ void for_each_run(Visit visit) {
    visit(drawn);
#pragma unroll 1
    for (uint32_t i = 1; i < runs; ++i) visit(stored(i));
  }

  // The end of the stretch in which the sample meets `tied` for the rank-th time.
  __device__ uint32_t end_of_ties(uint32_t tied, uint32_t rank) {
    uint32_t count = 0;
    for_each_run([&](uint4 run) { for_each(run, [&](uint32_t key) { count += key == tied; }); });
    const uint32_t before = block.sum(count).before;
    const auto own_end = [&] {
      return uint4{4 *
                   (first_run + uint32_t((block.thread + 1ull) * window_runs >> kThreadBits) + 1)};
    };
    return block.broadcast(rank - 1 - before < count, own_end).x;
  }

  static __device__ float square_root(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

}  // namespace jax_dsa::top_k
