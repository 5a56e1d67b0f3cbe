// What becomes of a tile of dot products. Each is made anew for a task, by every consumer thread.

#pragma once

#include "sm90/attention_common/softmax.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/indexer_loss/task.cuh"

namespace jax_dsa::sm90::attention::loss {

using Dots = float[kTileKeys / 2];

constexpr int kConsumerWarps = kRows / 16;

// Each warp's sum over its 16 rows. Tiles take turns with the two buffers.
using WarpSums = float[2][kConsumerWarps][kTileKeys];

// One of this thread's two rows of the task.
__device__ inline int task_row(int i) { return thread() / 32 * 16 + lane() / 4 + 8 * i; }

// Finds each head's log-sum-exp.
class LseEpilogue {
 public:
  __device__ LseEpilogue(const Problem& problem, const Task& task)
      : problem_(problem),
        task_(task),
        window_(task.window(problem, task_row(0) >> problem.member_bits)) {}

  __device__ void add(Dots& dots, int first, WarpSums&, int) {
    uint32_t counts[kTileKeys / 32];  // A bit for each column.
#pragma unroll
    for (int part = 0; part < kTileKeys / 32; ++part) {
      const int column = first + 32 * part + lane();
      counts[part] =
          __ballot_sync(kAllLanes, column >= window_.start && column < window_.end &&
                                       task_.key_in(problem_, column) < problem_.key_count);
    }
    if (~(counts[0] & counts[1] & counts[2] & counts[3])) {
#pragma unroll
      for (uint32_t& bits : counts) bits >>= lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < kTileKeys / 2; ++i) {
        if (!(counts[i / 16] & 1u << (i % 16 / 4 * 8 + i % 2))) dots[i] = -INFINITY;
      }
    }
    float rescale[2];
    softmax_.add(dots, rescale, problem_.scale * kLog2E);
  }

  __device__ void finish() const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t head = task_.head_in(problem_, task_row(i));
      softmax_.finish(i, problem_.out, nullptr, head != kAbsent,
                      [&] { return int64_t{task_.first_row} * problem_.heads + head; });
    }
  }

 private:
  const Problem& problem_;
  const Task& task_;
  const Window window_;
  OnlineSoftmax softmax_;
};

// Finds each key's attention. Columns never mix, so those that do not count need no mask.
class AttentionEpilogue {
 public:
  __device__ AttentionEpilogue(const Problem& problem, const Task& task)
      : problem_(problem), task_(task) {
    const float* lse = problem.lse + int64_t{task.first_row} * problem.heads;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t head = task.head_in(problem, task_row(i));
      shifts_[i] = head == kAbsent ? INFINITY : lse[head] * kLog2E;
    }
  }

  __device__ void add(Dots& dots, int first, WarpSums& buffers, int buffer) const {
    const auto weight = [&](int i) {
      return fast_exp2(dots[i] * (problem_.scale * kLog2E) - shifts_[i / 2 % 2]);
    };
    float sums[kTileKeys / 4];
#pragma unroll
    for (int i = 0; i < kTileKeys / 4; ++i) {
      sums[i] = weight(i / 2 * 4 + i % 2) + weight(i / 2 * 4 + i % 2 + 2);
    }
    fold<16>(sums);
    fold<8>(sums);
    fold<4>(sums);
    const uint32_t to = shared_address(buffers[buffer][thread() / 32]) + lane() / 4 * 64;
    store_pair(to + lane() % 4 * 8, {sums[0], sums[1]});
    store_pair(to + lane() % 4 * 8 + 32, {sums[2], sums[3]});

    // The first warpgroup need not wait, so the two drift apart and cover each other's epilogues.
    if (thread() < kWarpgroupThreads) return named_barrier_arrive(kSumsBarrier + buffer, 2 * kRows);
    named_barrier_sync(kSumsBarrier + buffer, 2 * kRows);
    write(buffers[buffer], first);
  }

  __device__ void finish() const {}

 private:
  static constexpr int kSumsBarrier = 1;  // There is one for each buffer.

  // Lanes `kCount` apart split the first `2 * kCount` columns between them, and add up their rows.
  template <int kCount>
  static __device__ void fold(float (&sums)[kTileKeys / 4]) {
    const bool is_upper = lane() & kCount;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float given = is_upper ? sums[i] : sums[i + kCount];
      sums[i] = (is_upper ? sums[i + kCount] : sums[i]) + __shfl_xor_sync(kAllLanes, given, kCount);
    }
  }

  __device__ void write(const float (&sums)[kConsumerWarps][kTileKeys], int first) const {
    const int place = thread() % kTileKeys;
    if (first + place >= task_.seen.end) return;
    float* const out = problem_.out + int64_t{task_.first_row} * problem_.columns + first + place;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kConsumerWarps; ++warp) {
      total += sums[warp][place];
      const int member = 16 * warp >> problem_.member_bits;
      if (16 * (warp + 1) >> problem_.member_bits == member) continue;
      if (member < task_.members) out[int64_t{member} * problem_.columns] = total;
      total = 0;
    }
  }

  const Problem& problem_;
  const Task& task_;
  float shifts_[2];
};

}  // namespace jax_dsa::sm90::attention::loss
