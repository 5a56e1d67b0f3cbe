// The steps by which a team narrows a row that it holds down to the last winner: bins by value,
// then bins by key, and a ranking of the few scores that are left.

#pragma once

#include "top_k/team.cuh"

namespace jax_dsa::top_k {

// Where a block's winners go among the row's, and how many it has.
struct OutputRange {
  uint32_t first, count;
};

// Cuts values around the best of a warp's 32 probes into equal steps. The fewer scores win, the
// higher it looks, and it takes finer steps if a long row is crowded there. Any steps give the
// right answer, because a better score never gets a later bin. NaN saturates to the first.
template <typename Score, uint32_t kBins>
class ValueBins {
  float slope, intercept;

 public:
  __device__ ValueBins(uint32_t probe, uint32_t length, uint32_t k) {
    const uint32_t key = Score::key(probe);
    const bool is_finite = key > kLowestKey && key < Score::kNanKey - 1;
    const auto value_of = [](uint32_t key) { return Score::value(Score::bits(key)); };
    const float high = value_of(__reduce_max_sync(kAllLanes, is_finite ? key : kLowestKey));
    const float low = value_of(__reduce_min_sync(kAllLanes, is_finite ? key : Score::kNanKey));
    const auto is_top_crowded = [&] {
      return __popc(__ballot_sync(kAllLanes, 4 * Score::value(probe) > 3 * high + low)) >= 7;
    };
    const bool keeps_few = length >= 16 * k;
    const bool is_crowded = keeps_few && length > 96 * kBins && is_top_crowded();
    const float zoom = !keeps_few ? 0.6f : is_crowded ? 1.7f : 0.8f;
    const float share_above_probes = !keeps_few        ? 0.35f
                                     : length < 64 * k ? 0.5f
                                     : is_crowded      ? 0.78f
                                                       : 0.65f;
    slope = fminf(fmaxf(zoom * reciprocal(high - low), 1e-30f), 1e30f);
    intercept = fmaf(high, slope, share_above_probes);
  }

  __device__ uint32_t of(uint32_t bits) const {
    const float depth = __saturatef(fmaf(Score::value(bits), -slope, intercept));
    // Denormals count in ones, so the product's bits are the bin.
    return __float_as_uint(depth * __uint_as_float(kBins - 1));
  }
};

// Cuts a range of keys into equal steps, best first.
template <uint32_t kBins>
class KeyBins {
  uint32_t high, shift;

 public:
  __device__ explicit KeyBins(Range keys) : high(keys.high) {
    shift = 32 - __clz((keys.high - keys.low) / kBins);
  }

  __device__ uint32_t of(uint32_t key) const { return (high - key) >> shift; }
};

// Ranks the finalists that the team's blocks have put in their `spare`, with four threads for each.
// In every block, one thread calls `visit(finalist)` for each that wins.
template <typename Block, typename Team, typename Visit>
__device__ void for_winning_finalists(Block& block, Team& team, Threshold threshold, Visit visit) {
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
  if (better < threshold.rank && own < threshold.count && block.lane % 4 == 0) visit(finalist);
}

}  // namespace jax_dsa::top_k
