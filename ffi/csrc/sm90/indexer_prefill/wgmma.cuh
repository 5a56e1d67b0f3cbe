// The FP8 WGMMAs that multiply a tile of 64 keys by 128 columns of queries.

#pragma once

#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::indexer_prefill {

// The first WGMMA only writes the accumulator, so these take the constraint `c` of each operand.
#define PREFILL_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define PREFILL_16(c, i) \
  PREFILL_4(c, i), PREFILL_4(c, i + 4), PREFILL_4(c, i + 8), PREFILL_4(c, i + 12)
#define PREFILL_64(c) PREFILL_16(c, 0), PREFILL_16(c, 16), PREFILL_16(c, 32), PREFILL_16(c, 48)
#define PREFILL_WGMMA(c, adds, a, b)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 " DSA_FIRST_64 \
               ", %64, %65, " #adds ", 1, 1;"                                        \
               : PREFILL_64(c)                                                       \
               : "l"(a), "l"(b))

// Starts d = a[64, 128] * b[128, 128]^T on one warpgroup. Lane l of warp w gets, in
// d[4 * j + 2 * half + e], row 16 * w + l / 4 + 8 * half of column 8 * j + 2 * (l % 4) + e.
__device__ inline void start_tile_wgmmas(float (&d)[64], MatrixDescriptor a, MatrixDescriptor b) {
  wgmma_fence();
  PREFILL_WGMMA("=f", 0, a.at(0), b.at(0));
#pragma unroll
  for (int byte = 32; byte < 128; byte += 32) PREFILL_WGMMA("+f", 1, a.at(byte), b.at(byte));
  wgmma_commit();
}

}  // namespace jax_dsa::sm90::indexer_prefill
