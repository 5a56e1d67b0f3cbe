// Finds a scoring warpgroup's tiles of keys, and their scales. Each method takes the number of keys
// that the task has walked, and how many steps ahead of those to look.

#pragma once

#include "sm90/common/fragment.cuh"
#include "sm90/common/mbarrier.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kTileBytes = kTileKeys * kChannels;

// Where a thread stands among the scoring warpgroups.
struct Seat {
  int group;
  int own_key;  // This thread has the scores of this key of a tile, and of the one 8 further.
};

// The keys of a tile lie side by side, and one thread loads them.
template <Layout kLayout>
class KeyTiles {
  static constexpr bool kIsPaged = kLayout == Layout::kPages;

 public:
  static constexpr int kLoads = 1;

  __device__ KeyTiles(const Problem& problem, const Task& task, Seat seat)
      : problem_(problem), task_(task), seat_(seat), entry_(problem.key_entry(task.entry)) {
    if (kIsPaged) return;
    own_row_ = first_row(0) + seat.own_key, last_row_ = (entry_ + 1) * problem.columns - 1;
    // Without the shuffles, ptxas works these out again in every step.
    own_row_ = __shfl_sync(kAllLanes, own_row_, lane());
    last_row_ = __shfl_sync(kAllLanes, last_row_, lane());
  }

  __device__ void load(int walked, int ahead, uint32_t tile, uint32_t barrier) const {
    walked += ahead * kStepKeys;
    if (threadIdx.x % kWarpgroupThreads != 32 * seat_.group || walked >= task_.length()) return;
    mbarrier_arrive_expect_tx(barrier, kTileBytes);
    tma_load_rows(tile, problem_.keys, first_row(walked), barrier, cache_policy(false));
  }

  __device__ float2 scales(int walked, int ahead) const {
    if (ahead) walked = min(walked + ahead * kStepKeys, task_.length() - kStepKeys);
    const uint32_t row = kIsPaged ? max(first_row(walked), 0) + seat_.own_key : own_row_ - walked;
    return {__ldg(problem_.key_scales + min(row, last_row_)),
            __ldg(problem_.key_scales + min(row + 8, last_row_))};
  }

  __device__ bool is_absent(int walked) const { return kIsPaged && first_row(walked) < 0; }
  __device__ void move_to(int) {}

 private:
  // It is -kTileKeys if the tile is on no page.
  __device__ int first_row(int walked) const {
    const int column = task_.step_after(walked) + seat_.group * kTileKeys;
    if (!kIsPaged) return entry_ * problem_.columns + column;
    const int bits = problem_.page_bits, width = problem_.columns >> bits, place = column >> bits;
    const int page = place < width ? problem_.page_table[int64_t{entry_} * width + place] : -1;
    if (page < 0 || page >= problem_.pages) return -kTileKeys;
    return column + ((page - place) << bits);
  }

  const Problem& problem_;
  const Task& task_;
  const Seat seat_;
  const int entry_;
  uint32_t own_row_, last_row_ = UINT32_MAX;  // Of dense keys, in the first step and of all.
};

// Each warp loads the two runs whose scores it gets. Lanes 2i and 2i + 1 know those i steps ahead.
template <>
class KeyTiles<Layout::kRuns> {
  static constexpr int kRunBytes = kRunKeys * kChannels;

 public:
  static constexpr int kLoads = kTileKeys / kRunKeys;

  __device__ KeyTiles(const Problem& problem, const Task& task, Seat seat)
      : problem_(problem), task_(task), seat_(seat) {
    move_to(0);
  }

  __device__ void load(int walked, int ahead, uint32_t tile, uint32_t barrier) const {
    if (lane() / 2 != ahead || walked + ahead * kStepKeys >= task_.length()) return;
    mbarrier_arrive_expect_tx(barrier, kRunBytes);
    tma_load_rows(tile + own_run() * kRunBytes, problem_.keys, row_ * kRunKeys, barrier,
                  cache_policy(false));
  }

  __device__ float2 scales(int, int ahead) const {
    const auto scale = [&](int run) {
      const uint32_t row = __shfl_sync(kAllLanes, row_, 2 * ahead + run);
      return __ldg(problem_.key_scales + (row * kRunKeys + seat_.own_key % kRunKeys));
    };
    return {scale(0), scale(1)};
  }

  __device__ bool is_absent(int) const { return false; }

  __device__ void move_to(int walked) {
    const uint32_t column = max(task_.step_after(walked + lane() / 2 % 4 * kStepKeys), 0);
    row_ = task_.runs(problem_)[column / kRunKeys + seat_.group * kLoads + own_run()].row;
  }

 private:
  __device__ uint32_t own_run() const { return seat_.own_key / 16 * 2 + lane() % 2; }

  const Problem& problem_;
  const Task& task_;
  const Seat seat_;
  uint32_t row_;
};

}  // namespace jax_dsa::sm90::indexer_prefill
