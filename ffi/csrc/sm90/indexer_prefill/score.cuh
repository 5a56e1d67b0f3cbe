// Scoring. Two warpgroups share a task's queries and take its key tiles in turn: while one has the
// tensor cores, the other sums the heads of its last product.

#pragma once

#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::indexer {

constexpr int kScoringThreads = 256;
constexpr int kKeyStages = 2;
constexpr int kTileBytes = kTileKeys * kChannels;
constexpr int kTaskBarrier = 1, kTurnBarrier = 2;  // The second warpgroup's turn is the next one.

struct alignas(1024) Operands {
  uint8_t q[kTileColumns][kChannels];
  uint8_t keys[2][kKeyStages][kTileBytes];
  float weights[kTileColumns];
  uint64_t loaded[2][kKeyStages];
};

// Which head of which query a column of the product holds. Each of four lanes gets the queries in
// an order of its own, such that the sum across them needs no select.
template <int kHeads>
__device__ inline int64_t head_at(const Task& task, int column) {
  const int query = min(column / kHeads ^ column / 2 % 4, task.queries - 1);
  return int64_t{task.first_row + query} * kHeads + column % kHeads;
}

template <int kHeads>
__device__ inline void load_queries(const Problem& problem, const Task& task, Operands& operands) {
  const int part = threadIdx.x % 8;
#pragma unroll
  for (int column = threadIdx.x / 8, i = 0; i < 8; column += kScoringThreads / 8, ++i) {
    copy_or_zero(shared_address(operands.q) + swizzled(column, part),
                 problem.q + head_at<kHeads>(task, column) * kChannels + part * 16, true);
  }
  const int64_t head = head_at<kHeads>(task, threadIdx.x);
  operands.weights[threadIdx.x] = problem.weights[head] * problem.q_scales[head];
  asm volatile("cp.async.wait_all;" ::: "memory");
  publish_to_products();
}

// The row of `problem.keys` at which a tile begins, or -kTileKeys if there is no such tile.
template <bool kPaged>
__device__ inline int tile_row(const Problem& problem, int entry, int column) {
  if (!kPaged) return entry * problem.columns + column;
  const int width = problem.columns >> problem.page_bits, place = column >> problem.page_bits;
  const int page = place < width ? problem.page_table[int64_t{entry} * width + place] : -1;
  if (page < 0 || page >= problem.pages) return -kTileKeys;
  return column + ((page - place) << problem.page_bits);
}

__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// The scores of one row of the product, for query `4 * group + lane % 4`. The order of this sum is
// that of `sum_heads` in kernels/head_sum.py, so the bits are the same.
template <int kHeads>
__device__ inline float sum_heads(const float (&dots)[128], const float (&weights)[64], int half,
                                  int group) {
  constexpr int kTerms = kHeads / 4;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kTerms; ++i) {
    const int reversed = (i % 2 * 8 + i / 2 % 2 * 4 + i / 4 % 2 * 2 + i / 8) * kTerms / 16;
#pragma unroll
    for (int query = 0; query < 4; ++query) {
      const int term = (4 * group + query) * kTerms + reversed;
      const float dot = dots[term / 2 * 4 + 2 * half + term % 2];
      sums[query] = fmaf(relu(dot), weights[term], sums[query]);
    }
  }
  const float own = sums[0] + __shfl_xor_sync(kWholeWarp, sums[1], 1);
  const float other = sums[2] + __shfl_xor_sync(kWholeWarp, sums[3], 1);
  return own + __shfl_xor_sync(kWholeWarp, other, 2);
}

// A key on an unmapped page gets a score with the bits `kAbsentBits`.
template <int kHeads, bool kPaged, int kAbsentBits, int kQueries = kTileColumns / kHeads>
__device__ inline void score(const Problem& problem, Operands& operands,
                             ScoreRing<kQueries>& ring) {
  const int side = warpgroup(), lane = threadIdx.x % 32;
  const bool is_loader = threadIdx.x % kWarpgroup == 32 * side;
  // Without the shuffles, the assembler works these out again in every step.
  const int own_key = __shfl_sync(kWholeWarp, result_row(0), lane);  // And the one 8 further.
  const int own_place =
      __shfl_sync(kWholeWarp, lane % 4 * (kStepKeys + 8) + side * kTileKeys + own_key, lane);
  const uint32_t tiles = shared_address(operands.keys[side]);
  const uint32_t barriers = shared_address(operands.loaded[side]);
  const uint64_t policy = cache_policy(false);
  Cursor<kKeyStages> stage, request;
  Cursor<ScoreRing<kQueries>::kSteps> at;
  if (side == 1) pass_threads(kTurnBarrier, kScoringThreads);

  for_each_task<kQueries>(problem, [&](const Task& task) {
    if (task.seen.start == task.seen.end) return;
    const int entry = task.entry + (problem.first_entry ? *problem.first_entry : 0);
    const int start = task.seen.start + side * kTileKeys;
    const int last_row = kPaged ? INT32_MAX : (entry + 1) * problem.columns - 1;
    const auto load_keys = [&](int column) {
      if (column >= task.seen.end) return;
      if (is_loader) {
        const uint32_t loaded = barriers + 8 * request.slot;
        arrive_expecting(loaded, kTileBytes);
        copy_rows(tiles + request.slot * kTileBytes, problem.keys,
                  tile_row<kPaged>(problem, entry, column), loaded, policy);
      }
      request.advance();
    };

    sync_threads(kTaskBarrier, kScoringThreads);  // The last task's products are done.
    load_keys(start);
    load_queries<kHeads>(problem, task, operands);
    sync_threads(kTaskBarrier, kScoringThreads);
    float weights[64];
#pragma unroll
    for (int i = 0; i < 64; ++i) weights[i] = operands.weights[i / 2 * 8 + lane % 4 * 2 + i % 2];

    for (int column = start; column < task.seen.end; column += kStepKeys) {
      float dots[128];
      wait(barriers + 8 * stage.slot, stage.parity);
      sync_threads(kTurnBarrier + side, kScoringThreads);
      start_product(dots, Matrix(tiles + stage.slot * kTileBytes),
                    Matrix(shared_address(operands.q)));
      pass_threads(kTurnBarrier + 1 - side, kScoringThreads);

      // Having taken the turn together, all four warps are done with the tile before this one.
      load_keys(column + kStepKeys);
      stage.advance();
      const int row = tile_row<kPaged>(problem, entry, column);
      const bool is_absent = kPaged && row < 0;
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales[half] =
            __ldg(problem.key_scales + min((is_absent ? 0 : row) + own_key + 8 * half, last_row));
      }
      auto& step = ring.steps[at.slot];
      wait(shared_address(&step.drained), at.parity ^ 1);

      finish_product(dots);
#pragma unroll
      for (int group = 0; group < kQueries / 4; ++group) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float score = sum_heads<kHeads>(dots, weights, half, group) * scales[half];
          step.scores[4 * group][own_place + 8 * half] =
              is_absent ? __int_as_float(kAbsentBits) : score;
        }
      }
      arrive_as_warp(shared_address(&step.filled));
      at.advance();
    }
  });
  if (side == 0) sync_threads(kTurnBarrier, kScoringThreads);  // Takes the last turn offered.
}

}  // namespace jax_dsa::indexer
