// The online softmax of a thread's two rows of an accumulator, in base 2.

#pragma once

#include <cfloat>

#include "common/warp.cuh"
#include "sm90/common/math.cuh"

namespace jax_dsa::sm90::attention {

struct OnlineSoftmax {
  // The reference point moves only for a logit this far above it, so the sums are seldom rescaled.
  static constexpr float kSlack = 6;

  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float total[2] = {0, 0};

  // Replaces `x` by the weights of the logits `x * scale`, and gives the factors by which earlier
  // weights shrink. The scale must be positive.
  template <int kCount>
  __device__ void add(float (&x)[kCount], float (&rescale)[2], float scale = 1) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = -FLT_MAX;
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) top = fmaxf(top, fmaxf(x[i], x[i + 1]));
      top = reduce_lanes<1, 4>(top, fmaxf) * scale;
      if (top <= reference[row] + kSlack) top = reference[row];
      rescale[row] = fast_exp2(reference[row] - top);
      reference[row] = top;
      total[row] *= rescale[row];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x[i] = fast_exp2(x[i] * scale - reference[i / 2 % 2]);
      total[i / 2 % 2] += x[i];
    }
  }

  // Returns what turns a row's weights into shares. If the row `exists`, `find_place()` says where
  // it lies in `lse`, which this writes, and in `sinks`, which may be null.
  template <typename FindPlace>
  __device__ float finish(int row, float* lse, const float* sinks, bool exists,
                          FindPlace find_place) const {
    const float sum = reduce_lanes<1, 4>(total[row], __fadd_rn);
    float sink = 0;
    if (exists) {
      const size_t place = find_place();
      lse[place] = (reference[row] + __log2f(sum)) * (1 / kLog2E);
      if (sinks) sink = fast_exp2(__ldg(sinks + place) * kLog2E - reference[row]);
    }
    return sum == 0 ? 0 : __fdividef(1, sum + sink);
  }
};

// Multiplies each of this thread's two rows of an accumulator by its factor.
template <int kCount>
__device__ inline void scale_rows(float (&x)[kCount], float2 factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) x[i] *= i / 2 % 2 ? factors.y : factors.x;
}

}  // namespace jax_dsa::sm90::attention
