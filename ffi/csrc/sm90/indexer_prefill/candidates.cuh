// Each query's candidate blocks, and the mask that they make over a short walk.

#pragma once

#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

struct Candidates {
  const int32_t* blocks;  // [rows, count], or null.
  int count, block_runs;

  __host__ __device__ int keys() const { return count * block_runs * kRunKeys; }

  // Calls visit(run) for each run of `row` that holds one of the `keys`. `kThreads` share the work.
  template <int kThreads, int kAtOnce, typename Visit>
  __device__ void for_each_run(int row, Window keys, Visit visit) const {
    const int low = keys.start / kRunKeys, high = (keys.end + kRunKeys - 1) / kRunKeys;
    const int places = keys.start < keys.end ? count : 0;
    const int32_t* own = blocks + int64_t{row} * count;
    // Every thread takes each loop equally often, or ptxas would give up its uniform registers.
#pragma unroll 1
    for (int first = 0; first < places; first += kAtOnce * kThreads) {
      int runs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int place = first + i * kThreads + threadIdx.x % kThreads;
        const uint32_t block = place < count ? own[place] : -1;
        runs[i] = min(uint64_t{block} * block_runs, uint64_t{1} << 30);
      }
#pragma unroll 1
      for (int passed = 0; passed < min(block_runs, high - low); ++passed) {
#pragma unroll
        for (const int start : runs) {
          const int run = max(start, low) + passed;
          if (run < min(start + block_runs, high)) visit(run);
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
    candidates.for_each_run<32, 8>(row, window, [&](int run) {
      const uint32_t place = end / kRunKeys - 1 - run;
      atomicOr(words_ + place / 32, 1u << place % 32);
    });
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
