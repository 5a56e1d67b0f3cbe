// Scoring. Two warpgroups share a task's queries and take its key tiles in turn, in a ping-pong
// schedule: while one has the tensor cores, the other sums the heads of its last tile.

#pragma once

#include "sm90/common/named_barrier.cuh"
#include "sm90/indexer_prefill/key_tiles.cuh"
#include "sm90/indexer_prefill/queries.cuh"
#include "sm90/indexer_prefill/score_ring.cuh"
#include "sm90/indexer_prefill/wgmma.cuh"

namespace jax_dsa::sm90::indexer_prefill {

// Named barriers. Each scoring warpgroup waits for its turn at its own, kTurnBarrier + group.
constexpr int kTaskBarrier = 1, kTurnBarrier = 2;

// Each scoring warpgroup has its own ring of key tiles.
template <int kColumns>
struct Operands {
  static constexpr int kKeyStages = kColumns == 256 ? 2 : 3;

  uint8_t q[kColumns][kChannels];
  uint8_t keys[2][kKeyStages][kTileBytes];
  alignas(16) float weights[kColumns];  // By query and head.
  uint64_t keys_full[2][kKeyStages];
};

// Sums each chain of a part's dots, for this thread's two keys. `x + |x|` is twice the ReLU, and
// runs on other units. So `kMixesUnits` takes it for the odd terms, whose weights must be halved.
template <int kChainTerms, int kTerms, bool kMixesUnits>
__device__ inline void sum_chains(const float (&dots)[2 * kTerms], const float* weights,
                                  float2* chains) {
#pragma unroll
  for (int i = 0; i < kChainTerms; ++i) {
#pragma unroll
    for (int chain = 0; chain < kTerms / kChainTerms; ++chain) {
      const int term = chain * kChainTerms + i, at = term / 2 * 4 + term % 2;
      const auto passed = [&](float x) { return kMixesUnits && term % 2 ? x + fabsf(x) : relu(x); };
      const float2 sum = i ? chains[chain] : float2{};
      chains[chain] = {fmaf(passed(dots[at]), weights[term], sum.x),
                       fmaf(passed(dots[at + 2]), weights[term], sum.y)};
    }
  }
}

// Does nothing if that would lose a bit of one. All the scoring warps decide alike.
template <int kCount>
__device__ inline bool halve_odd_weights(float (&weights)[kCount]) {
  bool is_exact = true;
#pragma unroll
  for (int i = 1; i < kCount; i += 2) is_exact &= weights[i] * 0.5f * 2 == weights[i];
  is_exact = __all_sync(kAllLanes, is_exact);
#pragma unroll
  for (int i = 1; i < kCount; i += 2) weights[i] *= is_exact ? 0.5f : 1;
  return is_exact;
}

// One thread of a scoring warpgroup. A key on no page gets a score with the bits `kAbsentBits`.
template <int kHeads, int kQueries, Layout kLayout, int kAbsentBits>
class Scorer {
  using Inputs = Operands<kHeads * kQueries>;
  static constexpr int kOwnHeads = kHeads * kQueries / 4, kKeyStages = Inputs::kKeyStages;
  // A wide tile comes in two parts, so that the first is summed while the second is multiplied.
  static constexpr int kParts = kOwnHeads == 64 ? 2 : 1, kTerms = kOwnHeads / kParts;
  static constexpr bool kLoadsScalesEarly = kParts == 1;  // A narrow tile's WGMMAs are too brief.

 public:
  __device__ Scorer(const Problem& problem, Inputs& operands, ScoreRing<kQueries>& ring)
      : problem_(problem), operands_(operands), ring_(ring) {}

  __device__ void run() {
    if (group_ == 1) named_barrier_arrive(kTurnBarrier, kScoringThreads);
    for_each_task<kQueries>(problem_, [&](const Task& task) {
      if (task.length()) score(task);
    });
    // Takes the last turn that was offered.
    if (group_ == 0) named_barrier_sync(kTurnBarrier, kScoringThreads);
  }

 private:
  __device__ void score(const Task& task) {
    KeyTiles<kLayout> keys(problem_, task, {group_, own_key_});
    named_barrier_sync(kTaskBarrier, kScoringThreads);  // The last task's WGMMAs are done.
#pragma unroll
    for (int ahead = 0; ahead < kKeyStages - 1; ++ahead) load_keys(keys, 0, ahead);
    QueryLoader<kHeads, kQueries>(problem_, task).load(operands_.q[0], operands_.weights);
    named_barrier_sync(kTaskBarrier, kScoringThreads);
    float weights[kOwnHeads];
#pragma unroll
    for (int i = 0; i < kOwnHeads; ++i) {
      weights[i] = operands_.weights[(i / kHeads * 4 + lane_ % 4) * kHeads + i % kHeads];
    }
    // With other numbers of heads, mixing gains nothing.
    if (kHeads == 32 && halve_odd_weights(weights)) return walk<true>(task, keys, weights);
    walk<false>(task, keys, weights);
  }

  __device__ void load_keys(const KeyTiles<kLayout>& keys, int walked, int ahead) const {
    const uint32_t stage = static_cast<uint32_t>(state_.stage + ahead) % kKeyStages;
    keys.load(walked, ahead, tiles_ + stage * kTileBytes, barriers_ + 8 * stage);
  }

  template <bool kMixesUnits>
  __device__ void walk(const Task& task, KeyTiles<kLayout>& keys, const float* weights) {
    float2 next_scales = kLoadsScalesEarly ? keys.scales(0, 0) : float2{};
#pragma unroll 1
    for (int walked = 0; walked < task.length(); walked += kStepKeys) {
      float dots[kParts][2 * kTerms];
      mbarrier_wait(barriers_ + 8 * state_.stage, state_.phase);
      named_barrier_sync(kTurnBarrier + group_, kScoringThreads);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        start_tile_wgmmas(dots[part], MatrixDescriptor(tiles_ + state_.stage * kTileBytes),
                          MatrixDescriptor(shared_address(operands_.q[4 * kTerms * part])));
      }
      named_barrier_arrive(kTurnBarrier + 1 - group_, kScoringThreads);

      // Having taken the turn together, all four warps are done with the tile before this one.
      load_keys(keys, walked, kKeyStages - 1);
      state_.advance();
      const bool is_absent = keys.is_absent(walked);
      const float2 scales = kLoadsScalesEarly ? next_scales : keys.scales(walked, 0);
      if (kLoadsScalesEarly) next_scales = keys.scales(walked, 1);

      float2 chains[kQueries];
      wgmma_wait<kParts - 1>(dots[0]);
      sum_chains<kHeads / 4, kTerms, kMixesUnits>(dots[0], weights, chains);
      keys.move_to(walked + kStepKeys);
      // With the ring's wait just here, ptxas cannot put off those sums until both parts are done.
#pragma unroll
      for (int i = 0; i < kQueries / kParts; ++i) {
        asm volatile("" : "+f"(chains[i].x), "+f"(chains[i].y));
      }
      auto& stage = ring_.wait_until_empty();
      if (kQueries == 8) store(stage.scores[0], chains, scales, is_absent);
      if constexpr (kParts == 2) {
        wgmma_wait<0>(dots[1]);
        sum_chains<kHeads / 4, kTerms, kMixesUnits>(dots[1], weights + kTerms,
                                                    chains + kQueries / 2);
      }
      store(stage.scores[kQueries - 4], chains + kQueries - 4, scales, is_absent);
      ring_.mark_full();
    }
  }

  // Joins the four chains of this thread's query among four.
  __device__ void store(float* rows, const float2* x, float2 scales, bool is_absent) const {
    const float absent = __int_as_float(kAbsentBits);
    rows[own_place_] = is_absent ? absent : ((x[0].x + x[1].x) + (x[2].x + x[3].x)) * scales.x;
    rows[own_place_ + 8] = is_absent ? absent : ((x[0].y + x[1].y) + (x[2].y + x[3].y)) * scales.y;
  }

  const Problem& problem_;
  Inputs& operands_;
  ScoreRing<kQueries>& ring_;
  PipelineState<kKeyStages> state_;
  const int group_ = warpgroup(), lane_ = threadIdx.x % 32;
  const uint32_t tiles_ = shared_address(operands_.keys[group_]);
  const uint32_t barriers_ = shared_address(operands_.keys_full[group_]);
  // Without the shuffles, ptxas works these out again in every step.
  const int own_key_ = __shfl_sync(kAllLanes, accumulator_row(0), lane_);
  const int own_place_ =
      __shfl_sync(kAllLanes, lane_ % 4 * (kStepKeys + 8) + group_ * kTileKeys + own_key_, lane_);
};

}  // namespace jax_dsa::sm90::indexer_prefill
