// A warpgroup that owns half of the channels. It consumes a stage by multiplying the weights by
// those values, and then refills the same stage as its producer.

#pragma once

#include "sm90/attention_common/softmax.cuh"
#include "sm90/attention_forward/producer.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::attention::forward {

template <typename Element, bool kHasTail, bool kUnions>
struct ValueWarpgroup {
  const Problem& problem;
  const int half;
  Stage stage;
  float sums[128];

  __device__ void run() {
    Producer<kHasTail, kUnions> producer{problem, half};
    producer.look_ahead();
#pragma unroll 1
    for (uint32_t index = 0; index < kStages; ++index) producer.fill(Stage{index});
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      const int tiles = problem.tiles_of(task);
      for (int tile = -1; tile < tiles; ++tile) {
        mbarrier_wait(stage.scored(half), stage.phase);
        if (tile >= 0) add_tile(tile == 0);
        if (tile == tiles - 1) write_out(task);
        producer.fill(stage);
        stage.advance();
      }
    }
  }

  __device__ void add_tile(bool is_first) {
    const float2 rescale = load_pair(stage.rescale());
    if (!is_first && __any_sync(kAllLanes, rescale.x != 1 || rescale.y != 1)) {
      scale_rows(sums, rescale);
    }
    const MatrixDescriptor weights(stage.tail()), values(stage.panel(half * kHalfPanels));
    fence_registers(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step) {
      wgmma_ab<Element>(sums, weights.at(step * 32), values.at(step * 16 * kPanelRowBytes),
                        step > 0 || !is_first);
    }
    wgmma_commit_and_wait(sums);
    // The second half refills the tail, from which both have read their weights.
    if (kHasTail && half == 1) {
      named_barrier_sync(kTailBarrier + stage.index, 2 * kWarpgroupThreads);
    } else {
      if (kHasTail) named_barrier_arrive(kTailBarrier + stage.index, 2 * kWarpgroupThreads);
      named_barrier_sync(kValueBarrier + half, kWarpgroupThreads);
    }
  }

  // Goes through the rows of the spent stage that this warp refills, to write whole lines.
  __device__ void write_out(uint32_t task) {
    const uint32_t panels = stage.panel(half * kHalfPanels), lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kHalfPanels * kStepsPerPanel; ++step) {
      store_columns<Element>(panels, sums, step);
    }
    __syncwarp();
    const uint32_t first_row = threadIdx.x % kWarpgroupThreads / 32 * 16;
    const uint32_t first_head = problem.first_head(task), heads = problem.count_heads(first_head);
    uint4* out = reinterpret_cast<uint4*>(problem.out) + half * 32 + lane +
                 (size_t{problem.row(task)} * problem.heads + first_head) * 64;
#pragma unroll 1
    for (uint32_t first = 0; kUnions ? first < 16 : 4 * first < heads; first += 4) {
      uint4 pieces[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pieces[i] =
            load_piece(panels + lane / 8 * kPanelBytes + swizzled(first_row + first + i, lane % 8));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t head = kUnions ? first_row + first + i : 4 * (first + i) + first_row / 16;
        if constexpr (kUnions) spoil_unless_finite<Element>(problem.verdict, pieces[i]);
        if (head < heads) __stcs(out + head * 64, pieces[i]);
      }
    }
    __syncwarp();
  }
};

}  // namespace jax_dsa::sm90::attention::forward
