// A matrix whose rows are vectors: gathering it, multiplying by it, and storing a product's rows.

#pragma once

#include "sm90/common/cp_async.cuh"
#include "sm90/common/fragment.cuh"
#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::attention {

constexpr uint32_t kAbsent = UINT32_MAX;  // The number of no vector.

// A matrix in shared memory: a panel of `kRows` rows for each 64 channels.
template <int kRows, int kChannels>
struct Matrix {
  static constexpr int kPanels = kChannels / kPanelSide, kTallPanelBytes = kRows * kPanelRowBytes;

  char panels[kPanels][kTallPanelBytes];

  __device__ MatrixDescriptor describe(uint32_t first_row = 0) const {
    return MatrixDescriptor(shared_address(panels) + first_row * kPanelRowBytes, kTallPanelBytes);
  }

  // The offset of the 16 channels that WGMMA number `step` sums over.
  __device__ static constexpr int channel_step(int step) {
    return step / kStepsPerPanel * kTallPanelBytes + step % kStepsPerPanel * 32;
  }

  // A warp starts to copy `kCount` rows. Lane i has the number of the vector for `first_row + i`,
  // and one that is not below `count` gives zeros. The vectors fill the channels from `kFirst` to
  // `kEnd`.
  template <int kCount, int kFirst = 0, int kEnd = kChannels>
  __device__ void gather(uint32_t first_row, const char* vectors, uint32_t stride, uint32_t number,
                         uint32_t count) {
    const uint32_t piece = lane() % 8, part = lane() / 8;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const uint32_t wanted = __shfl_sync(kAllLanes, number, i + part);
      const char* from = vectors + piece * 16 + size_t{wanted < count ? wanted : 0} * stride;
      const uint32_t to = shared_address(panels) + (first_row + i / 8 * 8) * kPanelRowBytes +
                          swizzled(i % 8 + part, piece);
#pragma unroll
      for (int panel = 0; panel < (kEnd - kFirst) / kPanelSide; ++panel) {
        cp_async_or_zero(to + (kFirst / kPanelSide + panel) * kTallPanelBytes,
                         from + panel * kPanelRowBytes, wanted < count);
      }
    }
  }
};

// Starts c = a b^T, over all the channels of 64 rows of a and of all rows of b.
template <typename Element, int kRows, int kKeys, int kChannels>
__device__ inline void start_dots(float (&c)[kKeys / 2], const Matrix<kRows, kChannels>& a,
                                  uint32_t first_row, const Matrix<kKeys, kChannels>& b) {
  MatrixDescriptor left = a.describe(first_row), right = b.describe();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kChannels / 16; ++step) {
    wgmma_abt<Element>(c, left.at(a.channel_step(step)), right.at(b.channel_step(step)), step > 0);
  }
  wgmma_commit();
}

// Starts c += weights b.
template <typename Element, int kKeys, int kChannels>
__device__ inline void start_weighted_sum(float (&c)[kChannels / 2],
                                          const uint32_t (&weights)[kKeys / 16][4],
                                          const Matrix<kKeys, kChannels>& b) {
  const MatrixDescriptor right = b.describe();
  fence_registers(c);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma_ab<Element>(c, weights[step], right.at(step * kStepBytes));
  }
  wgmma_commit();
}

// Rounds one of this thread's two rows, and stores it if it `exists`. The row's four lanes trade
// pairs, so that each stores 16 bytes. Returns whether they are all finite.
template <typename Element, int kCount>
__device__ inline bool store_row(char* vector, const float (&c)[kCount], int row, bool exists) {
  uint32_t flags = 0;
#pragma unroll
  for (int first = 0; first < kCount; first += 16) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack<Element>(c[first + 4 * i + 2 * row], c[first + 4 * i + 2 * row + 1]);
      flags |= flag_non_finite<Element>(pairs[i]);
    }
    transpose_lanes<1>(pairs, lane());
    uint4* const to = reinterpret_cast<uint4*>(vector) + first / 4 + lane() % 4;
    if (exists) __stcs(to, {pairs[0], pairs[1], pairs[2], pairs[3]});
  }
  return !flags;
}

}  // namespace jax_dsa::sm90::attention
