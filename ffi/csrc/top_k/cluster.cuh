// The blocks of a cluster each filter a part of one row. The first gathers all their candidates.

#pragma once

#include "top_k/select.cuh"

namespace jax_dsa::top_k {

constexpr __host__ __device__ bool has_clusters(int architecture) {
  return architecture >= 90 && architecture < 120;
}

constexpr uint32_t kMaxClusterSize = 16;

#if __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200
#define JAX_DSA_CLUSTERS 1

template <typename Block>
class Cluster {
  Block& block;
  uint32_t own_count, own_end;  // Lane i holds block i's candidates, and where its groups end.

 public:
  // Meets the other blocks, once this one's `count` candidates are in its shared memory.
  __device__ Cluster(Block& block, uint32_t size, uint32_t count) : block(block) {
    if (block.thread == 0) block.shared.published_count = count;
    block.fill_last_group(count);
    // The barrier's own fences would also wait for global memory.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    arrive();
    wait();
    asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
    own_count = block.lane < size ? in_block(block.lane, block.shared.published_count) : 0;
    own_end = warp_inclusive_sum((own_count + 3) / 4);
  }

  __device__ uint32_t total() const { return __reduce_add_sync(kAllLanes, own_count); }

  // Appends the others' candidates to the first block's, and returns its number of groups.
  __device__ uint32_t gather(uint32_t k, Cut cut) {
    constexpr uint32_t kRoom = Block::kCapacity / 4;
    const uint32_t all = __shfl_sync(kAllLanes, own_end, 31);
    uint32_t groups = __shfl_sync(kAllLanes, own_end, 0), taken = groups;
    while (true) {
      const uint32_t batch = min(all - taken, kRoom - groups);
      copy(taken, batch, groups);
      __syncthreads();
      taken += batch;
      if (__builtin_expect(taken == all, true)) return groups + batch;
      shrink(block, kRoom, k, cut);
      groups = (k + 3) / 4;
    }
  }

  // No block may leave, or reuse its candidates, until all have arrived a second time.
  static __device__ void arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  static __device__ void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

 private:
  template <typename T>
  static __device__ T in_block(uint32_t rank, T& variable) {
    return *static_cast<const T*>(__cluster_map_shared_rank(&variable, rank));
  }

  __device__ void copy(uint32_t from, uint32_t groups, uint32_t to) const {
    auto& list = block.shared.candidates;
#pragma unroll 1
    for (uint32_t i = block.thread; i - block.lane < groups; i += Block::kThreads) {
      uint32_t owner = 0, owner_start = 0;
#pragma unroll
      for (uint32_t step = kMaxClusterSize / 2; step; step /= 2) {
        const uint32_t end = __shfl_sync(kAllLanes, own_end, owner + step - 1);
        if (end <= from + i) owner += step, owner_start = end;
      }
      if (i < groups) {
        const uint4 keys = in_block(owner, group(list.keys, from + i - owner_start));
        const uint4 positions = in_block(owner, group(list.positions, from + i - owner_start));
        group(list.keys, to + i) = keys;
        group(list.positions, to + i) = positions;
      }
    }
  }
};

#endif

}  // namespace jax_dsa::top_k
