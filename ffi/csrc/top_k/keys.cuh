// The three score types, and the unsigned keys that rank them.

#pragma once

#include <cstdint>

namespace jax_dsa::top_k {

constexpr uint32_t kNoKey = 0, kLowestKey = 1;

// Keys count up from -inf without a gap. The two zeros share one, and all NaNs share the last.
template <typename Storage, uint32_t kInfinity>
struct Keys {
  using Bits = Storage;
  static constexpr uint32_t kSign = 1u << (8 * sizeof(Bits) - 1);
  static constexpr uint32_t kZeroKey = kLowestKey + kInfinity, kNanKey = kZeroKey + kInfinity + 1;
  static constexpr uint32_t kPerVector = sizeof(uint4) / sizeof(Bits);

  static __device__ uint32_t key(uint32_t bits) {
    const uint32_t magnitude = bits & (kSign - 1);
    if (magnitude > kInfinity) return kNanKey;
    return bits & kSign ? kZeroKey - magnitude : kZeroKey + magnitude;
  }

  static __device__ uint32_t bits(uint32_t key) {
    return key >= kZeroKey ? key - kZeroKey : kSign + kZeroKey - key;
  }

  // Score i of a vector. Higher bits may follow it, which `key` and `value` ignore.
  static __device__ uint32_t get(uint4 vector, uint32_t i) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    return words[i * sizeof(Bits) / 4] >> i * 8 * sizeof(Bits) % 32;
  }

  static __device__ void put(uint4& vector, uint32_t i, uint32_t bits) {
    uint32_t* words[] = {&vector.x, &vector.y, &vector.z, &vector.w};
    *words[i * sizeof(Bits) / 4] |= bits << i * 8 * sizeof(Bits) % 32;
  }

  // Whether several bit patterns have this key, so that `bits` cannot restore the score.
  static __device__ bool is_ambiguous(uint32_t key) { return key == kZeroKey || key == kNanKey; }

  // A score has `key` or a higher one unless it is <= this bound. Below -inf comes a NaN.
  static __device__ uint32_t bound_below(uint32_t key) { return bits(key - 1); }
};

// In each type, `exceeding` sets bit i unless score i of the four vectors is <= `bound`.
struct Float32 : Keys<uint32_t, 0x7F800000> {
  static __device__ float value(uint32_t bits) { return __uint_as_float(bits); }

  static __device__ uint32_t exceeding(const uint4 (&vectors)[4], uint32_t bound) {
    uint32_t mask = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t words[] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        asm("{ .reg .pred p; setp.gtu.f32 p, %1, %2; @p add.u32 %0, %0, %3; }"
            : "+r"(mask)
            : "f"(__uint_as_float(words[j])), "f"(__uint_as_float(bound)), "r"(1u << (4 * i + j)));
      }
    }
    return mask;
  }
};

// `Pair::exceeding` compares two packed scores, and fills each half with its answer.
template <typename Pair, uint32_t kInfinity>
struct Packed : Keys<uint16_t, kInfinity> {
  static __device__ float value(uint32_t bits) { return Pair::low(bits); }

  static __device__ uint32_t exceeding(const uint4 (&vectors)[4], uint32_t bound) {
    uint32_t masks[2] = {};  // Even scores gather in the low halves, odd ones in the high halves.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t words[] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t place = 0x20001u << (8 * (i % 2) + 2 * j);
        masks[i / 2] |= Pair::exceeding(words[j], bound * 0x10001u) & place;
      }
    }
    return __byte_perm(masks[0], masks[1], 0x5410) | __byte_perm(masks[0], masks[1], 0x7632);
  }
};

struct Float16Pair {
  static __device__ float low(uint32_t pair) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(pair)));
    return value;
  }

  static __device__ uint32_t exceeding(uint32_t pair, uint32_t bounds) {
    uint32_t halves;
    asm("set.gtu.u32.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(pair), "r"(bounds));
    return halves;
  }
};

struct BFloat16Pair {
  static __device__ float low(uint32_t pair) { return __uint_as_float(pair << 16); }

  static __device__ uint32_t exceeding(uint32_t pair, uint32_t bounds) {
#if __CUDA_ARCH__ >= 900
    uint32_t halves;
    asm("set.gtu.u32.bf16x2 %0, %1, %2;" : "=r"(halves) : "r"(pair), "r"(bounds));
    return halves;
#else
    const float bound = __uint_as_float(bounds << 16);
    return (__uint_as_float(pair << 16) <= bound ? 0 : 0xFFFFu) |
           (__uint_as_float(pair & 0xFFFF0000u) <= bound ? 0 : 0xFFFF0000u);
#endif
  }
};

using Float16 = Packed<Float16Pair, 0x7C00>;
using BFloat16 = Packed<BFloat16Pair, 0x7F80>;

}  // namespace jax_dsa::top_k
