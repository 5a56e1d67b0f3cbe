// Each query's candidate blocks, and the mask that they make over a short walk.

#pragma once

#include "sm90/common/tma.cuh"
#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

struct Candidates {
  static constexpr int kLineBlocks = 32;  // In a line of the cache.

  const int32_t* blocks;  // [rows, count], or null.
  int count, block_runs;

  __host__ __device__ int keys() const { return count * block_runs * kRunKeys; }

  // For each run of `row` that holds one of the `keys`, sets the bit `bit_of(run)` of `marks`, in
  // shared memory. `kThreads` share the work.
  template <int kThreads, int kAtOnce, typename BitOf>
  __device__ void mark_runs(int row, Window keys, uint32_t* marks, BitOf bit_of) const {
    const uint32_t low = keys.start / kRunKeys, high = (keys.end + kRunKeys - 1) / kRunKeys;
    const int places = keys.start < keys.end ? count : 0, thread = threadIdx.x % kThreads;
    const uint32_t beyond = 1u << 30 >> __ffs(block_runs);  // A block past all the keys.
    const int32_t* own = blocks + int64_t{row} * count;
    // Every thread takes each loop equally often, or ptxas would give up its uniform registers.
#pragma unroll 1
    for (int first = 0; first < places; first += kLineBlocks * kThreads) {
      prefetch_sector(own + min(first + kLineBlocks * thread, count - 1));
    }
#pragma unroll 1
    for (int first = 0; first < places; first += kAtOnce * kThreads) {
      uint32_t runs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        // Neighbouring blocks go to one thread, since atomics on one word take turns.
        const int place = first + kAtOnce * thread + i;
        runs[i] = min(uint32_t(place < count ? own[place] : -1), beyond) * block_runs - low;
      }
#pragma unroll 1
      for (uint32_t passed = 0; passed < min(uint32_t(block_runs), high); ++passed) {
#pragma unroll
        for (const uint32_t run : runs) {
          // A branch would keep these from overlapping, so a thread with no run adds nothing to a
          // word of its own.
          const bool is_seen = run + passed < high - low;
          const uint32_t bit = is_seen ? bit_of(low + run + passed) : 32 * thread;
          atomicOr(marks + bit / 32, uint32_t{is_seen} << bit % 32);
        }
      }
    }
  }
};

// A bit for each run, in the order of the walk. A whole warp calls each method.
class CandidateMask {
 public:
  static constexpr int kLongestWalk = 32768;

  // The walk begins before the column `end`.
  __device__ void fill(const Candidates& candidates, int row, Window window, int end) {
#pragma unroll
    for (int i = 0; i < kWords; i += 32) words_[i + lane()] = 0;
    __syncwarp();
    candidates.mark_runs<32, 8>(row, window, words_,
                                [&](int run) { return end / kRunKeys - 1 - run; });
    __syncwarp();
  }

  // Its lowest bits are those of the step that comes after `walked` keys.
  __device__ uint32_t of_step(uint32_t walked) const {
    return words_[walked / kRunKeys / 32] >> walked / kRunKeys % 32;
  }

 private:
  static constexpr int kWords = kLongestWalk / kRunKeys / 32;
  uint32_t words_[kWords];
};

}  // namespace jax_dsa::sm90::indexer_prefill
