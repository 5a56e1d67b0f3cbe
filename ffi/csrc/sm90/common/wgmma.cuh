// WGMMA: a warpgroup's asynchronous matrix product, with a float32 accumulator in registers.
// fragment.cuh says which thread holds which element.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "sm90/common/shared_memory.cuh"

namespace jax_dsa::sm90 {

// Keeps the compiler from moving any use of `x` across this point.
template <int kCount>
__device__ inline void fence_registers(float (&x)[kCount]) {
#pragma unroll
  for (float& element : x) asm volatile("" : "+f"(element)::"memory");
}

// Must come before the first WGMMA that uses registers which other instructions have touched.
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Ends a group of WGMMAs.
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the last `kPending` groups. One of those that end has this accumulator.
template <int kPending, int kCount>
__device__ inline void wgmma_wait(float (&accumulator)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  fence_registers(accumulator);
}

// Waits for all the WGMMAs that this warpgroup has started.
template <int kCount>
__device__ inline void wgmma_commit_and_wait(float (&accumulator)[kCount]) {
  wgmma_commit();
  wgmma_wait<0>(accumulator);
}

// Describes a matrix of side-by-side panels to WGMMA. `at` starts it so many bytes further.
struct MatrixDescriptor {
  uint32_t low;

  __device__ explicit MatrixDescriptor(uint32_t address, uint32_t panel_bytes = kPanelBytes)
      : low(address / 16 | panel_bytes / 16 << 16) {}

  __device__ uint64_t at(uint32_t offset) const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRows = 8ull * kPanelRowBytes / 16 << 32;
    return kSwizzle128 | kEightRows | (low + offset / 16);
  }
};

// The descriptor of a strip, whose layout is in fragment.cuh.
__device__ inline uint64_t describe_strip(uint32_t address) {
  return 256ull / 16 << 32 | (128 / 16 << 16 | address / 16);
}

// The accumulator as operands of an `asm` statement, and the lists of their numbers in its text.
#define DSA_8(x, i)                                                                           \
  "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]), "+f"(x[i + 4]), "+f"(x[i + 5]), \
      "+f"(x[i + 6]), "+f"(x[i + 7])
#define DSA_16(x, i) DSA_8(x, i), DSA_8(x, i + 8)
#define DSA_32(x, i) DSA_16(x, i), DSA_16(x, i + 16)
#define DSA_64(x, i) DSA_32(x, i), DSA_32(x, i + 32)
#define DSA_128(x) DSA_64(x, 0), DSA_64(x, 64)
#define DSA_FRAGMENT(x) "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
#define DSA_TEN(n)                                                                                 \
  "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n \
  "9, "
#define DSA_FIRST_16 "{" DSA_TEN() "%10, %11, %12, %13, %14, %15}"
#define DSA_FIRST_30 DSA_TEN() DSA_TEN(1) DSA_TEN(2)
#define DSA_FIRST_32 "{" DSA_FIRST_30 "%30, %31}"
#define DSA_FIRST_64 "{" DSA_FIRST_30 DSA_TEN(3) DSA_TEN(4) DSA_TEN(5) "%60, %61, %62, %63}"
#define DSA_FIRST_96                                                      \
  "{" DSA_FIRST_30 DSA_TEN(3) DSA_TEN(4) DSA_TEN(5) DSA_TEN(6) DSA_TEN(7) \
      DSA_TEN(8) "%90, %91, %92, %93, %94, %95}"
#define DSA_FIRST_128                                                                           \
  "{" DSA_FIRST_30 DSA_TEN(3) DSA_TEN(4) DSA_TEN(5) DSA_TEN(6) DSA_TEN(7) DSA_TEN(8) DSA_TEN(9) \
      DSA_TEN(10) DSA_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}"

#define DSA_TYPED_WGMMA(shape, type, adds, operands, ...)                                     \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " adds                                   \
               ", 0;\n"                                                                       \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands "; }" \
               : __VA_ARGS__)
#define DSA_WGMMA(shape, ...)                    \
  if constexpr (std::is_same_v<Element, half>) { \
    DSA_TYPED_WGMMA(shape, "f16", __VA_ARGS__);  \
  } else {                                       \
    DSA_TYPED_WGMMA(shape, "bf16", __VA_ARGS__); \
  }

// Starts c[64, 64] = a[64, 16] b[64, 16]^T, plus c if `adds`.
template <typename Element>
__device__ inline void wgmma_abt(float (&c)[32], const uint32_t (&a)[4], uint64_t b, bool adds) {
  DSA_WGMMA("m64n64k16", "%37", DSA_FIRST_32 ", {%32, %33, %34, %35}, %36, adds, 1, 1, 0",
            DSA_32(c, 0) : DSA_FRAGMENT(a), "l"(b), "r"(+adds))
}

template <typename Element>
__device__ inline void wgmma_abt(float (&c)[32], uint64_t a, uint64_t b, bool adds) {
  DSA_WGMMA("m64n64k16", "%34", DSA_FIRST_32 ", %32, %33, adds, 1, 1, 0, 0", DSA_32(c, 0) : "l"(a),
            "l"(b), "r"(+adds))
}

// The same for c[64, 128] and b[128, 16].
template <typename Element>
__device__ inline void wgmma_abt(float (&c)[64], uint64_t a, uint64_t b, bool adds) {
  DSA_WGMMA("m64n128k16", "%66", DSA_FIRST_64 ", %64, %65, adds, 1, 1, 0, 0", DSA_64(c, 0) : "l"(a),
            "l"(b), "r"(+adds))
}

// The same for c[64, 32] and b[32, 16]. With `kTransposesA`, a is [16, 64].
template <typename Element, bool kTransposesA = false>
__device__ inline void wgmma_abt(float (&c)[16], uint64_t a, uint64_t b, bool adds) {
  DSA_WGMMA("m64n32k16", "%18", DSA_FIRST_16 ", %16, %17, adds, 1, 1, %19, 0",
            DSA_16(c, 0) : "l"(a), "l"(b), "r"(+adds), "n"(+kTransposesA))
}

// Starts c[64, 64] = a[64, 16] b[16, 64], plus c if `adds`. With `kTransposesA`, a is [16, 64].
template <typename Element, bool kTransposesA = false>
__device__ inline void wgmma_ab(float (&c)[32], uint64_t a, uint64_t b, bool adds) {
  DSA_WGMMA("m64n64k16", "%34", DSA_FIRST_32 ", %32, %33, adds, 1, 1, %35, 1",
            DSA_32(c, 0) : "l"(a), "l"(b), "r"(+adds), "n"(+kTransposesA))
}

template <typename Element, bool kTransposesA = false>
__device__ inline void wgmma_ab(float (&c)[64], uint64_t a, uint64_t b, bool adds) {
  DSA_WGMMA("m64n128k16", "%66", DSA_FIRST_64 ", %64, %65, adds, 1, 1, %67, 1",
            DSA_64(c, 0) : "l"(a), "l"(b), "r"(+adds), "n"(+kTransposesA))
}

// Starts c[64, n] += a[64, 16] b[16, n], for n of 64, 128, 192 or 256.
template <typename Element, int kCount>
__device__ inline void wgmma_ab(float (&c)[kCount], const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kCount == 32) {
    DSA_WGMMA("m64n64k16", "1", DSA_FIRST_32 ", {%32, %33, %34, %35}, %36, adds, 1, 1, 1",
              DSA_32(c, 0) : DSA_FRAGMENT(a), "l"(b))
  } else if constexpr (kCount == 64) {
    DSA_WGMMA("m64n128k16", "1", DSA_FIRST_64 ", {%64, %65, %66, %67}, %68, adds, 1, 1, 1",
              DSA_64(c, 0) : DSA_FRAGMENT(a), "l"(b))
  } else if constexpr (kCount == 96) {
    DSA_WGMMA("m64n192k16", "1", DSA_FIRST_96 ", {%96, %97, %98, %99}, %100, adds, 1, 1, 1",
              DSA_64(c, 0), DSA_32(c, 64) : DSA_FRAGMENT(a), "l"(b))
  } else {
    DSA_WGMMA("m64n256k16", "1", DSA_FIRST_128 ", {%128, %129, %130, %131}, %132, adds, 1, 1, 1",
              DSA_128(c) : DSA_FRAGMENT(a), "l"(b))
  }
}

// Starts c[64, 256] = a[64, 16] b[16, 256], plus c if `adds`.
template <typename Element>
__device__ inline void wgmma_ab(float (&c)[128], uint64_t a, uint64_t b, bool adds) {
  DSA_WGMMA("m64n256k16", "%130", DSA_FIRST_128 ", %128, %129, adds, 1, 1, 0, 1",
            DSA_128(c) : "l"(a), "l"(b), "r"(+adds))
}

}  // namespace jax_dsa::sm90
