// Checks that the handlers of both indexers make.

#pragma once

#include "common/handler.cuh"
#include "sm90/indexer_decode/problem.cuh"

namespace jax_dsa::sm90::indexer_decode {

inline bool is_power_of_two(int64_t x) { return x > 0 && !(x & (x - 1)); }

inline bool are_vectors(ffi::AnyBuffer values, ffi::AnyBuffer scales, size_t rank) {
  const size_t width = values.element_type() == ffi::U8 ? kChannels / 2 : kChannels;
  return (values.element_type() == ffi::U8 || values.element_type() == ffi::F8E4M3FN) &&
         values.dimensions().size() == rank && values.dimensions().back() == width &&
         values.element_count() && scales.size_bytes() == values.element_count() / width * 4;
}

}  // namespace jax_dsa::sm90::indexer_decode
