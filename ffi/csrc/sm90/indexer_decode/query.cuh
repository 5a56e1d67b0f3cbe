// Puts one query's heads and weights in shared memory. A thread moves 32 channels at a time.

#pragma once

#include <cuda_fp8.h>

#include "sm90/common/fp4.cuh"
#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_decode/problem.cuh"
#include "sm90/indexer_decode/wgmma.cuh"

namespace jax_dsa::sm90::indexer_decode {

constexpr int kConsumerThreads = kWarpgroupThreads;

__device__ inline float load_weight(const Problem& problem, int64_t head) {
  if (problem.weight_type == WeightType::kFloat32) {
    return static_cast<const float*>(problem.weights)[head];
  }
  const uint16_t bits = static_cast<const uint16_t*>(problem.weights)[head];
  return problem.weight_type == WeightType::kBFloat16 ? __uint_as_float(bits << 16)
                                                      : __half2float(__ushort_as_half(bits));
}

// One block of one head, as it is stored. The heads that fill up a tile are zeros.
struct QueryBlock {
  int head, block;
  uint4 parts[2] = {};
  uint32_t scale = 0;
  float weight = 0;

  QueryBlock() = default;
  __device__ QueryBlock(const Problem& problem, int row, int item)
      : head(item / 4), block(item % 4) {
    if (head >= problem.heads) return;
    const int64_t first_head = int64_t{row} * problem.heads;
    const uint4* values = reinterpret_cast<const uint4*>(problem.q.values);
    const int64_t at = (first_head * 4 + item) * (problem.q.is_fp4 ? 1 : 2);
    parts[0] = values[at];
    parts[1] = values[at + !problem.q.is_fp4];
    scale = problem.q.scales[first_head + head];
    weight = load_weight(problem, first_head + head);
  }

  __device__ uint32_t word(int i) const {
    const uint4 part = parts[i / 4];
    return i % 4 == 0 ? part.x : i % 4 == 1 ? part.y : i % 4 == 2 ? part.z : part.w;
  }
};

// As FP8, in interleaved order if the keys are FP4. Returns whether this thread met a misfit.
template <int kHeads, bool kIsInterleaved>
__device__ inline bool load_query(const Problem& problem, int row, uint8_t* tile, float* weights) {
  QueryBlock blocks[kHeads * 4 / kConsumerThreads];
#pragma unroll
  for (int i = 0; i < kHeads * 4 / kConsumerThreads; ++i) {
    blocks[i] = QueryBlock(problem, row, i * kConsumerThreads + threadIdx.x);
  }
  bool misfits = false;
#pragma unroll
  for (const QueryBlock& x : blocks) {
    float scale = __uint_as_float(x.scale);
    if constexpr (kIsInterleaved) {
      uint32_t words[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) words[i] = x.word(i);
      if (problem.q.is_fp4) {
        const VectorScale whole(x.scale);
        unpack_to_fp8(x.parts[0], whole.largest - byte_of(x.scale, x.block), words);
        scale = whole.of_vector();
        misfits |= whole.misfits_query(x.parts[0]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        reinterpret_cast<uint32_t*>(tile + swizzled(x.head, i))[x.block] = words[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        *reinterpret_cast<uint4*>(tile + swizzled(x.head, 2 * x.block + i)) = x.parts[i];
      }
    }
    weights[weight_place(x.head)] = x.weight * scale;
  }
  fence_async_proxy();
  return misfits;
}

// The same as bfloat16, in two panels.
template <int kHeads>
__device__ inline bool load_bf16_query(const Problem& problem, int row, uint8_t* panels,
                                       float* weights) {
  const bool is_fp4 = problem.q.is_fp4;
  bool misfits = false;
#pragma unroll 1
  for (int item = threadIdx.x; item < kHeads * 4; item += kConsumerThreads) {
    const QueryBlock x(problem, row, item);
    const uint32_t scale = byte_of(x.scale, x.block);
    uint8_t* panel = panels + x.block / 2 * kPanelBytes;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      __nv_fp8x2_e4m3 fp8_pair;
      fp8_pair.__x = x.word(i / 2) >> i % 2 * 16;
      const __nv_bfloat162_raw pair = __float22bfloat162_rn(static_cast<float2>(fp8_pair));
      reinterpret_cast<uint32_t*>(panel + swizzled(x.head, x.block % 2 * 4 + i / 4))[i % 4] =
          is_fp4 ? unpack_to_bf16(x.word(i / 4) >> i % 4 * 8, scale) : pair.y << 16 | pair.x;
    }
    misfits |= is_fp4 && VectorScale(x.scale).misfits_query(x.parts[0]);
    weights[weight_place(x.head)] = is_fp4 ? x.weight : x.weight * __uint_as_float(x.scale);
  }
  fence_async_proxy();
  return misfits;
}

}  // namespace jax_dsa::sm90::indexer_decode
