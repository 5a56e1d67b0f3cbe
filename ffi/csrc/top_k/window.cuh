// A row's window, read in aligned 16-byte vectors whatever its own alignment.

#pragma once

#include <cstdint>

namespace jax_dsa::top_k {

// Leaves `vector` alone unless `is_wanted`.
template <uint32_t kOffset>
__device__ void load_vector(uint4& vector, const void* address, bool is_wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %6, 0;"
      "  @p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4 + %5]; }"
      : "+r"(vector.x), "+r"(vector.y), "+r"(vector.z), "+r"(vector.w)
      : "l"(address), "n"(kOffset), "r"(uint32_t{is_wanted}));
}

// Positions count scores from `origin`, the 16-byte boundary at or before the window's start.
template <typename Score>
struct Window {
  using Bits = typename Score::Bits;
  const Bits* origin;
  uint32_t begin, end;

  __device__ Window(const Bits* first, uint32_t length) {
    begin = uint32_t(reinterpret_cast<uintptr_t>(first)) % sizeof(uint4) / sizeof(Bits);
    end = begin + length;
    origin = reinterpret_cast<const Bits*>(reinterpret_cast<uintptr_t>(first) & -sizeof(uint4));
  }

  __device__ uint32_t length() const { return end - begin; }

  __device__ uint32_t key_at(uint32_t position) const { return Score::key(bits_at(position)); }

  __device__ Bits bits_at(uint32_t position) const {
    __builtin_assume(__isGlobal(origin));
    return origin[position];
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

}  // namespace jax_dsa::top_k
