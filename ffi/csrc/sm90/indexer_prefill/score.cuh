// Scoring. Two warpgroups share a task's queries and take its key tiles in turn, in a ping-pong
// schedule: while one has the tensor cores, the other sums the heads of its last tile.

#pragma once

#include "sm90/common/cp_async.cuh"
#include "sm90/common/fragment.cuh"
#include "sm90/common/head_sum.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/indexer_prefill/score_ring.cuh"
#include "sm90/indexer_prefill/wgmma.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kScoringThreads = 256;
constexpr int kKeyStages = 2;
constexpr int kTileBytes = kTileKeys * kChannels;

// Named barriers. Each scoring warpgroup waits for its turn at its own, kTurnBarrier + group.
constexpr int kTaskBarrier = 1, kTurnBarrier = 2;

// Each scoring warpgroup has its own ring of key tiles.
struct alignas(1024) Operands {
  uint8_t q[kTileColumns][kChannels];
  uint8_t keys[2][kKeyStages][kTileBytes];
  float weights[kTileColumns];
  uint64_t keys_full[2][kKeyStages];
};

// Which head of which query a column of the WGMMA holds. Each of four lanes gets the queries in
// an order of its own, such that the sum across them needs no select.
template <int kHeads>
__device__ inline int64_t head_at(const Task& task, int column) {
  const int query = min(column / kHeads ^ column / 2 % 4, task.queries - 1);
  return int64_t{task.first_row + query} * kHeads + column % kHeads;
}

template <int kHeads>
__device__ inline void load_queries(const Problem& problem, const Task& task, Operands& operands) {
  const int piece = threadIdx.x % 8;
#pragma unroll
  for (int column = threadIdx.x / 8, i = 0; i < 8; column += kScoringThreads / 8, ++i) {
    cp_async_or_zero(shared_address(operands.q) + swizzled(column, piece),
                     problem.q + head_at<kHeads>(task, column) * kChannels + piece * 16, true);
  }
  const int64_t head = head_at<kHeads>(task, threadIdx.x);
  operands.weights[threadIdx.x] = problem.weights[head] * problem.q_scales[head];
  cp_async_wait_all();
  fence_async_proxy();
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

// The score of the first or second of this thread's two keys, for query `4 * quad + lane % 4`.
template <int kHeads>
__device__ inline float sum_heads(const float (&dots)[128], const float (&weights)[64], int half,
                                  int quad) {
  constexpr int kTerms = kHeads / 4;
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kTerms; ++i) {
    const int own_term = head_sum_order<kTerms>(i);
#pragma unroll
    for (int query = 0; query < 4; ++query) {
      const int term = (4 * quad + query) * kTerms + own_term;
      const float dot = dots[term / 2 * 4 + 2 * half + term % 2];
      sums[query] = fmaf(relu(dot), weights[term], sums[query]);
    }
  }
  const float own = sums[0] + __shfl_xor_sync(kAllLanes, sums[1], 1);
  const float other = sums[2] + __shfl_xor_sync(kAllLanes, sums[3], 1);
  return own + __shfl_xor_sync(kAllLanes, other, 2);
}

// A key on an unmapped page gets a score with the bits `kAbsentBits`.
template <int kHeads, bool kPaged, int kAbsentBits, int kQueries = kTileColumns / kHeads>
__device__ inline void score(const Problem& problem, Operands& operands,
                             ScoreRing<kQueries>& ring) {
  const int group = warpgroup(), lane = threadIdx.x % 32;
  const bool issues_tma = threadIdx.x % kWarpgroupThreads == 32 * group;
  // Without the shuffles, ptxas works these out again in every step.
  const int own_key = __shfl_sync(kAllLanes, accumulator_row(0), lane);  // And the one 8 further.
  const int own_place =
      __shfl_sync(kAllLanes, lane % 4 * (kStepKeys + 8) + group * kTileKeys + own_key, lane);
  const uint32_t tiles = shared_address(operands.keys[group]);
  const uint32_t barriers = shared_address(operands.keys_full[group]);
  const uint64_t policy = cache_policy(false);
  PipelineState<kKeyStages> key_consumer, key_producer;
  typename ScoreRing<kQueries>::State score_producer;
  if (group == 1) named_barrier_arrive(kTurnBarrier, kScoringThreads);

  for_each_task<kQueries>(problem, [&](const Task& task) {
    if (task.seen.start == task.seen.end) return;
    const int entry = task.entry + (problem.first_entry ? *problem.first_entry : 0);
    const int start = task.seen.start + group * kTileKeys;
    const int last_row = kPaged ? INT32_MAX : (entry + 1) * problem.columns - 1;
    const auto load_keys = [&](int column) {
      if (column >= task.seen.end) return;
      if (issues_tma) {
        const uint32_t full = barriers + 8 * key_producer.stage;
        mbarrier_arrive_expect_tx(full, kTileBytes);
        tma_load_rows(tiles + key_producer.stage * kTileBytes, problem.keys,
                      tile_row<kPaged>(problem, entry, column), full, policy);
      }
      key_producer.advance();
    };

    named_barrier_sync(kTaskBarrier, kScoringThreads);  // The last task's WGMMAs are done.
    load_keys(start);
    load_queries<kHeads>(problem, task, operands);
    named_barrier_sync(kTaskBarrier, kScoringThreads);
    float weights[64];
#pragma unroll
    for (int i = 0; i < 64; ++i) weights[i] = operands.weights[i / 2 * 8 + lane % 4 * 2 + i % 2];

    for (int column = start; column < task.seen.end; column += kStepKeys) {
      float dots[128];
      mbarrier_wait(barriers + 8 * key_consumer.stage, key_consumer.phase);
      named_barrier_sync(kTurnBarrier + group, kScoringThreads);
      start_tile_wgmmas(dots, MatrixDescriptor(tiles + key_consumer.stage * kTileBytes),
                        MatrixDescriptor(shared_address(operands.q)));
      named_barrier_arrive(kTurnBarrier + 1 - group, kScoringThreads);

      // Having taken the turn together, all four warps are done with the tile before this one.
      load_keys(column + kStepKeys);
      key_consumer.advance();
      const int row = tile_row<kPaged>(problem, entry, column);
      const bool is_absent = kPaged && row < 0;
      float scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        scales[half] =
            __ldg(problem.key_scales + min((is_absent ? 0 : row) + own_key + 8 * half, last_row));
      }
      auto& stage = ring.stages[score_producer.stage];
      mbarrier_wait(shared_address(&stage.empty), score_producer.phase ^ 1);

      wait_for_tile_wgmmas(dots);
#pragma unroll
      for (int quad = 0; quad < kQueries / 4; ++quad) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float score = sum_heads<kHeads>(dots, weights, half, quad) * scales[half];
          stage.scores[4 * quad][own_place + 8 * half] =
              is_absent ? __int_as_float(kAbsentBits) : score;
        }
      }
      mbarrier_arrive_as_warp(shared_address(&stage.full));
      score_producer.advance();
    }
  });
  // Takes the last turn that was offered.
  if (group == 0) named_barrier_sync(kTurnBarrier, kScoringThreads);
}

}  // namespace jax_dsa::sm90::indexer_prefill
