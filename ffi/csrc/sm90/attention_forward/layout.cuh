// The forward kernel's shared memory and barriers. README.md has a map and a table of them.

#pragma once

#include "sm90/attention_common/tile.cuh"
#include "sm90/attention_common/verdict.cuh"
#include "sm90/common/fragment.cuh"

namespace jax_dsa::sm90::attention::forward {

struct Problem : attention::Problem {
  Verdict* verdict = nullptr;
};

// The head in a row of the query tile. The four warps take heads in turn, so that they share the
// work of a task with few heads. Over a union, the mask needs the heads in order.
template <bool kUnions>
__device__ inline uint32_t head_in_row(uint32_t row) {
  return kUnions ? row : row % 16 * 4 + row / 16;
}

// Shared memory holds a ring of stages, then the channels of the queries that registers have no
// room for, then each stage's rescale factors and mbarriers.
constexpr int kStages = 3;
constexpr int kStageBytes = (kValuePanels + 1) * kPanelBytes;
constexpr int kFactorBytes = kTile * sizeof(float);
constexpr int kMetadataBytes = kFactorBytes + 4 * sizeof(uint64_t);
constexpr int kQueryTailOffset = kStages * kStageBytes;
constexpr int kQueryStripOffset = kQueryTailOffset + kPanelBytes;
constexpr int kMetadataOffset = kQueryStripOffset + kStripBytes;
constexpr int kSharedBytes = kMetadataOffset + kStages * kMetadataBytes;

// A place in the ring, and the addresses of that stage.
struct Stage {
  uint32_t index = 0, phase = 0;

  __device__ void advance() {
    if (++index == kStages) index = 0, phase ^= 1;
  }

  __device__ uint32_t panel(int i) const {
    return shared_base() + index * kStageBytes + i * kPanelBytes;
  }

  // Holds the keys' channels past kValueDim until they are scored, and then the softmax weights.
  __device__ uint32_t tail() const { return panel(kValuePanels); }

  // For this thread's two heads: what to multiply the sums by, before adding this tile.
  __device__ uint32_t rescale() const {
    return metadata() + threadIdx.x % kWarpgroupThreads / 4 * 8;
  }

  // mbarriers: a half of the channels has arrived; the softmax warpgroup is done with that half.
  __device__ uint32_t full(int half) const { return metadata() + kFactorBytes + half * 8; }
  __device__ uint32_t scored(int half) const { return full(half) + 16; }

  __device__ uint32_t metadata() const {
    return shared_base() + kMetadataOffset + index * kMetadataBytes;
  }
};

// Named barriers. There is a value barrier for each half, and a tail barrier for each stage.
constexpr int kSoftmaxBarrier = 1, kValueBarrier = 2, kTailBarrier = 4;

}  // namespace jax_dsa::sm90::attention::forward
