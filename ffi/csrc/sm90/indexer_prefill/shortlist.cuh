// A running top-k. One warp follows one query's scores, and keeps those that reach a floor in
// shared memory. When its list is full it drops all but about the best k and raises the floor, so
// no distribution of scores overflows the list.

#pragma once

#include "sm90/common/shared_memory.cuh"
#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_prefill/cut.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

__device__ inline int lanes_below(unsigned ballot) {
  unsigned below;
  asm("mov.u32 %0, %%lanemask_lt;" : "=r"(below));
  return __popc(ballot & below);
}

// The keys that may yet win for one query, in the order of the walk. Each is a score and a place:
// the number of keys that came before it. If places have 16 bits, a blank entry marks each point
// where they wrap around. A whole warp calls each method.
template <typename Place, int kCapacity>
class Shortlist {
  static constexpr bool kWraps = sizeof(Place) == 2;
  static_assert(kCapacity % kGroup == 0);

 public:
  static constexpr int kFull = kCapacity - kStepKeys - kWraps;  // Beyond it, a step may not fit.
  static constexpr int kLongestWalk = kWraps ? 1 << 24 : INT32_MAX;  // Or blanks would fill it.

  struct Shared {
    Histogram histogram;
    float scores[kCapacity];
    Place places[kCapacity];
  };

  __device__ explicit Shortlist(Shared& shared) : shared_(shared) { clear(); }

  __device__ void clear() { set_count(0), blanks_ = 0, floor_ = -INFINITY; }
  __device__ int count() const { return (end_ - shared_address(shared_.scores)) / sizeof(float); }
  __device__ int size() const { return count() - blanks_; }

  // Takes in the step that comes after `walked` keys. `is_key(i)` may turn a score down.
  template <int kLaneScores, typename IsKey>
  __device__ void admit(const float (&scores)[kLaneScores], int walked, IsKey is_key) {
    static_assert(32 * kLaneScores <= kStepKeys);
    const int lane = threadIdx.x % 32;
    if (kWraps && walked % (1u << 16) == 0 && walked) {
      append(__int_as_float(kNoScoreBits), 0, lane == 0);
      ++blanks_;
    }
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      append(scores[i], walked + 32 * i + lane, !(scores[i] < floor_) && is_key(i));
    }
  }

  // An inexact cut is quicker to find. This one frees at least three quarters of what it could.
  __device__ void make_room(int k) { keep_best(k, (kFull - k) / 4); }

  // Keeps from k to k + slack of the best, if there are that many.
  __device__ void keep_best(int k, int slack) {
    if (size() <= k + slack) return;
#pragma unroll
    for (int i = threadIdx.x % 32; i < kGroup; i += 32) {
      if (i < -count() % uint32_t{kGroup}) shared_.scores[count() + i] = -INFINITY;
    }
    __syncwarp();
    const Cut cut = shared_.histogram.find_cut(shared_.scores, count(), blanks_, floor_, k, slack);
    int kept = k + blanks_;
    if (cut.size > cut.wanted + slack || cut.low > kInfiniteRank) {
      // Among equal scores, the lowest columns win, and they came last.
      int ties = cut.wanted - cut.size;
      filter([&](float score) {
        const int rank = rank_of(score);
        const unsigned tied = __ballot_sync(kAllLanes, rank == cut.low);
        const uint32_t tie = ties + lanes_below(tied);
        ties += __popc(tied);
        return rank == cut.low ? tie < cut.wanted : rank > cut.low || is_blank(score);
      });
    } else {
      const float least = score_of(cut.low);
      filter([&](float score) { return !(score < least); });
      kept += cut.size - cut.wanted;
    }
    set_count(kept);  // It leaves out any padding that stayed.
    floor_ = score_of(min(cut.low, kInfiniteRank));
  }

  // Calls visit(number, score, place) for each key.
  template <typename Visit>
  __device__ void for_each(Visit visit) const {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (!kWraps || blanks_ == 0) {
#pragma unroll 4
      for (int i = lane; i < count(); i += 32) visit(i, shared_.scores[i], shared_.places[i]);
    } else {
#pragma unroll 2
      for (int first = 0, passed = 0; first < count(); first += 32) {
        const int i = first + lane;
        const float score = shared_.scores[i];
        const unsigned blank = __ballot_sync(kAllLanes, is_blank(score));
        const int wraps = passed + lanes_below(blank);
        if (i < count() && !is_blank(score))
          visit(i - wraps, score, wraps << 16 | shared_.places[i]);
        passed += __popc(blank);
      }
    }
    __syncwarp();
  }

 private:
  static __device__ bool is_blank(float score) {
    return kWraps && __float_as_int(score) == kNoScoreBits;
  }

  __device__ void set_count(int count) { end_ = shared_address(shared_.scores + count); }

  // A branch around the stores would cost this lone warp far more than the predicate.
  __device__ void append(float score, int place, bool is_kept) {
    const unsigned kept = __ballot_sync(kAllLanes, is_kept);
    const uint32_t to = end_ + sizeof(float) * lanes_below(kept);
    const uint32_t place_to = kWraps ? to / 2 + shared_address(shared_.scores) / 2 : to;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %4, 0; @p st.shared.f32 [%0], %1;"
        " @p st.shared.u%5 [%2 + %6], %3; }" ::"r"(to),
        "f"(score), "r"(place_to), "r"(place), "r"(+is_kept), "n"(8 * sizeof(Place)),
        "n"(sizeof(Shared::scores))
        : "memory");
    end_ += sizeof(float) * __popc(kept);
  }

  template <typename Stays>
  __device__ void filter(Stays stays) {
    const int entries = count(), lane = threadIdx.x % 32;
    set_count(0);
#pragma unroll 1
    for (int first = 0; first < entries; first += kGroup) {
      float scores[kGroup / 32];
      int places[kGroup / 32];
#pragma unroll
      for (int i = 0; i < kGroup / 32; ++i) {
        scores[i] = shared_.scores[first + 32 * i + lane];
        places[i] = shared_.places[first + 32 * i + lane];
      }
      __syncwarp();  // What stays may be written where these were.
#pragma unroll
      for (int i = 0; i < kGroup / 32; ++i) append(scores[i], places[i], stays(scores[i]));
    }
    __syncwarp();
  }

  Shared& shared_;
  uint32_t end_;  // The address of the next score.
  int blanks_;
  float floor_;
};

// The lists of a task's queries. A warp that makes room holds up the ring, and so all the others.
// They make room at that time too.
template <int kQueries, typename List>
struct Shortlists {
  typename List::Shared lists[kQueries];
  volatile int limits[kQueries];  // A warp makes room once its list is longer.

  // `limit` is a recent value of the query's own.
  __device__ void make_room_past(int limit, List& list, int query, int k) {
    if (!__any_sync(kAllLanes, list.count() > limit)) return;
    if (list.count() > List::kFull && lane() < kQueries) limits[lane()] = -1;
    __syncwarp();
    limits[query] = List::kFull;
    if (list.count() >= (k + List::kFull) / 2) list.make_room(k);
  }
};

}  // namespace jax_dsa::sm90::indexer_prefill
