// The warpgroup that turns each tile of keys into softmax weights, and the two that sum the values.

#pragma once

#include "sm90/attention_common/softmax.cuh"
#include "sm90/attention_key_sets/layout.cuh"
#include "sm90/common/tma.cuh"

namespace jax_dsa::sm90::attention::key_sets {

// Where one of a thread's two heads lies in the results.
struct Head {
  size_t place;
  bool exists;

  __device__ Head(const Problem& problem, uint32_t task, int i) {
    const uint32_t first = problem.first_head(task);
    place = size_t{problem.row(task)} * problem.heads + first + accumulator_row(i);
    exists = accumulator_row(i) < problem.count_heads(first);
  }
};

__device__ inline uint32_t pair_of_heads() { return thread() % kWarpgroupThreads / 4; }

template <typename Element, bool kHasTail>
struct SoftmaxWarpgroup {
  static constexpr int kChannels = Shared<kHasTail>::kChannels;

  const Problem& problem;
  Shared<kHasTail>& shared;
  PipelineState<kStages> ring;

  __device__ void run() {
    load_queries(blockIdx.x);
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      const uint32_t next = task + gridDim.x;
      if (next < problem.tasks && thread() % kWarpgroupThreads == 0) {
        prefetch_bytes(queries_of(next), count_heads(next) * 2 * kChannels);
      }
      cp_async_wait_all();
      fence_async_proxy();
      named_barrier_sync(kSoftmaxBarrier, kWarpgroupThreads);
      OnlineSoftmax softmax;
      for (bool is_last = false; !is_last; ring.advance()) {
        auto& notes = shared.notes[ring.stage];
        float x[32], rescale[2];
        find_logits(x, is_last);
        softmax.add(x, rescale);
        // The weights overwrite the keys' tail, and the next queries these.
        if (kHasTail || is_last) named_barrier_sync(kSoftmaxBarrier, kWarpgroupThreads);
        store_panel<Element>(shared_address(shared.stages[ring.stage].panels[kValuePanels]), x);
        if (lane() % 4 == 0) notes.rescale[pair_of_heads()] = {rescale[0], rescale[1]};
        if (is_last) finish(task, softmax);
        fence_async_proxy();
        mbarrier_arrive_as_warp(shared_address(&notes.scored));
      }
      if (next < problem.tasks) load_queries(next);
    }
  }

  __device__ uint32_t count_heads(uint32_t task) const {
    return problem.count_heads(problem.first_head(task));
  }

  __device__ const char* queries_of(uint32_t task) const {
    const size_t query = problem.row(task) / problem.splits;
    return problem.q + (query * problem.heads + problem.first_head(task)) * 2 * kChannels;
  }

  __device__ void load_queries(uint32_t task) {
    shared.q.template gather<16>(16 * warp(), queries_of(task), 2 * kChannels, 16 * warp() + lane(),
                                 count_heads(task));
  }

  __device__ void find_logits(float (&x)[32], bool& is_last) const {
    const auto& notes = shared.notes[ring.stage];
    // The shuffles keep ptxas from working out every descriptor ahead of the loop.
    const MatrixDescriptor queries(__shfl_sync(kAllLanes, shared_address(&shared.q), 0));
    const MatrixDescriptor keys(
        __shfl_sync(kAllLanes, shared_address(shared.stages + ring.stage), 0));
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      if (step == 0 || step == kHalfPanels * kStepsPerPanel) {
        mbarrier_wait(shared_address(notes.full + (step > 0)), ring.phase);
        fence_async_proxy();
        wgmma_fence();
      }
      const int offset = shared.q.channel_step(step);
      wgmma_abt<Element>(x, queries.at(offset), keys.at(offset), step > 0);
    }
    wgmma_commit();
    const uint4 words = notes.present;
    is_last = notes.is_last;
    wgmma_wait<0>(x);
#pragma unroll
    for (float& logit : x) logit *= problem.scale_log2;
    if (~(words.x & words.y & words.z & words.w) == 0) return;
    const uint32_t present[] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (!(present[i / 8] >> lane() % 4 * 8 + i % 2 * 4 + i / 4 % 2 & 1)) x[i] = -INFINITY;
    }
  }

  __device__ void finish(uint32_t task, const OnlineSoftmax& softmax) const {
    float shares[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Head head(problem, task, i);
      shares[i] =
          softmax.finish(i, problem.lse, problem.sinks, head.exists, [&] { return head.place; });
    }
    if (lane() % 4 == 0) shared.notes[ring.stage].shares[pair_of_heads()] = {shares[0], shares[1]};
  }
};

// It holds half of the channels of the output in registers, as two quarters: ptxas refuses a WGMMA
// of 256 columns in a block of 512 threads.
template <typename Element, bool kHasTail>
struct ValueWarpgroup {
  using Quarter = float[kValueDim / 8];

  const Problem& problem;
  Shared<kHasTail>& shared;
  const int half;
  PipelineState<kStages> ring;

  __device__ void run() {
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      Quarter sums[2] = {};
      const auto scale = [&](float2 factors) {
        scale_rows(sums[0], factors), scale_rows(sums[1], factors);
      };
      for (bool is_first = true, is_last = false; !is_last; is_first = false, ring.advance()) {
        auto& notes = shared.notes[ring.stage];
        mbarrier_wait(shared_address(&notes.scored), ring.phase);
        const float2 rescale = notes.rescale[pair_of_heads()];
        is_last = notes.is_last;
        if (!is_first && __any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) scale(rescale);
        add_tile(sums);
        if (is_last) scale(notes.shares[pair_of_heads()]);
        mbarrier_arrive_as_warp(shared_address(notes.empty + half));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Head head(problem, task, i);
        char* const out = problem.out + head.place * kValueBytes + half * kValueBytes / 2;
        store_row<Element>(out, sums[0], i, head.exists);
        store_row<Element>(out + kValueBytes / 4, sums[1], i, head.exists);
      }
    }
  }

  __device__ void add_tile(Quarter (&sums)[2]) const {
    const auto& panels = shared.stages[ring.stage].panels;
    const MatrixDescriptor weights(shared_address(panels[kValuePanels]));
    const MatrixDescriptor values(shared_address(panels[half * kHalfPanels]));
    fence_registers(sums[0]), fence_registers(sums[1]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kStepsPerPanel; ++i) {
      const int step = i / 2, quarter = i % 2;
      wgmma_ab<Element>(sums[quarter], weights.at(step * 32),
                        values.at(quarter * 2 * kPanelBytes + step * kStepBytes), true);
    }
    wgmma_commit_and_wait(sums[0]);
    fence_registers(sums[1]);
  }
};

}  // namespace jax_dsa::sm90::attention::key_sets
