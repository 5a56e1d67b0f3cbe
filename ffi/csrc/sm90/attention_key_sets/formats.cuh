// The formats of quantized latents, and their decoding to bfloat16 in registers.
//
// A lane holds a piece of 16 bytes from each run of 64 bytes of a key. docs/reference/formats.md
// has the layouts.

#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "sm90/attention_common/matrix.cuh"
#include "sm90/common/math.cuh"

namespace jax_dsa::sm90::attention::key_sets {

// These numbers are stored in users' exports.
enum class Format : int32_t { kPlain, kV32, kV32NoRope, kV4, kV41, kV41Fp4 };

struct Layout {
  int code_bytes, rotary_bytes, scale_bytes, block;  // A block is so many channels.
  bool is_fp4;

  constexpr int value_bytes() const { return code_bytes + rotary_bytes; }
  constexpr int channels() const { return code_bytes * (1 + is_fp4) + rotary_bytes / 2; }
};

constexpr Layout layout_of(Format format) {
  switch (format) {
    case Format::kV32: return {512, 128, 16, 128};
    case Format::kV32NoRope: return {512, 0, 16, 128};
    case Format::kV4: return {448, 128, 8, 64};
    case Format::kV41: return {512, 0, 16, 32};
    case Format::kV41Fp4: return {256, 0, 32, 16, true};
    default: return {};
  }
}

// Picks four of eight bytes. A selector of 8 or more gives that byte's sign, eight times over.
__device__ inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selectors));
  return picked;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Unlike a shift, this takes no instruction.
__device__ inline uint16_t half_of(uint32_t word, int which) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return halves[which];
}

// These give one of the pairs of codes in a word as bfloat16, exactly.
__device__ inline uint32_t e4m3_pair(uint32_t codes, int pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(half_of(codes, pair)));
  const float2 x = unpack<half>(halves);
  return pack<nv_bfloat16>(x.x, x.y);
}

// No instruction converts E2M1. But its bits, moved to their places in a bfloat16, are its value
// over 2^126, even if it is subnormal.
__device__ inline uint32_t e2m1_pair(uint32_t codes, int pair) {
  constexpr uint32_t kTwoToThe126 = 0x7e807e80;
  return multiply_pairs(pick_bytes(codes << 4, codes, 0xc480 + 0x1111 * pair) << 2 & 0x81c081c0,
                        kTwoToThe126);
}

// Loads 16 bytes, and brings the rest of their line into L2.
__device__ inline uint4 load_with_line(const uint4* from) {
  uint4 x;
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

// What an absent key reads.
__device__ const uint4 kZeros[layout_of(Format::kV32).value_bytes() / sizeof(uint4)] = {};

// A lane's share of one half of a key's channels. Any rotary part goes with the second half.
template <Format kFormat, int kHalf>
class HalfLatent {
  static constexpr Layout kLayout = layout_of(kFormat);
  static constexpr int kCodeRuns = kLayout.code_bytes / 64, kHalfRuns = kLayout.is_fp4 ? 2 : 4;
  static constexpr int kFirstRun = kHalf * kHalfRuns;
  static constexpr int kScaleWords = kLayout.scale_bytes / 8;

  struct alignas(4 * kScaleWords) Scales {
    uint32_t words[kScaleWords];
  };

 public:
  static constexpr int kRuns = kHalf ? kLayout.value_bytes() / 64 - kFirstRun : kHalfRuns;

  __device__ void load(const char* values, const char* all_scales, uint32_t row) {
    const auto find = [&](const char* table, int bytes) {
      return row == kAbsent ? reinterpret_cast<const char*>(kZeros) : table + size_t{row} * bytes;
    };
    using Words = std::conditional_t<kScaleWords == 1, uint32_t,
                                     std::conditional_t<kScaleWords == 2, uint2, uint4>>;
    reinterpret_cast<Words&>(scales) =
        __ldg(reinterpret_cast<const Words*>(find(all_scales, kLayout.scale_bytes)) + kHalf);
    const auto* from = reinterpret_cast<const uint4*>(find(values, kLayout.value_bytes())) + part();
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      pieces[run] = load_with_line(from + 4 * (kFirstRun + run));
  }

  __device__ uint32_t any_word() const { return pieces[0].x; }

  // Calls `store(panel, piece, x)` for each piece of bfloat16 that comes of a run.
  template <typename Store>
  __device__ void decode(int run, Store store) const {
    if (kFirstRun + run >= kCodeRuns) {
      store(kCodeRuns, 4 * (kFirstRun + run - kCodeRuns) + part(), pieces[run]);
    } else if constexpr (kLayout.is_fp4) {
      decode_fp4(run, store);
    } else {
      decode_fp8(run, store);
    }
  }

 private:
  // Which of the key's four lanes this is.
  __device__ static uint32_t part() { return threadIdx.x % 4; }

  // The byte of the scales at `first + offset`. The offset, which may vary, keeps within two words.
  __device__ uint32_t scale_byte(int first, uint32_t offset) const {
    const int word = first / 4, next = min(word + 1, kScaleWords - 1);
    return pick_bytes(scales.words[word], scales.words[next], first % 4 + offset) & 0xff;
  }

  __device__ float fp8_scale(int run) const {
    if constexpr (kLayout.block == 128) return __uint_as_float(scales.words[run / 2]);
    const uint32_t exponent = scale_byte(run * 64 / kLayout.block, part() * 16 / kLayout.block);
    return exponent == 0xff ? NAN : __uint_as_float(max(exponent << 23, 1u << 22));
  }

  template <typename Store>
  __device__ void decode_fp8(int run, Store store) const {
    const uint32_t scale = pack<nv_bfloat16>(fp8_scale(run), fp8_scale(run));
    const auto piece = [&](uint32_t a, uint32_t b) {
      return uint4{multiply_pairs(e4m3_pair(a, 0), scale), multiply_pairs(e4m3_pair(a, 1), scale),
                   multiply_pairs(e4m3_pair(b, 0), scale), multiply_pairs(e4m3_pair(b, 1), scale)};
    };
    store(kFirstRun + run, 2 * part(), piece(pieces[run].x, pieces[run].y));
    store(kFirstRun + run, 2 * part() + 1, piece(pieces[run].z, pieces[run].w));
  }

  template <typename Store>
  __device__ void decode_fp4(int run, Store store) const {
    const uint32_t words[] = {pieces[run].x, pieces[run].y, pieces[run].z, pieces[run].w};
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      // Lanes that write to different panels take their blocks in turn, to meet in no bank.
      const uint32_t block = turn ^ part() / 2;
      const uint32_t scale = e4m3_pair(scale_byte(8 * run, 2 * part() + block) * 0x101, 0);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair = [&](int j) {
          return multiply_pairs(e2m1_pair(block ? words[2 + i] : words[i], j), scale);
        };
        store(2 * (kFirstRun + run) + part() / 2, 4 * (part() % 2) + 2 * block + i,
              {pair(0), pair(1), pair(2), pair(3)});
      }
    }
  }

  uint4 pieces[kRuns];
  Scales scales;
};

}  // namespace jax_dsa::sm90::attention::key_sets
