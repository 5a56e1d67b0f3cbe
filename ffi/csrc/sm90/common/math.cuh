// Conversions to and from pairs of half or bfloat16, and a fast exponential.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_dsa::sm90 {

constexpr float kLog2E = 1.4426950408889634f;

template <typename Element>
__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename Element>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, half>) {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// Keeps a sign bit for each element of a pair that is infinite or NaN, and clears all else. One
// more than an exponent of all ones carries into the sign.
template <typename Element>
__device__ inline uint32_t flag_non_finite(uint32_t pair) {
  constexpr uint32_t kOnes = std::is_same_v<Element, half> ? 0x04000400 : 0x00800080;
  constexpr uint32_t kSigns = 0x80008000;
  return (pair & ~kSigns) + kOnes & kSigns;
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

}  // namespace jax_dsa::sm90
