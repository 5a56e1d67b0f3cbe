// Finds where to cut a list of scores so that the best k stay. One warp does it, with histograms.

#pragma once

#include "common/warp.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kGroup = 128;  // A warp takes so many scores of a list at a time.

// Ranks order as scores do. Zeros tie, and the one NaN that arithmetic gives is the highest.
__device__ inline int rank_of(float score) {
  const int bits = __float_as_int(score);
  return bits < 0 ? INT32_MIN - bits : bits;
}

__device__ inline float score_of(int rank) { return __int_as_float(rank_of(__int_as_float(rank))); }

constexpr int kInfiniteRank = 0x7F800000;
constexpr int kNoScoreBits = -1;  // A NaN that arithmetic never gives. It ranks below -inf.

// The ranks from `low` to `high` hold `size` scores, among them the last `wanted` of the best k.
struct Cut {
  int low, high, size, wanted;
};

// Bin 0 has the highest scores. The bin past the last takes what is out of range.
class Histogram {
 public:
  // Narrows the cut until it has at most `slack` scores too many, or holds one rank. The list has
  // `count` entries, and then -inf up to a whole group. `blanks` of them have `kNoScoreBits`.
  __device__ Cut find_cut(const float* scores, int count, int blanks, float floor, int k,
                          int slack) {
    Cut cut = {-kInfiniteRank, INT32_MAX, count - blanks, k};
    // It passes over the list's first entries, where blanks gather.
    const int sample = rank_of(scores[(threadIdx.x % 32 * 2 + 1) * count / 64]);
    const int lowest = __reduce_min_sync(kAllLanes, sample);
    const bool has_ties = __popc(__ballot_sync(kAllLanes, sample == lowest)) >= 4;
    if (has_ties && lowest > -kInfiniteRank && narrow_to(lowest, cut, scores, count)) return cut;
    const float most = score_of(__reduce_max_sync(kAllLanes, sample));
    narrow_by_value(cut, scores, count, blanks, floor > -INFINITY ? floor : score_of(lowest), most);
    // No float lies between infinity and NaN, so a cut up there has to go by rank.
    while (cut.low < cut.high && (cut.size > cut.wanted + slack || cut.low > kInfiniteRank)) {
      narrow_by_rank(cut, scores, count);
    }
    return cut;
  }

 private:
  static constexpr int kBins = 256;

  // Many equal scores would take turns at one bin, pass after pass. Returns whether the last wanted
  // score has this `rank`.
  static __device__ bool narrow_to(int rank, Cut& cut, const float* scores, int count) {
    int above = 0, equal = 0;
#pragma unroll 2
    for (int first = 0; first < count; first += kGroup) {
      const float4 four = reinterpret_cast<const float4*>(scores + first)[threadIdx.x % 32];
      for (const float score : {four.x, four.y, four.z, four.w}) {
        above += rank_of(score) > rank, equal += rank_of(score) == rank;
      }
    }
    above = __reduce_add_sync(kAllLanes, above), equal = __reduce_add_sync(kAllLanes, equal);
    if (above >= cut.wanted || above + equal < cut.wanted) return false;
    cut = {rank, rank, equal, cut.wanted - above};
    return true;
  }

  // Bins of equal width suit real scores, and a sample sets their range. The first and the last are
  // open. The width is a power of two and all rounding is downward, so the edges are exact.
  __device__ void narrow_by_value(Cut& cut, const float* scores, int count, int blanks, float least,
                                  float most) {
    const float spread =
        fminf(fmaxf(fmaxf(most - least, fabsf(most) * 0x1p-17f), 0x1p-126f), 0x1p125f);
    const int span_bits = (__float_as_int(spread) & kInfiniteRank) + (1 << 23);
    const float span = __int_as_float(span_bits), inverse = __int_as_float((254 << 23) - span_bits);
    const float top = fminf(fmaxf(fmaf(most, inverse, 1.f / kBins), -0x1p20f), 0x1p20f);

    fill(scores, count, -blanks, [&](float score) {
      float depth;  // From 0 to 1, and 0 for a NaN.
      asm("fma.rm.sat.f32 %0, %1, %2, %3;" : "=f"(depth) : "f"(score), "f"(-inverse), "f"(top));
      return __float_as_int(__fmul_rd(depth, __int_as_float(kBins)));  // A denormal counts units.
    });
    const int bin = enter_last_wanted_bin(cut);
    const auto top_of = [&](int bin) {
      return rank_of(__fmul_rd(__fmaf_rd(bin, -1.f / kBins, top), span));
    };
    if (bin > 0) cut.high = top_of(bin);
    if (bin < kBins - 1) cut.low = top_of(bin + 1) + 1;
  }

  __device__ void narrow_by_rank(Cut& cut, const float* scores, int count) {
    const uint32_t high = cut.high, range = high - cut.low, shift = max(24 - __clz(range), 0);
    fill(scores, count, 0, [&](float score) {
      const uint32_t depth = high - rank_of(score);
      return depth <= range ? depth >> shift : kBins;
    });
    const uint32_t skipped = static_cast<uint32_t>(enter_last_wanted_bin(cut)) << shift;
    cut.high = high - skipped;
    cut.low = high - skipped - min(range - skipped, (1u << shift) - 1);
  }

  template <typename BinOf>
  __device__ void fill(const float* scores, int count, int first_bin, BinOf bin_of) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    reinterpret_cast<int4*>(bins_)[lane] = {lane ? 0 : first_bin};
    reinterpret_cast<int4*>(bins_)[32 + lane] = {};
    __syncwarp();
    const float4* from = reinterpret_cast<const float4*>(scores) + lane;
    float4 next = *from;
#pragma unroll 2
    for (int left = count; left > 0; left -= kGroup) {
      const float4 four = next;
      if (left > kGroup) next = *(from += 32);
      for (const float score : {four.x, four.y, four.z, four.w})
        atomicAdd(&bins_[bin_of(score)], 1);
    }
    __syncwarp();
  }

  // Returns the bin of the last wanted score, and sets the cut's counts to that bin's.
  __device__ int enter_last_wanted_bin(Cut& cut) {
    const int lane = threadIdx.x % 32;
    const int4* own = reinterpret_cast<const int4*>(bins_) + 2 * lane;
    const int4 a = own[0], b = own[1];
    const int sum = a.x + a.y + a.z + a.w + b.x + b.y + b.z + b.w;
    const int above = warp_inclusive_sum(sum) - sum;
    // The last lane with too few above it has the bin. Then eight lanes look at its bins.
    const int owner = 31 - __clz(__ballot_sync(kAllLanes, above < cut.wanted));
    const int size = lane < 8 ? bins_[8 * owner + lane] : 0;
    const int before = __shfl_sync(kAllLanes, above, owner) + warp_inclusive_sum(size) - size;
    const int last = 31 - __clz(__ballot_sync(kAllLanes, before < cut.wanted) & 0xFF);
    const int bin = 8 * owner + last, passed = __shfl_sync(kAllLanes, before, last);
    cut.wanted -= passed;
    cut.size -= passed;
    if (bin < kBins - 1) cut.size = min(cut.size, __shfl_sync(kAllLanes, size, last));
    return bin;
  }

  alignas(16) int bins_[kBins + 4];
};

}  // namespace jax_dsa::sm90::indexer_prefill
