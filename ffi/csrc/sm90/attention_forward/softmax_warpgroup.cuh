// The warpgroup that turns each tile of keys into softmax weights, with its queries in registers.

#pragma once

#include "sm90/attention_common/slots.cuh"
#include "sm90/attention_common/softmax.cuh"
#include "sm90/attention_forward/layout.cuh"
#include "sm90/common/mbarrier.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::attention::forward {

// Writes the log-sum-exp, and scales the last tile's factors so that the sums end as means.
template <bool kUnions>
__device__ inline void finish_softmax(const OnlineSoftmax& softmax, const Problem& problem,
                                      uint32_t task, float (&x)[32], float (&rescale)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const uint32_t first = problem.first_head(task),
                   head = head_in_row<kUnions>(accumulator_row(i));
    const float normalizer =
        softmax.finish(i, problem.lse, problem.sinks, head < problem.count_heads(first),
                       [&] { return size_t{problem.row(task)} * problem.heads + first + head; });
    rescale[i] *= normalizer;
#pragma unroll
    for (int j = 2 * i; j < 32; j += 4) x[j] *= normalizer, x[j + 1] *= normalizer;
  }
}

template <typename Element, bool kHasTail, bool kUnions>
struct SoftmaxWarpgroup {
  // The last 16 value channels go to the strip in shared memory, and the tail to its own panel.
  static constexpr int kStepsInRegisters = kValuePanels * kStepsPerPanel - 1;

  uint32_t queries[kStepsInRegisters + 1][4];
  Stage stage, previous;

  __device__ void run(const Problem& problem) {
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      const int tiles = problem.tiles_of(task);
      const int2* indices = reinterpret_cast<const int2*>(problem.indices_of(task));
      take_queries();
      OnlineSoftmax softmax;
      for (int tile = 0; tile < tiles; ++tile) {
        float x[32], rescale[2];
        const int2 pair = __ldg(indices + tile * 32 + threadIdx.x % 32);
        start_logits(x, tile > 0);
        wgmma_commit_and_wait(x);
#pragma unroll
        for (float& logit : x) logit *= problem.scale_log2;
        mask_keys<kUnions>(x, pair, problem.keys, -INFINITY);
        softmax.add(x, rescale);
        if (tile == tiles - 1) finish_softmax<kUnions>(softmax, problem, task, x, rescale);
        if (kHasTail)
          named_barrier_sync(kSoftmaxBarrier, kWarpgroupThreads);  // Every warp has read the tail.
#pragma unroll
        for (int step = 0; step < kStepsPerPanel; ++step) {
          store_columns<Element>(stage.tail(), x, step);
        }
        store_pair(stage.rescale(), rescale);
        fence_async_proxy();
        previous = stage;
        stage.advance();
      }
      mbarrier_arrive(previous.scored(0));
      mbarrier_arrive(previous.scored(1));
    }
  }

  __device__ void take_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mbarrier_wait(stage.full(half), stage.phase);
#pragma unroll
      for (int i = 0; i < kHalfPanels * kStepsPerPanel; ++i) {
        const int step = half * kHalfPanels * kStepsPerPanel + i;
        load_fragment(queries[step], fragment(stage.panel(0), step));
      }
      if (half == 1) {
        store_fragment(shared_base() + kQueryStripOffset + strip_offset(),
                       queries[kStepsInRegisters]);
#pragma unroll
        for (int step = 0; step < kHasTail * kStepsPerPanel; ++step) {
          uint32_t pairs[4];
          load_fragment(pairs, fragment(stage.tail(), step));
          store_fragment(fragment(shared_base() + kQueryTailOffset, step), pairs);
        }
        fence_async_proxy();
        named_barrier_sync(kSoftmaxBarrier, kWarpgroupThreads);
      }
      mbarrier_arrive(stage.scored(half));
    }
    stage.advance();
  }

  // The previous tile goes to the value warpgroups only as these WGMMAs end, so that theirs keep
  // the tensor cores busy during the softmax.
  __device__ void start_logits(float (&x)[32], bool has_previous) {
    const MatrixDescriptor keys(stage.panel(0));
#pragma unroll
    for (int panel = 0; panel < kValuePanels; ++panel) {
      if (panel % kHalfPanels == 0) {
        mbarrier_wait(stage.full(panel / kHalfPanels), stage.phase);
        fence_async_proxy();
        wgmma_fence();
      }
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        const int i = panel * kStepsPerPanel + step;
        const uint64_t part = keys.at(panel * kPanelBytes + step * 32);
        if (i < kStepsInRegisters) {
          wgmma_abt<Element>(x, queries[i], part, i > 0);
        } else {
          wgmma_abt<Element>(x, describe_strip(shared_base() + kQueryStripOffset), part, true);
        }
      }
    }
    if (has_previous) mbarrier_arrive(previous.scored(0)), mbarrier_arrive(previous.scored(1));
    if (kHasTail) {
      const MatrixDescriptor tail(shared_base() + kQueryTailOffset);
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        wgmma_abt<Element>(x, tail.at(step * 32), keys.at(kValuePanels * kPanelBytes + step * 32),
                           true);
      }
    }
  }
};

}  // namespace jax_dsa::sm90::attention::forward
