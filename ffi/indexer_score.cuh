// Scoring. Two warpgroups share a task's queries and take its key tiles in turn: while one has the
// tensor cores, the other sums the heads of its last product.

#pragma once

#include "indexer_task.cuh"

#ifndef RELU
#define RELU 0
#endif
#ifndef STAGES
#define STAGES 3
#endif

namespace jax_dsa::indexer {

constexpr int kScoringThreads = 256;
constexpr int kKeyStages = STAGES;
constexpr int kTileBytes = kTileKeys * kChannels;
constexpr int kTaskBarrier = 1, kTurnBarrier = 2;  // The second warpgroup's turn is the next one.

struct alignas(1024) Operands {
  uint8_t q[kTileColumns][kChannels];
  uint8_t keys[2][kKeyStages][kTileBytes];
  float weights[kTileColumns];
  PhaseBarrier loaded[2][kKeyStages];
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
    copy_16_bytes(&operands.q[column][(part ^ column % 8) * 16],
                  problem.q + head_at<kHeads>(task, column) * kChannels + part * 16);
  }
  const int64_t head = head_at<kHeads>(task, threadIdx.x);
  operands.weights[threadIdx.x] = problem.weights[head] * problem.q_scales[head] * (RELU ? 0.5f : 1.f);
  finish_copies();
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
  if (RELU) return x + fabsf(x);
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

template <int kHeads, bool kPaged, int kQueries = kTileColumns / kHeads>
__device__ inline void score(const Problem& problem, Operands& operands,
                             ScoreRing<kQueries>& ring) {
  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0), lane = threadIdx.x % 32;
  const int own_key = threadIdx.x / 32 % 4 * 16 + lane / 4;  // And the one 8 further.
  const bool is_loader = threadIdx.x % 128 == 0;
  Cursor<kKeyStages> stage;
  Cursor<ScoreRing<kQueries>::kSteps> step;
  if (warpgroup == 1) arrive_named(kTurnBarrier, kScoringThreads);

  for_each_task<kQueries>(problem, [&](const Task& task) {
    if (task.seen.start == task.seen.end) return;
    const int entry = task.entry + (problem.first_entry ? *problem.first_entry : 0);
    const int start = task.seen.start + warpgroup * kTileKeys;
    const auto load_keys = [&](int slot, int column) {
      if (!is_loader || column >= task.seen.end) return;
      copy_tile(operands.keys[warpgroup][slot % kKeyStages], kTileBytes, problem.keys,
                tile_row<kPaged>(problem, entry, column),
                operands.loaded[warpgroup][slot % kKeyStages]);
    };

    sync_named(kTaskBarrier, kScoringThreads);  // The last task's products are done.
    for (int i = 0; i < kKeyStages - 1; ++i) load_keys(stage.slot + i, start + i * kStepKeys);
    load_queries<kHeads>(problem, task, operands);
    sync_named(kTaskBarrier, kScoringThreads);
    float weights[64];
#pragma unroll
    for (int i = 0; i < 64; ++i) weights[i] = operands.weights[i / 2 * 8 + lane % 4 * 2 + i % 2];

    int free_slot = (stage.slot + kKeyStages - 1) % kKeyStages;
    for (int column = start; column < task.seen.end; column += kStepKeys) {
      float dots[128];
      operands.loaded[warpgroup][stage.slot].wait(stage.parity);
#ifdef FREE
      sync_named(4 + warpgroup, 128);
#else
      sync_named(kTurnBarrier + warpgroup, kScoringThreads);
#endif
      start_product(dots, tile_descriptor(operands.keys[warpgroup][stage.slot]),
                    tile_descriptor(operands.q));
#ifndef FREE
      arrive_named(kTurnBarrier + 1 - warpgroup, kScoringThreads);
#endif

      // Having taken the turn together, all four warps are done with the tile before this one.
      load_keys(free_slot, column + (kKeyStages - 1) * kStepKeys);
      free_slot = stage.slot;
      stage.advance();
      const int row = tile_row<kPaged>(problem, entry, column);
      const bool is_absent = kPaged && row < 0;
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = own_key + 8 * half;
        const bool exists = !is_absent && column + key < problem.columns;
        scales[half] = exists ? __ldg(problem.key_scales + row + key) : 0;
      }
      ring.drained[step.slot].wait(step.parity ^ 1);

      finish_product(dots);
#pragma unroll
      for (int group = 0; group < kQueries / 4; ++group) {
        float* scores = ring.scores[step.slot][4 * group + lane % 4] + warpgroup * kTileKeys;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float score = sum_heads<kHeads>(dots, weights, half, group) * scales[half];
          scores[own_key + 8 * half] = is_absent ? __int_as_float(kAbsentBits) : score;
        }
      }
      __syncwarp();
      if (lane == 0) ring.filled[step.slot].arrive();
      step.advance();
    }
  });
  if (warpgroup == 0) sync_named(kTurnBarrier, kScoringThreads);  // Takes the last turn offered.
}

}  // namespace jax_dsa::indexer
