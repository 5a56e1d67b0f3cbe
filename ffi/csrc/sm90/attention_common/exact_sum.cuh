// The sums of jax_dsa/_formats/exact_sums.py. While a kernel adds to them they are integers, since
// L2 adds those half as fast again as float64. A last kernel turns them into float64 in place.

#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>
#include <type_traits>

namespace jax_dsa::sm90::attention {

// What a key's terms are whole numbers of: the last place of its rounder.
class Unit {
 public:
  __device__ explicit Unit(float rounder) {
    exponent = max(__float_as_uint(rounder) & 0x7f800000, 0x00800000);
  }

  __device__ float count_in(float x) const {
    return x * __uint_as_float(0x7f000000 - exponent) * 0x1p23f;
  }

  __device__ double size() const { return __uint_as_float(exponent) * 0x1p-23; }

 private:
  uint32_t exponent;
};

// A count of units on top of kZero. That keeps it positive, and so leaves the two highest bits free
// to say that a term was infinite with either sign. NaN sets both.
struct ExactSum {
  static constexpr unsigned long long kZero = 0x0101010101010101, kUp = 1ull << 63, kDown = kUp / 2;

  unsigned long long bits;

  __device__ static bool fits(float units) { return fabsf(units) < 0x1p55f; }

  __device__ void overflow(float units) {
    const unsigned long long flags = (units < 0 ? 0 : kUp) | (units > 0 ? 0 : kDown);
    asm volatile("red.global.or.b64 [%0], %1;" ::"l"(&bits), "l"(flags) : "memory");
  }

  __device__ double value(Unit unit) const {
    const double finite = static_cast<int64_t>(bits - kZero) * unit.size();
    return finite + (bits & kUp ? INFINITY : 0) - (bits & kDown ? INFINITY : 0);
  }
};

// Every byte of an empty sum.
template <typename Sum>
constexpr uint8_t kZeroByte = std::is_same_v<Sum, ExactSum> ? uint8_t(ExactSum::kZero) : 0;

// A warp has the sums of one key.
template <typename Sum>
__global__ void finish_kernel(Sum* sums, const float* rounders, size_t keys, uint32_t channels) {
  const size_t key = (size_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  if (key >= keys) return;
  const Unit unit(rounders[key]);
  for (uint32_t channel = threadIdx.x % 32; channel < channels; channel += 32) {
    Sum& sum = sums[key * channels + channel];
    sum.bits = __double_as_longlong(sum.value(unit));
  }
}

// Floats need nothing more.
template <typename Sum>
cudaError_t finish_sums(void* sums, size_t bytes, const float* rounders, uint32_t channels,
                        cudaStream_t stream) {
  if constexpr (std::is_same_v<Sum, ExactSum>) {
    const size_t keys = bytes / sizeof(Sum) / channels;
    const cudaLaunchConfig_t config = {uint32_t(keys / 8 + 1), 8 * 32, 0, stream};
    return cudaLaunchKernelEx(&config, finish_kernel<Sum>, static_cast<Sum*>(sums), rounders, keys,
                              channels);
  } else {
    return cudaSuccess;
  }
}

}  // namespace jax_dsa::sm90::attention
