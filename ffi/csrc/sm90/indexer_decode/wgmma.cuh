// A tile of 64 keys in registers times one query's heads in shared memory, and the sum over heads.
//
// Lane l of warp w holds the keys 16 * w + l / 4 and that plus 8: its two halves.

#pragma once

#include "sm90/common/hopper.cuh"
#include "sm90/indexer_decode/problem.cuh"

namespace jax_dsa::decode {

#define DECODE_8(i)                                                                          \
  "+f"(dots[i]), "+f"(dots[i + 1]), "+f"(dots[i + 2]), "+f"(dots[i + 3]), "+f"(dots[i + 4]), \
      "+f"(dots[i + 5]), "+f"(dots[i + 6]), "+f"(dots[i + 7])
#define DECODE_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define DECODE_NEXT_16 \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DECODE_INPUTS "r"(keys[0]), "r"(keys[1]), "r"(keys[2]), "r"(keys[3]), "l"(q), "r"(+adds)
#define DECODE_PRODUCT(types, options)                                                       \
  if constexpr (kHeads == 64) {                                                              \
    asm volatile(                                                                            \
        "{ .reg .pred adds; setp.ne.u32 adds, %37, 0;\n"                                     \
        "wgmma.mma_async.sync.aligned.m64n64" types " {" DECODE_FIRST_16 ", " DECODE_NEXT_16 \
        "}, {%32, %33, %34, %35}, %36, adds, " options "; }"                                 \
        : DECODE_8(0), DECODE_8(8), DECODE_8(16), DECODE_8(24)                               \
        : DECODE_INPUTS);                                                                    \
  } else {                                                                                   \
    asm volatile(                                                                            \
        "{ .reg .pred adds; setp.ne.u32 adds, %21, 0;\n"                                     \
        "wgmma.mma_async.sync.aligned.m64n32" types " {" DECODE_FIRST_16                     \
        "}, {%16, %17, %18, %19}, %20, adds, " options "; }"                                 \
        : DECODE_8(0), DECODE_8(8)                                                           \
        : DECODE_INPUTS);                                                                    \
  }

template <int kHeads, bool kInFp8>
__device__ inline void multiply_step(float (&dots)[kHeads / 2], const uint32_t (&keys)[4],
                                     uint64_t q, bool adds) {
  if constexpr (kInFp8) {
    DECODE_PRODUCT("k32.f32.e4m3.e4m3", "1, 1")
  } else {
    DECODE_PRODUCT("k16.f32.bf16.bf16", "1, 1, 0")
  }
}

// FP8 takes four steps and one panel of `q`. bfloat16 takes eight steps and two panels.
template <int kHeads, int kSteps>
__device__ inline void multiply(float (&dots)[kHeads / 2], uint32_t (&keys)[kSteps][4],
                                uint32_t q) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(keys[i / 4][i % 4]));
  hopper::begin_products();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t part = hopper::Matrix(q).at(step / 4 * hopper::kPanelBytes + step % 4 * 32);
    multiply_step<kHeads, kSteps == 4>(dots, keys[step], part, step > 0);
  }
  hopper::finish_products(dots);
}

// Lane l has the heads 8 * j + 2 * (l % 4) and the next. This order lets it read four at a time.
__device__ inline int weight_place(int head) {
  return head / 16 * 16 + head / 2 % 4 * 4 + head / 8 % 2 * 2 + head % 2;
}

__device__ inline float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// The sum for the half `lane % 2`, in the order of kernels/head_sum.py.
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
    const int term = (i % 2 * 8 + i / 2 % 2 * 4 + i / 4 % 2 * 2 + i / 8) * kTerms / 16;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] = fmaf(relu(dots[term / 2 * 4 + 2 * half + term % 2]), weights[term], sums[half]);
    }
  }
  const bool is_odd = threadIdx.x % 2;
  const float own = is_odd ? sums[1] : sums[0], other = is_odd ? sums[0] : sums[1];
  const float pair = own + __shfl_xor_sync(kWholeWarp, other, 1);
  return pair + __shfl_xor_sync(kWholeWarp, pair, 2);
}

}  // namespace jax_dsa::decode
