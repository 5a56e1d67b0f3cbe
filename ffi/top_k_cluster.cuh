// The blocks of a cluster each filter a part of one row. The first gathers all their candidates.
#pragma once

#include "top_k_select.cuh"

namespace jax_dsa {

constexpr __host__ __device__ bool has_clusters(int architecture) {
  return architecture >= 90 && architecture < 120;
}

constexpr uint32_t kMaxClusterSize = 16;

#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
#define JAX_DSA_CLUSTERS 1

template <typename Block>
class Cluster {
  Block& block;
  const uint32_t size;
  uint32_t own_count, own_end;  // Lane i describes block i's place among all the candidates.

 public:
  // Meets the other blocks, once this one's `count` candidates are in its shared memory.
  __device__ Cluster(Block& block, uint32_t size, uint32_t count) : block(block), size(size) {
    if (block.thread == 0) block.shared.published_count = count;
    // The barrier's own fences would also wait for global memory.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    arrive();
    wait();
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    own_count = block.lane < size ? *in_block(block.lane, &block.shared.published_count) : 0;
    own_end = warp_inclusive_sum(own_count);
  }

  __device__ uint32_t total() const { return __shfl_sync(kAllLanes, own_end, 31); }

  // Appends the others' candidates to the first block's, and returns how many it then has.
  __device__ uint32_t gather(uint32_t k, Cut cut) {
    const uint32_t all = total();
    uint32_t count = __shfl_sync(kAllLanes, own_end, 0), taken = count;
    while (true) {
      const uint32_t batch = min(all - taken, Block::kCapacity - count);
      copy(taken, batch, block.shared.candidates + count);
      __syncthreads();
      taken += batch;
      if (taken == all) return count + batch;
      shrink(block, Block::kCapacity, k, cut);
      count = k;
    }
  }

  // No block may leave, or reuse its candidates, until all have arrived a second time.
  static __device__ void arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  static __device__ void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

 private:
  template <typename T>
  static __device__ const T* in_block(uint32_t rank, T* address) {
    return static_cast<const T*>(__cluster_map_shared_rank(address, rank));
  }

  __device__ void copy(uint32_t from, uint32_t count, Candidate* to) const {
    constexpr uint32_t kInFlight = 4;
#pragma unroll 1
    for (uint32_t base = 0; base < count; base += kInFlight * Block::kThreads) {
      Candidate copies[kInFlight];
#pragma unroll
      for (uint32_t j = 0; j < kInFlight; ++j) {
        const uint32_t i = base + j * Block::kThreads + block.thread;
        uint32_t owner = 0, owner_start = 0;
#pragma unroll
        for (uint32_t step = kMaxClusterSize / 2; step; step /= 2) {
          const uint32_t end = __shfl_sync(kAllLanes, own_end, owner + step - 1);
          if (end <= from + i) owner += step, owner_start = end;
        }
        if (i < count) copies[j] = *in_block(owner, block.shared.candidates + from + i - owner_start);
      }
#pragma unroll
      for (uint32_t j = 0; j < kInFlight; ++j) {
        const uint32_t i = base + j * Block::kThreads + block.thread;
        if (i < count) to[i] = copies[j];
      }
    }
  }
};

#endif

}  // namespace jax_dsa
