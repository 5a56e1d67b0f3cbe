// Unpacks MXFP4 in registers.
//
// A vector has four blocks of 32 channels, each with its own scale. Most vectors fit FP8 exactly
// under one scale; the others are misfits, and are widened to bfloat16. The FP8 channels are in
// interleaved order: four from each block in turn. The Triton scorers follow the same rules.

#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace jax_dsa::sm90 {

__device__ inline float power_of_two(uint32_t scale) {
  return __uint_as_float(max(scale << 23, 1u << 22));
}

__device__ inline uint32_t byte_of(uint32_t word, int i) {
  return __byte_perm(word, 0, 0x4440 + i);
}

// A vector's four scale bytes.
struct VectorScale {
  static constexpr uint32_t kWidestSpread = 11, kQueryRange = 48;
  uint32_t largest, spread;

  __device__ explicit VectorScale(uint32_t bytes) {
    const uint32_t a = byte_of(bytes, 0), b = byte_of(bytes, 1);
    const uint32_t c = byte_of(bytes, 2), d = byte_of(bytes, 3);
    largest = max(max(a, b), max(c, d));
    spread = largest - min(min(a, b), min(c, d));
  }

  // What the FP8 values of `unpack_to_fp8` are to be multiplied by.
  __device__ float of_vector() const { return power_of_two(largest) * (1.f / 64); }

  __device__ bool misfits_key() const { return spread > kWidestSpread || largest > 252; }

  // As far as one block's `codes` show.
  __device__ bool misfits_query(uint4 codes) const {
    const bool has_values = (codes.x | codes.y | codes.z | codes.w) & 0x77777777;
    return spread > kWidestSpread || largest > 127 + kQueryRange ||
           (largest < 127 - kQueryRange && has_values);
  }
};

// The bytes that the four lowest codes name in a table of eight. A negative code gives zero.
__device__ inline uint32_t look_up(uint32_t low, uint32_t high, uint32_t codes) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(codes) : "r"(low), "r"(high));
  return codes;
}

// A block's 32 codes as FP8, four to a word. Its scale lies `drop` below the vector's largest.
__device__ inline void unpack_to_fp8(uint4 codes, uint32_t drop, uint32_t (&words)[8]) {
  // The bytes for 0, 0.5, 1, 1.5 and for 2, 3, 4, 6; then half those of -0 to -6.
  const uint32_t small = 0x6C686000 - drop * 0x08080800, large = 0x7C787470 - drop * 0x08080808;
  const uint32_t minus_small = 0x76747040 - drop * 0x04040400;
  const uint32_t minus_large = 0x7E7C7A78 - drop * 0x04040404;
  const uint32_t eights[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t four = eights[i / 2] >> i % 2 * 16;
    words[i] = look_up(small, large, four) + 2 * look_up(minus_small, minus_large, four ^ 0x8888);
  }
}

// The two codes of a byte, exactly, as a pair of bfloat16.
__device__ inline uint32_t unpack_to_bf16(uint32_t byte, uint32_t scale) {
  const auto value = [&](uint32_t code) {
    const float tiny = __uint_as_float((code & 7) << 22 | (code & 8) << 28);
    return tiny * 0x1p126f * (scale == 255 ? NAN : power_of_two(scale));
  };
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(value(byte), value(byte >> 4));
  return pair.y << 16 | pair.x;
}

}  // namespace jax_dsa::sm90
