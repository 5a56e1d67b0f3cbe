// A running top-k. One warp follows one query's scores in column order, and keeps those above a
// floor in shared memory. When its buffer is full it drops all but about the best k and raises the
// floor, so no distribution of scores overflows the buffer.

#pragma once

#include "common/warp.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kBins = 256;
constexpr int kSign = INT32_MIN;
constexpr int kNoScoreBits = -1;  // A NaN that arithmetic never gives.

// Ranks order as scores do. Zeros tie, and the one NaN that arithmetic gives is the highest.
__device__ inline int rank_of(int bits) { return bits < 0 ? kSign - bits : bits; }
constexpr int kNoRank = kSign - kNoScoreBits;

struct alignas(8) Candidate {
  int rank;
  int signed_column;  // The top bit is the score's sign, which a rank of zero has lost.

  __device__ int column() const { return signed_column & ~kSign; }
  __device__ float score() const { return __int_as_float(abs(rank) | (signed_column & kSign)); }
};

// Every rank above `rank` stays, and the first `ties` that equal it.
struct Cut {
  int rank, ties;
};

__device__ inline int lanes_below(unsigned ballot) {
  return __popc(ballot & ((1u << threadIdx.x % 32) - 1));
}

// One query's candidates, in column order. A whole warp calls each method.
template <int kCapacity>
class Candidates {
 public:
  struct alignas(16) Storage {
    Candidate list[kCapacity];
  };

  __device__ void reset(Storage& storage) {
    storage_ = &storage;
    count_ = 0;
    floor_ = highest_ = kNoRank;
  }

  __device__ bool is_full() const { return count_ > kCapacity - kStepKeys; }

  // Takes in one step's scores, which begin at column `first`.
  __device__ void admit(const float* scores, int first, Window window) {
    const int lane = threadIdx.x % 32;
    int bits[kStepKeys / 32];
#pragma unroll
    for (int i = 0; i < kStepKeys / 32; ++i) bits[i] = __float_as_int(scores[32 * i + lane]);
    if (first < window.start || first + kStepKeys > window.end) {
#pragma unroll
      for (int i = 0; i < kStepKeys / 32; ++i) {
        const int column = first + 32 * i + lane;
        if (column < window.start || column >= window.end) bits[i] = kNoScoreBits;
      }
    }
#pragma unroll
    for (int i = 0; i < kStepKeys / 32; ++i) {
      const int rank = rank_of(bits[i]);
      const unsigned admitted = __ballot_sync(kAllLanes, rank > floor_);
      const Candidate candidate = {rank, (first + 32 * i + lane) | (bits[i] & kSign)};
      put(count_ + lanes_below(admitted), candidate, rank > floor_);
      count_ += __popc(admitted);
      highest_ = max(highest_, rank);
    }
  }

  // Keeps the best k and a few more. A later score that ties with the new floor has lost.
  __device__ void make_room(int k, int* bins) {
    const Cut cut = find_cut(k, (kCapacity - k) / 8, bins);
    count_ = for_each_kept(cut, [&](auto... arguments) { put(arguments...); });
    floor_ = cut.rank;
  }

  // Calls emit(slot, candidate, is_kept), keeping the best k, and returns how many those are.
  template <typename Emit>
  __device__ int finish(int k, int* bins, Emit emit) {
    return for_each_kept(find_cut(k, 0, bins), emit);
  }

 private:
  static constexpr int kEveryTie = INT32_MAX;

  // A branch around the store would cost this lone warp far more than the predicate.
  __device__ void put(int place, Candidate candidate, bool is_kept) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.shared.v2.u32 [%0], {%1, %2}; }" ::"r"(
            shared_address(storage_->list + place)),
        "r"(candidate.rank), "r"(candidate.signed_column), "r"(+is_kept)
        : "memory");
  }

  // A cut that keeps from k to k + slack candidates. Each round narrows its range to one bin.
  __device__ Cut find_cut(int k, int slack, int* bins) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = lane; i < 128; i += 32) put(count_ + i, {kNoRank}, i < -count_ % 128u);
    int low = max(floor_, kNoRank + 1), wanted = k;
    unsigned range = static_cast<unsigned>(__reduce_max_sync(kAllLanes, highest_)) - low;
    for (int in_range = count_; in_range > wanted + slack;) {
      if (range == 0) return {low, wanted};
      const int shift = max(24 - __clz(range), 0);
      count_by_bin(low, range, shift, bins);

      // Lane 0 takes the highest bins, and learns how many lie above its own from its neighbours.
      int sizes[kBins / 32], own = 0;
#pragma unroll
      for (int i = 0; i < kBins / 32; ++i) own += sizes[i] = bins[kBins - 1 - 8 * lane - i];
      int above = warp_inclusive_sum(own);
      const int owner = __ffs(__ballot_sync(kAllLanes, above >= wanted)) - 1;
      int bin = 0, size = 0, passed = 0;
      above -= own;
#pragma unroll
      for (int i = 0; i < kBins / 32; above += sizes[i++]) {
        if (above < wanted) bin = kBins - 1 - 8 * lane - i, size = sizes[i], passed = above;
      }

      const unsigned skipped = static_cast<unsigned>(__shfl_sync(kAllLanes, bin, owner)) << shift;
      low += skipped;
      range = min(range - skipped, (1u << shift) - 1);
      wanted -= __shfl_sync(kAllLanes, passed, owner);
      in_range = __shfl_sync(kAllLanes, size, owner);
    }
    return {low, kEveryTie};
  }

  __device__ void count_by_bin(int low, unsigned range, int shift, int* bins) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBins; i += 32) bins[i + lane] = 0;
    __syncwarp();
#pragma unroll 4
    for (int first = 0; first < count_; first += 128) {
      const int4* pairs = reinterpret_cast<const int4*>(storage_->list + first) + lane;
      for (const unsigned rank : {pairs[0].x, pairs[0].z, pairs[32].x, pairs[32].z}) {
        atomicAdd(&bins[rank - low <= range ? (rank - low) >> shift : kBins], 1);
      }
    }
    __syncwarp();
  }

  // Calls visit(place, candidate, is_kept) in order, and counts those that the cut keeps.
  template <typename Visit>
  __device__ int for_each_kept(Cut cut, Visit visit) {
    const int lane = threadIdx.x % 32;
    int kept = 0, ties = 0;
    __syncwarp();
    for (int first = 0; first < count_; first += 128) {
      Candidate group[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) group[i] = storage_->list[first + 32 * i + lane];
      __syncwarp();  // The visits may write where these were.
      if (cut.ties != kEveryTie) {
#pragma unroll
        for (Candidate& candidate : group) {
          const unsigned tied = __ballot_sync(kAllLanes, candidate.rank == cut.rank);
          if (candidate.rank == cut.rank && ties + lanes_below(tied) >= cut.ties) {
            candidate.rank = kNoRank;
          }
          ties += __popc(tied);
        }
      }
#pragma unroll
      for (const Candidate& candidate : group) {
        const unsigned staying = __ballot_sync(kAllLanes, candidate.rank >= cut.rank);
        visit(kept + lanes_below(staying), candidate, candidate.rank >= cut.rank);
        kept += __popc(staying);
      }
    }
    __syncwarp();
    return kept;
  }

  Storage* storage_;
  int count_, floor_;
  int highest_;  // Of those that this lane has seen.
};

}  // namespace jax_dsa::sm90::indexer_prefill
