// A block's shared memory, and the steps that all its threads take together.

#pragma once

#include "common/warp.cuh"
#include "top_k/keys.cuh"

namespace jax_dsa::top_k {

constexpr __host__ __device__ uint32_t log2_of(uint32_t x) {
  return x > 1 ? 1 + log2_of(x / 2) : 0;
}

struct alignas(8) Candidate {
  uint32_t key, position;
};

inline __device__ bool beats(Candidate a, Candidate b) {
  return (uint64_t{a.key} << 32 | b.position) > (uint64_t{b.key} << 32 | a.position);
}

// A prefix sum over the block: of the threads before this one, and of all.
struct Sum {
  uint32_t before, total;
};

struct Range {
  uint32_t low, high;
  __device__ bool holds(uint32_t key) const { return key - low <= high - low; }
};

// A histogram bin, with the number of entries in the bins before it and in itself.
struct Bin {
  uint32_t index, before, count;
};

// Words are read four at a time, as a group.
inline __device__ uint4& group(uint32_t* words, uint32_t index) {
  return reinterpret_cast<uint4*>(words)[index];
}

inline __device__ uint32_t max_of(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)); }

template <typename Function>
__device__ uint4 map(uint4 v, Function f) {
  return {f(v.x), f(v.y), f(v.z), f(v.w)};
}

template <typename Function>
__device__ void for_each(uint4 v, Function f) {
  f(v.x), f(v.y), f(v.z), f(v.w);
}

inline __device__ uint32_t take_highest_bit(uint32_t& mask) {
  uint32_t bit;
  asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(mask));
  mask ^= 1u << bit;
  return bit;
}

inline __device__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename Shared>
__device__ Shared& shared_memory() {
  extern __shared__ uint4 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Every thread of the block must make each call. Each call holds a barrier.
template <uint32_t kThreadCount, bool kFilters = true>
struct Block {
  static constexpr uint32_t kThreads = kThreadCount;
  static constexpr uint32_t kWarps = kThreads / 32;
  static constexpr uint32_t kBins = 4 * kThreads;
  static constexpr uint32_t kMaxK = kThreads < 512 ? 8 * kThreads : 4096;
  static constexpr uint32_t kMaxFinalists = kThreads / 4;
  // Of the list of candidates. 512 threads then fit in 99 KB.
  static constexpr uint32_t kCapacity = kFilters ? 14 * kThreads : 4;

  struct Shared {
    union {
      uint4 chunk[kFilters ? 4 * kThreads : 1];
      Candidate winners[kMaxK];
    };
    union {
      struct {  // In order of position. kNoKey fills up a group of four.
        alignas(16) uint32_t keys[kCapacity], positions[kCapacity];
      } candidates;
      Candidate spare[kMaxK];
      uint4 samples[7][kFilters ? kThreads : 1];
    };
    alignas(16) uint32_t histogram[kBins + 4];  // Zero between uses. Bin kBins is never read.
    uint32_t finalists[32];
    uint4 broadcast_words;
    uint2 partials[2][kWarps];
    alignas(8) uint32_t marks[kFilters ? 1 : 2 * kThreads];
    uint32_t finalist_count;
    uint32_t published_count;
  };

  Shared& shared;
  const uint32_t thread = threadIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  uint32_t turn = 0;  // Alternates the partials, so that one barrier a call is enough.

  __device__ explicit Block(Shared& memory) : shared(memory) { own_bins() = {}; }

  __device__ uint4& own_bins() const { return group(shared.histogram, thread); }

  __device__ Sum sum(uint32_t x) {
    uint2* partials = shared.partials[turn ^= 1];
    const uint32_t inclusive = warp_inclusive_sum(x);
    if (lane == 31) partials[warp].x = inclusive;
    __syncthreads();
    const uint32_t partial = partials[lane % kWarps].x;
    return {inclusive - x + __reduce_add_sync(kAllLanes, lane < warp ? partial : 0),
            __reduce_add_sync(kAllLanes, lane < kWarps ? partial : 0)};
  }

  __device__ uint32_t max(uint32_t x) {
    uint2* partials = shared.partials[turn ^= 1];
    x = __reduce_max_sync(kAllLanes, x);
    if (lane == 0) partials[warp].x = x;
    __syncthreads();
    return __reduce_max_sync(kAllLanes, partials[lane % kWarps].x);
  }

  // The smallest range that holds every thread's.
  __device__ Range min_max(Range x) {
    uint2* partials = shared.partials[turn ^= 1];
    x = {__reduce_min_sync(kAllLanes, x.low), __reduce_max_sync(kAllLanes, x.high)};
    if (lane == 0) partials[warp] = {x.low, x.high};
    __syncthreads();
    const uint2 partial = partials[lane % kWarps];
    return {__reduce_min_sync(kAllLanes, partial.x), __reduce_max_sync(kAllLanes, partial.y)};
  }

  // Gives everyone the words of the one source thread. Calls need a barrier between them.
  template <typename Words>
  __device__ uint4 broadcast(bool is_source, Words words) {
    if (is_source) shared.broadcast_words = words();
    __syncthreads();
    return shared.broadcast_words;
  }

  // Finds the bin of the histogram's entry number `rank`, counted from 1, and clears the histogram.
  // One thread turns the bin into four words, which everyone gets.
  template <typename Describe>
  __device__ uint4 find_bin(uint32_t rank, Describe describe) {
    __syncthreads();
    const uint4 own = own_bins();
    own_bins() = {};
    const uint32_t own_total = own.x + own.y + own.z + own.w, before = sum(own_total).before;
    return broadcast(rank - 1 - before < own_total, [&] {
      Bin bin = {4 * thread, before, own.x};
      if (before + own.x < rank) bin = {4 * thread + 1, before + own.x, own.y};
      if (before + own.x + own.y < rank) bin = {4 * thread + 2, before + own.x + own.y, own.z};
      if (before + own_total - own.w < rank)
        bin = {4 * thread + 3, before + own_total - own.w, own.w};
      return describe(bin);
    });
  }

  __device__ void fill_last_group(uint32_t count) {
    if (thread < -count % 4) shared.candidates.keys[count + thread] = kNoKey;
  }

  // Makes a list of `count` candidates ready to read, and returns its number of groups.
  __device__ uint32_t close_list(uint32_t count) {
    fill_last_group(count);
    __syncthreads();
    return (count + 3) / 4;
  }
};

// Bins that widen with the distance below the best key, so that they suit scores of any scale.
template <uint32_t kBins>
struct WideningBins {
  static constexpr uint32_t kShift = 23 - log2_of(kBins / 32), kFirst = 0x3F800000u >> kShift;
  uint32_t best;

  __device__ uint32_t of(uint32_t key) const {
    return (__float_as_uint(__uint2float_rz(best - key + 1)) >> kShift) - kFirst;
  }

  __device__ Range keys(uint32_t bin) const {
    return {best - min(best - kLowestKey, nearest(bin + 1) - 1), best - nearest(bin)};
  }

 private:
  static __device__ uint32_t nearest(uint32_t bin) {
    return __float2uint_ru(__uint_as_float((bin + kFirst) << kShift)) - 1;
  }
};

}  // namespace jax_dsa::top_k
