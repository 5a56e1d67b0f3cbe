// mbarriers, and the state of a pipeline that is built from them.
//
// A pipeline is a ring of stages in shared memory. Its producer fills a stage and arrives at the
// stage's `full` mbarrier. Its consumer waits there, reads the stage, and arrives at `empty`.

#pragma once

#include <cstdint>

namespace jax_dsa::sm90 {

__device__ inline void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One lane arrives for its whole warp, after `__syncwarp`. racecheck does not follow that order, so
// it needs a build in which every lane arrives for itself.
#ifndef JAX_DSA_EVERY_LANE_ARRIVES
#define JAX_DSA_EVERY_LANE_ARRIVES 0
#endif
constexpr int kWarpArrivals = JAX_DSA_EVERY_LANE_ARRIVES ? 32 : 1;
constexpr int kWarpgroupArrivals = 4 * kWarpArrivals;

__device__ inline void mbarrier_arrive_as_warp(uint32_t barrier) {
  if constexpr (kWarpArrivals > 1) return mbarrier_arrive(barrier);
  __syncwarp();
  asm volatile(
      "{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
          barrier)
      : "memory");
}

// The same for an mbarrier that counts every lane.
__device__ inline void mbarrier_arrive_as_lanes(uint32_t barrier) {
  if constexpr (kWarpArrivals > 1) return mbarrier_arrive(barrier);
  __syncwarp();
  asm volatile(
      "{ .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared.b64 _, [%0], 32; }" ::
          "r"(barrier)
      : "memory");
}

// Arrives, and makes the phase last until TMA or `st.async` has also delivered `bytes`.
__device__ inline void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier `cp.async` copies have landed.
__device__ inline void mbarrier_arrive_after_cp_async(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase with this parity. On a new mbarrier, parity 1 passes at once.
__device__ inline void mbarrier_wait(uint32_t barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(phase)
      : "memory");
}

// A producer's or consumer's place in a ring. The phase flips with each lap.
template <int kStages>
struct PipelineState {
  int stage = 0, phase = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
};

}  // namespace jax_dsa::sm90
