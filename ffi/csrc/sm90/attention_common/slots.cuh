// What a slot holds: an index, or with `kUnions` a key and the heads that chose it.
//
// attention_unions/README.md explains the second kind.

#pragma once

#include "sm90/attention_common/tile.cuh"

namespace jax_dsa::sm90::attention {

constexpr int kKeyBits = 24;
constexpr uint32_t kNoKey = (1u << kKeyBits) - 1;  // The slot that pads a union.
constexpr int kHeadsPerOwnerBit = 8;

template <bool kUnions>
constexpr uint32_t kKeyMask = kUnions ? kNoKey : UINT32_MAX;

__device__ inline void mask_unowned_keys(float (&x)[32], int2 pair, float fill) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    // A whole warp agrees on the bit, since its rows are two runs of eight heads.
    const uint32_t slot = part % 2 ? pair.y : pair.x, bit = kKeyBits + 2 * warp() + part / 2;
    uint32_t owned = __ballot_sync(kAllLanes, slot >> bit & 1) >> lane() % 4;
    make_opaque(owned);
#pragma unroll
    for (int first = 0; first < 32; first += 4) {
      if (!(owned & 1u << first)) x[first + part] = fill;
    }
  }
}

// Sets the entries of a tile whose heads have no such key. Lane i holds the slots 2i and 2i + 1.
template <bool kUnions>
__device__ inline void mask_keys(float (&x)[32], int2 pair, uint32_t keys, float fill) {
  if constexpr (kUnions) {
    mask_unowned_keys(x, pair, fill);
  } else {
    mask_absent_keys(x, pair, keys, fill);
  }
}

}  // namespace jax_dsa::sm90::attention
