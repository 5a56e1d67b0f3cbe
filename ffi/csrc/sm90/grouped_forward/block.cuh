// The forward pass with grouped heads. README.md explains the design.
//
// One warpgroup gathers keys and values into two rings. Two others have 64 rows each, and take
// turns on the tensor cores, so that one finds its softmax during the other's products.

#pragma once

#include "sm90/attention_common/softmax.cuh"
#include "sm90/common/mbarrier.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/grouped_common/walk.cuh"

namespace jax_dsa::sm90::attention::grouped {

struct ForwardProblem : Problem {
  const float* sinks;  // [entries, queries, groups, heads] or null
  char* out;           // As q, with the values' channels.
  float* lse;          // As sinks.
};

// Hands the stages of a ring from the producer to both consumers, and back.
template <int kStages>
struct RingBarriers {
  uint64_t full[kStages], empty[kStages];

  __device__ void init() {
    if (threadIdx.x >= kStages) return;
    mbarrier_init(shared_address(full + threadIdx.x), kWarpgroupThreads);
    mbarrier_init(shared_address(empty + threadIdx.x), 2 * kWarpgroupArrivals);
  }

  __device__ int take(PipelineState<kStages>& state) const {
    const int stage = state.stage;
    mbarrier_wait(shared_address(full + stage), state.phase);
    fence_async_proxy();
    state.advance();
    return stage;
  }

  // `load(stage)` starts this thread's copies.
  template <typename Load>
  __device__ void fill(PipelineState<kStages>& state, Load load) const {
    mbarrier_wait(shared_address(empty + state.stage), state.phase ^ 1);
    load(state.stage);
    mbarrier_arrive_after_cp_async(shared_address(full + state.stage));
    state.advance();
  }

  __device__ void release(int stage) const {
    mbarrier_arrive_as_warp(shared_address(empty + stage));
  }
};

template <typename Element, typename W>
class ForwardBlock {
  static constexpr int kChannels = W::kKey, kValueChannels = W::kValue;
  static constexpr int kKeys = kValueChannels > 128 ? 64 : 128;
  static constexpr int kKeyStages = kKeys * kChannels > 128 * 128 ? 2 : 3;
  static constexpr int kValueStages = kChannels > 128 ? 2 : 3;
  static constexpr int kBlockBarrier = 1, kTurnBarrier = 2;  // There is a turn for each consumer.

 public:
  using Problem = ForwardProblem;
  static constexpr int kRows = 128, kThreads = 3 * kWarpgroupThreads;

  struct Shared {
    Matrix<kRows, kChannels> q;
    Matrix<kKeys, kChannels> keys[kKeyStages];
    Matrix<kKeys, kValueChannels> values[kValueStages];
    RingBarriers<kKeyStages> key_ring;
    RingBarriers<kValueStages> value_ring;
    uint32_t is_spoilt;
  };

  __device__ static void run(const Problem& problem) {
    Shared& shared = block_memory<Shared>();
    shared.key_ring.init();
    shared.value_ring.init();
    if (threadIdx.x == 0) shared.is_spoilt = 0;
    __syncthreads();
    const Task task(problem);
    if (const int role = warpgroup(); role == 2) {
      shrink_registers<56>();
      task.load_queries<W>(shared.q, 32 * warp());  // They land before the first keys do.
      Producer producer{problem, task, shared};
      walk_until_exact(task,
                       [&](int only) { return is_spoilt(shared, producer.walk(only), only); });
      cp_async_wait_all();
    } else {
      grow_registers<224>();
      Consumer consumer{problem, task, shared, role};
      if (role == 1) consumer.pass_turn();
      walk_until_exact(task,
                       [&](int only) { return is_spoilt(shared, consumer.walk(only), only); });
    }
  }

 private:
  // Only the first walk's answer counts.
  __device__ static bool is_spoilt(Shared& shared, bool is_finite, int only) {
    if (only != kAllMembers) return false;
    if (!is_finite) atomicOr(&shared.is_spoilt, 1);
    named_barrier_sync(kBlockBarrier, kThreads);
    return shared.is_spoilt;
  }

  // It keeps to the consumers' order: each step's values follow the next keys.
  struct Producer {
    static constexpr int kWarpKeys = kKeys / 4;

    const Problem& problem;
    const Task& task;
    Shared& shared;
    PipelineState<kKeyStages> key_state;
    PipelineState<kValueStages> value_state;

    __device__ bool walk(int only) {
      const Walk<kKeys> walk(task, only);
      const uint32_t column = warp() * kWarpKeys + lane() % kWarpKeys;
      uint32_t key = walk.key_at(0, column), next = walk.key_at(1, column);
      load_keys(key);
#pragma unroll 1
      for (int step = 1; step <= walk.steps(); ++step) {
        const uint32_t later = walk.key_at(step + 1, column);
        if (step < walk.steps()) load_keys(next);
        load_values(key);
        key = next, next = later;
      }
      return true;
    }

    __device__ void load_keys(uint32_t key) {
      shared.key_ring.fill(key_state,
                           [&](int stage) { task.load_keys<W>(shared.keys[stage], key); });
    }

    __device__ void load_values(uint32_t key) {
      shared.value_ring.fill(value_state,
                             [&](int stage) { task.load_values<W>(shared.values[stage], key); });
    }
  };

  struct Consumer {
    const Problem& problem;
    const Task& task;
    Shared& shared;
    const int half;
    PipelineState<kKeyStages> key_state;
    PipelineState<kValueStages> value_state;

    // Returns whether this thread's results are finite.
    __device__ bool walk(int only) {
      const Walk<kKeys> walk(task, only);
      uint32_t masks[2], weights[kKeys / 16][4];
      float x[kKeys / 2], rescale[2], sums[kValueChannels / 2] = {};
      OnlineSoftmax softmax;
      walk.find_masks(masks, half * kPanelSide, 0);
      const auto find_weights = [&](int step) {
        walk.apply(x, masks[0], masks[1], step, -INFINITY);
        softmax.add(x, rescale, problem.scale * kLog2E);
        // This keeps the softmax ahead of the next wait, and so beside the previous step's sum.
        fence_registers(x);
        walk.find_masks(masks, half * kPanelSide, step + 1);
      };
      const auto round_weights = [&] {
#pragma unroll
        for (int i = 0; i < kKeys / 16; ++i) round_columns<Element>(weights[i], x, i);
      };

      int keys = shared.key_ring.take(key_state);
      start_dots<Element>(x, shared.q, half * kPanelSide, shared.keys[keys]);
      wgmma_wait<0>(x);
      shared.key_ring.release(keys);
      find_weights(0);
      round_weights();
#pragma unroll 1
      for (int step = 1; step < walk.steps(); ++step) {
        keys = shared.key_ring.take(key_state);
        take_turn();
        start_dots<Element>(x, shared.q, half * kPanelSide, shared.keys[keys]);
        const int values = shared.value_ring.take(value_state);
        start_weighted_sum<Element>(sums, weights, shared.values[values]);
        pass_turn();
        wgmma_wait<1>(x);
        shared.key_ring.release(keys);
        find_weights(step);
        wgmma_wait<0>(sums);
        shared.value_ring.release(values);
        round_weights();
        if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) {
          scale_rows(sums, {rescale[0], rescale[1]});
        }
      }
      const int values = shared.value_ring.take(value_state);
      start_weighted_sum<Element>(sums, weights, shared.values[values]);
      wgmma_wait<0>(sums);
      shared.value_ring.release(values);
      return write_out(walk, softmax, sums);
    }

    __device__ bool write_out(const Walk<kKeys>& walk, const OnlineSoftmax& softmax,
                              float (&sums)[kValueChannels / 2]) const {
      size_t heads[2];
      bool exists[2];
      float shares[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        heads[i] = task.first_head() + task.head_of(row(i));
        exists[i] = walk.includes(row(i) / problem.heads);
        shares[i] =
            softmax.finish(i, problem.lse, problem.sinks, exists[i], [&] { return heads[i]; });
      }
      scale_rows(sums, {shares[0], shares[1]});
      return store_row<Element>(problem.out + heads[0] * 2 * kValueChannels, sums, 0, exists[0]) &
             store_row<Element>(problem.out + heads[1] * 2 * kValueChannels, sums, 1, exists[1]);
    }

    __device__ uint32_t row(int i) const { return half * kPanelSide + accumulator_row(i); }

    __device__ void take_turn() const {
      named_barrier_sync(kTurnBarrier + half, 2 * kWarpgroupThreads);
    }

    __device__ void pass_turn() const {
      named_barrier_arrive(kTurnBarrier + 1 - half, 2 * kWarpgroupThreads);
    }
  };
};

}  // namespace jax_dsa::sm90::attention::grouped
