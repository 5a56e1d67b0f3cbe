// The WGMMAs of a tile of 64 keys, in registers, with one query's heads, in shared memory, and the
// sum over those heads.
//
// Lane l of warp w holds the keys 16 * w + l / 4 and that plus 8: its two halves.

#pragma once

#include "common/warp.cuh"
#include "sm90/common/head_sum.cuh"
#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::indexer_decode {

#define DECODE_INPUTS "r"(keys[0]), "r"(keys[1]), "r"(keys[2]), "r"(keys[3]), "l"(q), "r"(+adds)
#define DECODE_WGMMA(types, options)                                 \
  if constexpr (kHeads == 64) {                                      \
    asm volatile(                                                    \
        "{ .reg .pred adds; setp.ne.u32 adds, %37, 0;\n"             \
        "wgmma.mma_async.sync.aligned.m64n64" types " " DSA_FIRST_32 \
        ", {%32, %33, %34, %35}, %36, adds, " options "; }"          \
        : DSA_32(dots, 0)                                            \
        : DECODE_INPUTS);                                            \
  } else {                                                           \
    asm volatile(                                                    \
        "{ .reg .pred adds; setp.ne.u32 adds, %21, 0;\n"             \
        "wgmma.mma_async.sync.aligned.m64n32" types " " DSA_FIRST_16 \
        ", {%16, %17, %18, %19}, %20, adds, " options "; }"          \
        : DSA_16(dots, 0)                                            \
        : DECODE_INPUTS);                                            \
  }

template <int kHeads, bool kInFp8>
__device__ inline void wgmma_step(float (&dots)[kHeads / 2], const uint32_t (&keys)[4], uint64_t q,
                                  bool adds) {
  if constexpr (kInFp8) {
    DECODE_WGMMA("k32.f32.e4m3.e4m3", "1, 1")
  } else {
    DECODE_WGMMA("k16.f32.bf16.bf16", "1, 1, 0")
  }
}

// FP8 takes four steps and one panel of `q`. bfloat16 takes eight steps and two panels.
template <int kHeads, int kSteps>
__device__ inline void multiply_tile(float (&dots)[kHeads / 2], uint32_t (&keys)[kSteps][4],
                                     uint32_t q) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(keys[i / 4][i % 4]));
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t part = MatrixDescriptor(q).at(step / 4 * kPanelBytes + step % 4 * 32);
    wgmma_step<kHeads, kSteps == 4>(dots, keys[step], part, step > 0);
  }
  wgmma_commit_and_wait(dots);
}

// Lane l has the heads 8 * j + 2 * (l % 4) and the next. This order lets it read four at a time.
__device__ inline int weight_place(int head) {
  return head / 16 * 16 + head / 2 % 4 * 4 + head / 8 % 2 * 2 + head % 2;
}

// The sum for the half `lane % 2`.
template <int kHeads>
__device__ inline float sum_heads(const float (&dots)[kHeads / 2], const float* all_weights) {
  constexpr int kTerms = kHeads / 4;
  float weights[kTerms], sums[2] = {};
#pragma unroll
  for (int i = 0; i < kTerms; i += 4) {
    const float4 four = reinterpret_cast<const float4*>(all_weights)[i + threadIdx.x % 4];
    weights[i] = four.x, weights[i + 1] = four.y, weights[i + 2] = four.z, weights[i + 3] = four.w;
  }
#pragma unroll
  for (int i = 0; i < kTerms; ++i) {
    const int term = head_sum_order<kTerms>(i);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] = fmaf(relu(dots[term / 2 * 4 + 2 * half + term % 2]), weights[term], sums[half]);
    }
  }
  const bool is_odd = threadIdx.x % 2;
  const float own = is_odd ? sums[1] : sums[0], other = is_odd ? sums[0] : sums[1];
  const float pair = own + __shfl_xor_sync(kAllLanes, other, 1);
  return pair + __shfl_xor_sync(kAllLanes, pair, 2);
}

}  // namespace jax_dsa::sm90::indexer_decode
