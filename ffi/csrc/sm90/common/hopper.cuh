// Hopper's asynchronous copies, barriers and warpgroup matrix products.
//
// Matrices lie in shared memory as panels: 64 rows of 64 two-byte elements, with the 16-byte pieces
// of each row permuted by the 128-byte swizzle. Shared addresses are 32-bit integers.

#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_dsa::hopper {

constexpr int kWarpgroup = 128;
constexpr int kPanelSide = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kPanelBytes = kPanelSide * kPanelRowBytes;
constexpr int kStepBytes = 16 * kPanelRowBytes;  // The rows that one product sums over.
constexpr int kWarpBytes = kPanelBytes / 4;      // The rows of a result that one warp holds.

__device__ inline uint32_t shared_address(const void* x) { return __cvta_generic_to_shared(x); }

// The block's dynamic shared memory. The shuffle keeps its address in a register: the assembler
// would read it again from a slow special one at each use.
template <typename Shared>
__device__ inline Shared& block_memory() {
  extern __shared__ __align__(1024) uint8_t whole[];
  return *static_cast<Shared*>(
      __cvta_shared_to_generic(__shfl_sync(~0u, shared_address(whole), 0)));
}

// Makes the compiler work out again what follows from `x`, and not keep it all in registers.
__device__ inline void forget(uint32_t& x) { asm volatile("" : "+r"(x)); }

__device__ inline uint32_t thread() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline uint32_t lane() { return thread() % 32; }
__device__ inline uint32_t warp() { return thread() % kWarpgroup / 32; }  // In its warpgroup.

// The shuffle shows the compiler that a whole warp agrees.
__device__ inline int warpgroup() { return __shfl_sync(~0u, threadIdx.x / kWarpgroup, 0); }

// Where the 16-byte `piece` of `row` lies in a panel.
__device__ inline uint32_t swizzled(uint32_t row, uint32_t piece) {
  return row * kPanelRowBytes + (piece ^ row % 8) * 16;
}

template <typename Element>
__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename Element>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, half>) {
    return __half22float2(reinterpret_cast<const half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A kernel that is launched to overlap the one before it may start once that one allows it, and
// must wait before it reads that one's results.

__device__ inline void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Named barriers. Unlike `bar.sync`, `barrier.sync` lets warps wait at different instructions.

__device__ inline void sync_threads(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline void pass_threads(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ inline bool sync_or(int name, int threads, bool x) {
  uint32_t any = x;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "+r"(any)
      : "r"(name), "r"(threads)
      : "memory");
  return any;
}

// Barriers in shared memory.

// A place in a ring of slots, and the parity of the lap that it is on.
template <int kSlots>
struct Cursor {
  int slot = 0, parity = 0;

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

__device__ inline void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One lane arrives for its whole warp, after `__syncwarp`. racecheck does not follow that order, so
// it needs a build in which every lane arrives for itself.
#ifndef JAX_DSA_EVERY_LANE_ARRIVES
#define JAX_DSA_EVERY_LANE_ARRIVES 0
#endif
constexpr int kWarpArrivals = JAX_DSA_EVERY_LANE_ARRIVES ? 32 : 1;
constexpr int kWarpgroupArrivals = 4 * kWarpArrivals;

__device__ inline void arrive_as_warp(uint32_t barrier) {
  if constexpr (kWarpArrivals > 1) return arrive(barrier);
  __syncwarp();
  asm volatile(
      "{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
          barrier)
      : "memory");
}

__device__ inline void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void wait(uint32_t barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// Clusters of two blocks.

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// The same place in the other block's shared memory.
__device__ inline uint32_t in_partner(uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(~blockIdx.x % 2));
  return address;
}

__device__ inline void arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The barrier's phase then lasts until `bytes` have been sent to it.
__device__ inline void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void send(uint32_t to, float4 x, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
      "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "r"(barrier)
      : "memory");
}

__device__ inline void send_bytes(uint32_t to, uint32_t from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
      "[%0], [%1], %2, [%3];" ::"r"(to),
      "r"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Moving data.

// Starts a copy of 16 bytes. Unless `is_present`, it reads nothing and writes zeros.
__device__ inline void copy_or_zero(uint32_t to, const void* from, bool is_present) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_present ? 16 : 0)
               : "memory");
}

// Waits for all the copies that this thread has started.
__device__ inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The copy engine's copies take an L2 policy. `cp.async` must not: ptxas 13.0 can miscompile that.
__device__ inline uint64_t cache_policy(bool is_read_once) {
  uint64_t early, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(early));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_read_once ? early : normal;
}

__device__ inline void copy_bytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                                  uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Copies the box of `map` that begins at `row`. Rows outside the tensor read as zeros.
__device__ inline void copy_rows(uint32_t to, const CUtensorMap& map, int row, uint32_t barrier,
                                 uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2}], [%3], %4;" ::"r"(to),
      "l"(&map), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void add_to_global(float* to, const float (&x)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x[0]), "f"(x[1]),
               "f"(x[2]), "f"(x[3])
               : "memory");
}

__device__ inline void load_fragment(uint32_t (&x)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(from)
               : "memory");
}

__device__ inline void store_fragment(uint32_t to, const uint32_t (&x)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// Where this thread points for the warpgroup's 64 x 16 fragment number `step` of side-by-side
// panels.
__device__ inline uint32_t fragment(uint32_t panels, int step) {
  const uint32_t thread = threadIdx.x % kWarpgroup;
  const uint32_t first = panels + swizzled(thread / 32 * 16 + thread % 16, thread / 16 % 2);
  return (first ^ step % 4 * 32) + step / 4 * kPanelBytes;
}

__device__ inline uint4 load_piece(uint32_t from) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

__device__ inline float2 load_pair(uint32_t from) {
  float2 x;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "r"(from) : "memory");
  return x;
}

__device__ inline void store_pair(uint32_t to, const float (&x)[2]) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x[0]), "f"(x[1]) : "memory");
}

// Matrix products. Thread t holds rows t / 32 * 16 + t % 32 / 4 and that plus 8 of a result:
// element i is in the row i / 2 % 2 of those two, and in column i / 4 * 8 + t % 4 * 2 + i % 2.

__device__ inline uint32_t result_row(int i) { return warp() * 16 + lane() / 4 + 8 * i; }

// Lets the tensor cores read what ordinary stores and copies wrote to shared memory.
__device__ inline void publish_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving any use of `x` across this point.
template <int kCount>
__device__ inline void pin(float (&x)[kCount]) {
#pragma unroll
  for (float& element : x) asm volatile("" : "+f"(element)::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kCount>
__device__ inline void finish_products(float (&result)[kCount]) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(result);
}

// Describes a matrix of side-by-side panels to the tensor cores.
struct Matrix {
  uint32_t low;

  __device__ explicit Matrix(uint32_t address) : low(address / 16 | kPanelBytes / 16 << 16) {}

  __device__ uint64_t at(uint32_t offset) const {
    constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRows = 8ull * kPanelRowBytes / 16 << 32;
    return kSwizzle128 | kEightRows | (low + offset / 16);
  }
};

// A strip is one 64 x 16 fragment on its own, as 8 x 8 blocks in row-major order.
constexpr int kStripBytes = kPanelBytes / 4;

__device__ inline uint32_t strip_offset() {
  const uint32_t thread = threadIdx.x % kWarpgroup;
  return thread / 32 * 512 + thread / 8 % 2 * 256 + thread / 16 % 2 * 128 + thread % 8 * 16;
}

__device__ inline uint64_t describe_strip(uint32_t address) {
  return 256ull / 16 << 32 | (128 / 16 << 16 | address / 16);
}

#define DSA_8(x, i)                                                                           \
  "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]), "+f"(x[i + 4]), "+f"(x[i + 5]), \
      "+f"(x[i + 6]), "+f"(x[i + 7])
#define DSA_16(x, i) DSA_8(x, i), DSA_8(x, i + 8)
#define DSA_32(x, i) DSA_16(x, i), DSA_16(x, i + 16)
#define DSA_128(x) DSA_32(x, 0), DSA_32(x, 32), DSA_32(x, 64), DSA_32(x, 96)
#define DSA_TEN(n)                                                                                 \
  "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n \
  "9, "
#define DSA_FIRST_16 "{" DSA_TEN() "%10, %11, %12, %13, %14, %15}"
#define DSA_FIRST_30 DSA_TEN() DSA_TEN(1) DSA_TEN(2)
#define DSA_FIRST_32 "{" DSA_FIRST_30 "%30, %31}"
#define DSA_FIRST_128                                                                           \
  "{" DSA_FIRST_30 DSA_TEN(3) DSA_TEN(4) DSA_TEN(5) DSA_TEN(6) DSA_TEN(7) DSA_TEN(8) DSA_TEN(9) \
      DSA_TEN(10) DSA_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}"
#define DSA_TYPED_PRODUCT(shape, type, adds, operands, ...)                                   \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, " adds                                   \
               ", 0;\n"                                                                       \
               "wgmma.mma_async.sync.aligned." shape ".f32." type "." type " " operands "; }" \
               : __VA_ARGS__)
#define DSA_PRODUCT(shape, ...)                    \
  if constexpr (std::is_same_v<Element, half>) {   \
    DSA_TYPED_PRODUCT(shape, "f16", __VA_ARGS__);  \
  } else {                                         \
    DSA_TYPED_PRODUCT(shape, "bf16", __VA_ARGS__); \
  }

// Starts c[64, 64] = a[64, 16] b[64, 16]^T, plus c if `adds`.
template <typename Element>
__device__ inline void multiply_transposed(float (&c)[32], const uint32_t (&a)[4], uint64_t b,
                                           bool adds) {
  DSA_PRODUCT("m64n64k16", "%37", DSA_FIRST_32 ", {%32, %33, %34, %35}, %36, adds, 1, 1, 0",
              DSA_32(c, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(+adds))
}

template <typename Element>
__device__ inline void multiply_transposed(float (&c)[32], uint64_t a, uint64_t b, bool adds) {
  DSA_PRODUCT("m64n64k16", "%34", DSA_FIRST_32 ", %32, %33, adds, 1, 1, 0, 0",
              DSA_32(c, 0) : "l"(a), "l"(b), "r"(+adds))
}

// The same for c[64, 32] and b[32, 16]. With `kTransposesA`, a is [16, 64].
template <typename Element, bool kTransposesA = false>
__device__ inline void multiply_transposed(float (&c)[16], uint64_t a, uint64_t b, bool adds) {
  DSA_PRODUCT("m64n32k16", "%18", DSA_FIRST_16 ", %16, %17, adds, 1, 1, %19, 0",
              DSA_16(c, 0) : "l"(a), "l"(b), "r"(+adds), "n"(+kTransposesA))
}

// Starts c[64, 64] = a[64, 16] b[16, 64], plus c if `adds`. With `kTransposesA`, a is [16, 64].
template <typename Element, bool kTransposesA = false>
__device__ inline void multiply(float (&c)[32], uint64_t a, uint64_t b, bool adds) {
  DSA_PRODUCT("m64n64k16", "%34", DSA_FIRST_32 ", %32, %33, adds, 1, 1, %35, 1",
              DSA_32(c, 0) : "l"(a), "l"(b), "r"(+adds), "n"(+kTransposesA))
}

// Starts c[64, 256] = a[64, 16] b[16, 256], plus c if `adds`.
template <typename Element>
__device__ inline void multiply(float (&c)[128], uint64_t a, uint64_t b, bool adds) {
  DSA_PRODUCT("m64n256k16", "%130", DSA_FIRST_128 ", %128, %129, adds, 1, 1, 0, 1",
              DSA_128(c) : "l"(a), "l"(b), "r"(+adds))
}

// Rounds the columns 16 * `step` to 16 * `step` + 15 of a result, and stores them in its panel.
template <typename Element, int kCount>
__device__ inline void store_columns(uint32_t panels, const float (&c)[kCount], int step) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = pack<Element>(c[8 * step + 2 * i], c[8 * step + 2 * i + 1]);
  store_fragment(fragment(panels, step), pairs);
}

template <typename Element, int kCount>
__device__ inline void store_panel(uint32_t panels, const float (&c)[kCount]) {
#pragma unroll
  for (int step = 0; step < kCount / 8; ++step) store_columns<Element>(panels, c, step);
}

// Rounds a result, and stores its columns as the first rows of a panel.
template <typename Element, int kCount>
__device__ inline void store_transposed(uint32_t panel, const float (&c)[kCount]) {
  const uint32_t to = panel + swizzled(lane() / 16 * 8 + lane() % 8, 2 * warp() + lane() / 8 % 2);
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     to + i / 8 * kStepBytes),
                 "r"(pack<Element>(c[i], c[i + 1])), "r"(pack<Element>(c[i + 2], c[i + 3])),
                 "r"(pack<Element>(c[i + 4], c[i + 5])), "r"(pack<Element>(c[i + 6], c[i + 7]))
                 : "memory");
  }
}

}  // namespace jax_dsa::hopper
