// What both passes of sparse MLA are asked for. A task is up to 64 heads of one row of indices.
//
// The first 512 channels of a key are its values. The tail is the 64 channels after those, if any.

#pragma once

#include <cstdint>

#include "common/divisor.cuh"
#include "sm90/common/math.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/common/warpgroup.cuh"

namespace jax_dsa::sm90::attention {

constexpr int kThreads = 3 * kWarpgroupThreads;
constexpr int kTile = kPanelSide;  // Heads in a full task, and keys in a tile.
constexpr int kValueDim = 512;
constexpr int kValueBytes = 2 * kValueDim;
constexpr int kValuePanels = kValueDim / kPanelSide;
constexpr int kHalfPanels = kValuePanels / 2;

// A row is a list of indices. With split-KV, `splits` consecutive rows belong to one query.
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

}  // namespace jax_dsa::sm90::attention
