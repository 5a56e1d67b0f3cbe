// The FP8 WGMMAs that multiply a tile of 64 keys by 256 columns of queries.

#pragma once

#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::indexer_prefill {

// The first WGMMA only writes the accumulator, so these take the constraint `c` of each operand.
#define PREFILL_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define PREFILL_16(c, i) \
  PREFILL_4(c, i), PREFILL_4(c, i + 4), PREFILL_4(c, i + 8), PREFILL_4(c, i + 12)
#define PREFILL_64(c, i) \
  PREFILL_16(c, i), PREFILL_16(c, i + 16), PREFILL_16(c, i + 32), PREFILL_16(c, i + 48)
#define PREFILL_WGMMA(constraint, accumulate, a, b)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " DSA_FIRST_128 \
               ", %128, %129, " #accumulate ", 1, 1;"                                 \
               : PREFILL_64(constraint, 0), PREFILL_64(constraint, 64)                \
               : "l"(a), "l"(b))

// Starts d = a[64, 128] * b[256, 128]^T on one warpgroup. Lane l of warp w gets, in
// d[4 * j + 2 * half + e], row 16 * w + l / 4 + 8 * half of column 8 * j + 2 * (l % 4) + e.
__device__ inline void start_tile_wgmmas(float (&d)[128], MatrixDescriptor a, MatrixDescriptor b) {
  wgmma_fence();
  PREFILL_WGMMA("=f", 0, a.at(0), b.at(0));
#pragma unroll
  for (int byte = 32; byte < 128; byte += 32) PREFILL_WGMMA("+f", 1, a.at(byte), b.at(byte));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void wait_for_tile_wgmmas(float (&d)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : PREFILL_64("+f", 0), PREFILL_64("+f", 64)::"memory");
}

}  // namespace jax_dsa::sm90::indexer_prefill
