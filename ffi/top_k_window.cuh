// A row's window, read in aligned 16-byte vectors whatever its own alignment.
#pragma once

#include <cstdint>

namespace jax_dsa {

// Positions count scores from `origin`, the 16-byte boundary at or before the window's start.
template <typename Score>
struct Window {
  using Bits = typename Score::Bits;
  const Bits* origin;
  uint32_t begin, end;
  // Vectors may reach past the window, but not past the array. These bounds cover those that don't.
  uint32_t vectors_begin, vectors_end;

  __device__ Window(const Bits* first, uint32_t length, const Bits* array, const Bits* array_end) {
    begin = reinterpret_cast<uintptr_t>(first) % sizeof(uint4) / sizeof(Bits);
    end = begin + length;
    origin = first - begin;
    const uint32_t last = end / Score::kPerVector * Score::kPerVector;
    vectors_begin = origin < array ? Score::kPerVector : 0;
    vectors_end = origin + last + Score::kPerVector > array_end ? last : end;
  }

  __device__ uint32_t length() const { return end - begin; }

  __device__ uint4 vector_at(uint32_t position, uint32_t skip) const {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(origin + position + skip));
    return v;
  }

  // Asks L2 for the whole vectors of [from, to).
  __device__ void prefetch(uint32_t from, uint32_t to) const {
#if __CUDA_ARCH__ >= 900
    if (from + Score::kPerVector > to) return;
    const uint32_t bytes = (to - from) / Score::kPerVector * sizeof(uint4);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(origin + from), "r"(bytes));
#endif
  }
};

}  // namespace jax_dsa
