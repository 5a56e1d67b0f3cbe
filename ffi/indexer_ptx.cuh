// The Hopper instructions that the indexer uses: barriers, asynchronous copies and FP8 wgmma.

#pragma once

#include <cuda.h>

#include <cstdint>

namespace jax_dsa::indexer {

constexpr unsigned kWholeWarp = ~0u;

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Completes a phase whenever its arrivals, and the bytes of the copies that signal it, are in.
struct PhaseBarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of slots, and the parity of the lap that it is on.
template <int kSlots>
struct Cursor {
  int slot = 0, parity = 0;

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

__device__ inline void sync_named(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void arrive_named(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Copies the box of `map` that begins at `row`. Rows outside the tensor read as zeros.
__device__ inline void copy_tile(void* tile, int bytes, const CUtensorMap& map, int row,
                                 PhaseBarrier& done) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %4;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {0, %2}], [%3];" ::"r"(shared_address(tile)),
      "l"(&map), "r"(row), "r"(shared_address(&done)), "r"(bytes)
      : "memory");
}

__device__ inline void copy_16_bytes(void* to_shared, const void* from_global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to_shared)),
               "l"(from_global)
               : "memory");
}

// Waits for this thread's 16-byte copies, and shows them to the tensor cores.
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes rows of 128 bytes, swizzled in groups of 8, to the tensor cores.
__device__ inline uint64_t tile_descriptor(const void* tile) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1 << 16 | shared_address(tile) / 16;
}

#define JAX_DSA_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define JAX_DSA_16(c, i) \
  JAX_DSA_4(c, i), JAX_DSA_4(c, i + 4), JAX_DSA_4(c, i + 8), JAX_DSA_4(c, i + 12)
#define JAX_DSA_64(c, i) \
  JAX_DSA_16(c, i), JAX_DSA_16(c, i + 16), JAX_DSA_16(c, i + 32), JAX_DSA_16(c, i + 48)
#define JAX_DSA_TEN(t) \
  ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define JAX_DSA_WGMMA(constraint, accumulate, a, b)                                               \
  asm volatile(                                                                                   \
      "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9"      \
      JAX_DSA_TEN(1) JAX_DSA_TEN(2) JAX_DSA_TEN(3) JAX_DSA_TEN(4) JAX_DSA_TEN(5) JAX_DSA_TEN(6)   \
      JAX_DSA_TEN(7) JAX_DSA_TEN(8) JAX_DSA_TEN(9) JAX_DSA_TEN(10) JAX_DSA_TEN(11)                \
      ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, " #accumulate ", 1, 1;"             \
      : JAX_DSA_64(constraint, 0), JAX_DSA_64(constraint, 64)                                     \
      : "l"(a), "l"(b))

// Starts d = a[64, 128] * b[256, 128]^T on one warpgroup. Lane l of warp w gets, in
// d[4 * j + 2 * half + e], row 16 * w + l / 4 + 8 * half of column 8 * j + 2 * (l % 4) + e.
__device__ inline void start_product(float (&d)[128], uint64_t a, uint64_t b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  JAX_DSA_WGMMA("=f", 0, a, b);
#pragma unroll
  for (int step = 2; step < 8; step += 2) JAX_DSA_WGMMA("+f", 1, a + step, b + step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

__device__ inline void finish_product(float (&d)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;"
               : JAX_DSA_64("+f", 0), JAX_DSA_64("+f", 64)::"memory");
}

}  // namespace jax_dsa::indexer
