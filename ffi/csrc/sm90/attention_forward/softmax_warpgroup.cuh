// The warpgroup that turns each tile of keys into softmax weights, with its queries in registers.

#pragma once

#include <cfloat>

#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::mla {

// The online softmax of this thread's two heads, in base 2.
struct Softmax {
  // The reference point moves only for a logit this far above it, so the sums are seldom rescaled.
  static constexpr float kSlack = 6;

  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {0, 0};

  // Replaces logits by weights, and gives the factors by which earlier weights shrink.
  __device__ void add(float (&x)[32], float (&decay)[2]) {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float top = -FLT_MAX;
#pragma unroll
      for (int i = 2 * head; i < 32; i += 4) top = fmaxf(top, fmaxf(x[i], x[i + 1]));
      top = across<1, 4>(top, fmaxf);
      if (top <= reference[head] + kSlack) top = reference[head];
      decay[head] = fast_exp2(reference[head] - top);
      reference[head] = top;
      total[head] *= decay[head];
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      x[i] = fast_exp2(x[i] - reference[i / 2 % 2]);
      total[i / 2 % 2] += x[i];
    }
  }

  // Writes the log-sum-exp, and scales the last tile's factors so that the sums end as means.
  __device__ void finish(const Problem& problem, uint32_t task, float (&x)[32], float (&decay)[2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = across<1, 4>(total[i], __fadd_rn);
      const uint32_t first = problem.first_head(task), head = dealt_head(result_row(i));
      float sink = 0;
      if (head < problem.count_heads(first)) {
        const size_t place = size_t{problem.row(task)} * problem.heads + first + head;
        problem.lse[place] = (reference[i] + __log2f(sum)) * (1 / kLog2E);
        if (problem.sinks) sink = fast_exp2(__ldg(problem.sinks + place) * kLog2E - reference[i]);
      }
      const float normalizer = sum == 0 ? 0 : __fdividef(1, sum + sink);
      decay[i] *= normalizer;
#pragma unroll
      for (int j = 2 * i; j < 32; j += 4) x[j] *= normalizer, x[j + 1] *= normalizer;
    }
  }
};

template <typename Element, bool kHasTail>
struct Scorer {
  static constexpr int kStepsInRegisters = kValuePanels * kStepsPerPanel - 1;

  uint32_t queries[kStepsInRegisters + 1][4];
  Stage stage, previous;

  __device__ void run(const Problem& problem) {
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      const int tiles = problem.tiles_of(task);
      const int2* indices = reinterpret_cast<const int2*>(problem.indices_of(task));
      take_queries();
      Softmax softmax;
      for (int tile = 0; tile < tiles; ++tile) {
        float x[32], decay[2];
        const int2 pair = __ldg(indices + tile * 32 + threadIdx.x % 32);
        start_logits(x, tile > 0);
        finish_products(x);
#pragma unroll
        for (float& logit : x) logit *= problem.scale_log2;
        mask(x, pair, problem.keys, -INFINITY);
        softmax.add(x, decay);
        if (tile == tiles - 1) softmax.finish(problem, task, x, decay);
        if (kHasTail) sync_threads(kScorerBarrier, kWarpgroup);  // Every warp has read the tail.
#pragma unroll
        for (int step = 0; step < kStepsPerPanel; ++step) {
          store_columns<Element>(stage.tail(), x, step);
        }
        store_pair(stage.decay(), decay);
        publish_to_products();
        previous = stage;
        stage.advance();
      }
      arrive(previous.scored(0));
      arrive(previous.scored(1));
    }
  }

  __device__ void take_queries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      wait(stage.loaded(half), stage.phase);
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
        publish_to_products();
        sync_threads(kScorerBarrier, kWarpgroup);
      }
      arrive(stage.scored(half));
    }
    stage.advance();
  }

  // The previous tile goes to the summers only as this product ends, so that their products keep
  // the tensor cores busy during the softmax.
  __device__ void start_logits(float (&x)[32], bool has_previous) {
    const Matrix keys(stage.panel(0));
#pragma unroll
    for (int panel = 0; panel < kValuePanels; ++panel) {
      if (panel % kHalfPanels == 0) {
        wait(stage.loaded(panel / kHalfPanels), stage.phase);
        publish_to_products();
        begin_products();
      }
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        const int i = panel * kStepsPerPanel + step;
        const uint64_t part = keys.at(panel * kPanelBytes + step * 32);
        if (i < kStepsInRegisters) {
          multiply_transposed<Element>(x, queries[i], part, i > 0);
        } else {
          multiply_transposed<Element>(x, describe_strip(shared_base() + kQueryStripOffset), part,
                                       true);
        }
      }
    }
    if (has_previous) arrive(previous.scored(0)), arrive(previous.scored(1));
    if (kHasTail) {
      const Matrix tail(shared_base() + kQueryTailOffset);
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        multiply_transposed<Element>(x, tail.at(step * 32),
                                     keys.at(kValuePanels * kPanelBytes + step * 32), true);
      }
    }
  }
};

}  // namespace jax_dsa::mla
