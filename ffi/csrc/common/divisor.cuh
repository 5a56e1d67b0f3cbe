// Division by a number that the host knows, in three instructions where the GPU's takes twenty.

#pragma once

#include <cstdint>

namespace jax_dsa {

// Exact for dividends and divisors below 2^31 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;

  Divisor(uint32_t value) : value_(value) {
    while (uint64_t{1} << shift_ < value) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  __host__ __device__ uint32_t value() const { return value_; }

  friend __device__ uint32_t operator/(uint32_t x, const Divisor& divisor) {
    return (__umulhi(x, divisor.multiplier_) + x) >> divisor.shift_;
  }

  friend __device__ uint32_t operator%(uint32_t x, const Divisor& divisor) {
    return x - x / divisor * divisor.value_;
  }

 private:
  uint32_t value_ = 1, multiplier_ = 1, shift_ = 0;
};

}  // namespace jax_dsa
