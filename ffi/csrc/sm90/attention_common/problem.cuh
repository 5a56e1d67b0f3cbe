// What the warpgroups of the sparse MLA kernel agree on: the problem, and shared memory.

#pragma once

#include <algorithm>

#include "common/divisor.cuh"
#include "sm90/common/hopper.cuh"

namespace jax_dsa::mla {

using namespace hopper;

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kTile = kPanelSide;  // Heads in a full task, and keys in a step.
constexpr int kValueDim = 512;
constexpr int kValueBytes = 2 * kValueDim;
constexpr int kValuePanels = kValueDim / kPanelSide;
constexpr int kHalfPanels = kValuePanels / 2;
constexpr int kStepsPerPanel = kPanelSide / 16;
constexpr float kLog2E = 1.4426950408889634f;

// A row is a list of indices. `splits` consecutive rows belong to one query.
struct Problem {
  const char* q;           // [rows / splits, heads, channels]
  const char* kv;          // [rows / rows_per_entry, keys, channels]
  const int32_t* indices;  // [rows, tiles * kTile]
  const int32_t* lengths;  // [rows] or null: no slot from here on names a key.
  const float* sinks;      // [rows, heads] or null
  char* out;               // [rows, heads, kValueDim]
  float* lse;              // [rows, heads]
  uint32_t tasks, heads, keys, tiles;
  Divisor head_tiles, splits, rows_per_entry;
  float scale_log2;
  uint32_t task_heads = kTile;  // The forward pass takes fewer, to keep more blocks busy.

  __device__ uint32_t row(uint32_t task) const { return task / head_tiles; }
  __device__ uint32_t first_head(uint32_t task) const { return task % head_tiles * task_heads; }

  // How many heads a task has, from its first one on.
  __device__ uint32_t count_heads(uint32_t first) const { return min(task_heads, heads - first); }

  __device__ const int32_t* indices_of(uint32_t task) const {
    return indices + size_t{row(task)} * tiles * kTile;
  }

  __device__ int tiles_of(uint32_t task) const {
    if (!lengths) return tiles;
    return min(max((__ldg(lengths + row(task)) - 1) / kTile + 1, 1), int(tiles));
  }
};

inline cudaError_t read_device(int& value, cudaDeviceAttr attribute) {
  int device;
  if (auto error = cudaGetDevice(&device)) return error;
  return cudaDeviceGetAttribute(&value, attribute, device);
}

// Launches a block for each multiprocessor, in clusters of `cluster_size`.
template <typename Problem>
cudaError_t launch_resident(void (*kernel)(Problem), const Problem& problem, int shared_bytes,
                            uint32_t cluster_size, cudaStream_t stream) {
  int most;
  if (auto error = read_device(most, cudaDevAttrMultiProcessorCount)) return error;
  if (auto error =
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes)) {
    return error;
  }
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {cluster_size, 1, 1};
  const uint32_t blocks = std::min(problem.tasks, most / cluster_size * cluster_size);
  const cudaLaunchConfig_t config = {blocks, kThreads, size_t(shared_bytes),
                                     stream, &cluster, cluster_size > 1};
  return cudaLaunchKernelEx(&config, kernel, problem);
}

// The forward pass deals a task's heads to the rows of its four warps in turn.
__device__ inline uint32_t dealt_head(uint32_t row) { return row % 16 * 4 + row / 16; }

// A warp copies 16 rows of a panel in four steps, with eight lanes to a row.
__device__ inline uint32_t copied_row(int step) { return warp() * 16 + lane() / 8 + 4 * step; }

// Combines `x` over every `kStride`-th lane, within each `kWidth` lanes of a warp.
template <int kStride, int kWidth>
__device__ inline float across(float x, float (&combine)(float, float)) {
#pragma unroll
  for (int step = kStride; step < kWidth; step *= 2) x = combine(x, __shfl_xor_sync(~0u, x, step));
  return x;
}

// Sets the columns of a tile whose slots name no key. Lane i holds the slots 2i and 2i + 1.
__device__ inline void mask(float (&x)[32], int2 pair, uint32_t keys, float fill) {
  uint32_t present[2] = {__ballot_sync(~0u, uint32_t(pair.x) < keys),
                         __ballot_sync(~0u, uint32_t(pair.y) < keys)};
  if ((present[0] & present[1]) == ~0u) return;
#pragma unroll
  for (uint32_t& bits : present) {
    bits >>= threadIdx.x % 4;
    forget(bits);
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    if (!(present[i % 2] & 1u << i / 4 * 4)) x[i] = fill;
  }
}

// Shared memory holds a ring of stages, then the channels of the queries that registers have no
// room for, then each stage's factors and barriers.
constexpr int kStages = 3;
constexpr int kStageBytes = (kValuePanels + 1) * kPanelBytes;
constexpr int kFactorBytes = kTile * sizeof(float);
constexpr int kNoteBytes = kFactorBytes + 4 * sizeof(uint64_t);
constexpr int kQueryTailOffset = kStages * kStageBytes;
constexpr int kQueryStripOffset = kQueryTailOffset + kPanelBytes;
constexpr int kNotesOffset = kQueryStripOffset + kStripBytes;
constexpr int kSharedBytes = kNotesOffset + kStages * kNoteBytes;

__device__ inline uint32_t shared_base() {
  extern __shared__ __align__(1024) char shared[];
  return __cvta_generic_to_shared(shared);
}

// A place in the ring.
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
  __device__ uint32_t decay() const { return notes() + threadIdx.x % kWarpgroup / 4 * 8; }

  // Barriers: a half of the channels has arrived; the scorer hands that half to its summer.
  __device__ uint32_t loaded(int half) const { return notes() + kFactorBytes + half * 8; }
  __device__ uint32_t scored(int half) const { return loaded(half) + 16; }

  __device__ uint32_t notes() const { return shared_base() + kNotesOffset + index * kNoteBytes; }
};

// Names of barriers. The last two count up, by half and by stage.
constexpr int kScorerBarrier = 1, kSummerBarrier = 2, kTailBarrier = 4;

}  // namespace jax_dsa::mla
