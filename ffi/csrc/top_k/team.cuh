// A team is the blocks that hold one row in their registers: a single block, or a cluster.
// `ClusterTeam` explains the methods, which have little to do for a single block.

#pragma once

#include "top_k/cluster.cuh"

namespace jax_dsa::top_k {

// The bin of the last winner. `rank` counts within it, and `earlier` of its scores lie in earlier
// blocks.
struct Threshold {
  uint32_t bin, rank, count, earlier;
};

template <typename Block>
struct BlockTeam {
  static constexpr uint32_t kBins = Block::kBins;
  static constexpr uint32_t member = 0, size = 1;
  struct Shared {};

  Block& block;

  template <typename Unused>
  __device__ BlockTeam(Block& block, Unused&) : block(block) {}

  __device__ void set_size(uint32_t) {}

  __device__ Threshold find_threshold(uint32_t rank, uint32_t& /*earlier_winners*/) {
    const uint4 found = block.find_bin(
        rank, [&](Bin bin) { return uint4{bin.index, rank - bin.before, bin.count}; });
    return {found.x, found.y, found.z, 0};
  }

  __device__ Range min_max(Range own) { return block.min_max(own); }
  __device__ const Candidate* share_finalists(Threshold) { return block.shared.spare; }
  __device__ void hand_winners_to_first(uint32_t, uint32_t, uint32_t) {}
  __device__ void sync() { __syncthreads(); }
};

// What the other blocks write to this one's shared memory, and the mbarriers that count its bytes.
template <typename Block>
struct alignas(16) Inbox {
  uint16_t histograms[kMaxClusterSize][Block::kThreads];
  Candidate finalists[Block::kMaxFinalists];
  uint2 ranges[kMaxClusterSize];
  uint64_t has_histograms, has_details, has_winners;
};

#ifdef JAX_DSA_CLUSTERS

// Each block sends to all, so that every one of them can take each decision by itself.
template <typename Block>
class ClusterTeam {
 public:
  static constexpr uint32_t kBins = Block::kThreads;
  static_assert(Block::kWarps == kMaxClusterSize, "a warp sends to each block");
  using Shared = Inbox<Block>;

  const uint32_t member = blockIdx.y;
  uint32_t size;

  __device__ ClusterTeam(Block& block, Shared& inbox) : block(block), inbox(inbox) {
    if (block.thread == 0) {
      for (uint64_t* barrier : {&inbox.has_histograms, &inbox.has_details, &inbox.has_winners}) {
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(address(barrier)) : "memory");
      }
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    Cluster<Block>::arrive();
  }

  // The first `count` blocks stay. By now all can receive.
  __device__ void set_size(uint32_t count) {
    size = count;
    Cluster<Block>::wait();
  }

  // Adds to `earlier_winners` this thread's part of the better bins' scores in earlier blocks.
  __device__ Threshold find_threshold(uint32_t rank, uint32_t& earlier_winners) {
    __syncthreads();
    if (block.warp < size) {
#pragma unroll
      for (uint32_t i = block.lane; i < kBins / 4; i += 32) {
        const uint4 four = group(block.shared.histogram, i);
        send(block.warp, &inbox.histograms[member][4 * i],
             {four.x | four.y << 16, four.z | four.w << 16}, inbox.has_histograms);
      }
    }
    phase ^= 1;
    receive(inbox.has_histograms, size * sizeof(inbox.histograms[0]), phase);

    uint32_t earlier = 0, count = 0;
#pragma unroll
    for (uint32_t other = 0; other < kMaxClusterSize; ++other) {
      if (other == member) earlier = count;
      if (other < size) count += inbox.histograms[other][block.thread];
    }
    const uint32_t before = block.sum(count).before;
    block.shared.histogram[block.thread] = 0;
    if (before + count < rank) earlier_winners += earlier;
    const uint4 found = block.broadcast(rank - 1 - before < count, [&] {
      return uint4{block.thread, rank - before, count, earlier};
    });
    return {found.x, found.y, found.z, found.w};
  }

  // The smallest range that holds those of all the team's threads.
  __device__ Range min_max(Range own) {
    own = block.min_max(own);
    if (block.thread < size) {
      send(block.thread, &inbox.ranges[member], {own.low, own.high}, inbox.has_details);
    }
    receive(inbox.has_details, size * sizeof(uint2), phase);
    const uint2 other = inbox.ranges[min(block.lane, size - 1)];
    return {__reduce_min_sync(kAllLanes, other.x), __reduce_max_sync(kAllLanes, other.y)};
  }

  // Gives every block the whole team's scores in the threshold's bin.
  __device__ const Candidate* share_finalists(Threshold threshold) {
    if (block.warp < size) {
#pragma unroll 1
      for (uint32_t i = block.lane; i < block.shared.finalist_count; i += 32) {
        const Candidate finalist = block.shared.spare[i];
        send(block.warp, &inbox.finalists[threshold.earlier + i], {finalist.key, finalist.position},
             inbox.has_details);
      }
    }
    receive(inbox.has_details, threshold.count * sizeof(Candidate), phase);
    return inbox.finalists;
  }

  // This block has `count` of the k winners, from the place `first` on.
  __device__ void hand_winners_to_first(uint32_t first, uint32_t count, uint32_t k) {
    if (member == 0) return receive(inbox.has_winners, (k - count) * sizeof(Candidate), 0);
#pragma unroll 1
    for (uint32_t i = block.thread; i < count; i += Block::kThreads) {
      const Candidate winner = block.shared.winners[i];
      send(0, &block.shared.winners[first + i], {winner.key, winner.position}, inbox.has_winners);
    }
  }

  // Afterwards each block sees what the others have written to global memory.
  __device__ void sync() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

 private:
  static __device__ uint32_t address(const void* x) { return __cvta_generic_to_shared(x); }

  static __device__ void send(uint32_t receiver, void* place, uint2 words, uint64_t& barrier) {
    asm volatile(
        "{ .reg .u32 place, barrier;\n"
        "mapa.shared::cluster.u32 place, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
        " [place], {%3, %4}, [barrier]; }" ::"r"(address(place)),
        "r"(address(&barrier)), "r"(receiver), "r"(words.x), "r"(words.y)
        : "memory");
  }

  __device__ void receive(uint64_t& barrier, uint32_t bytes, uint32_t parity) const {
    if (block.thread == 0) {
      asm volatile(
          "{ .reg .pred done; mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;\n"
          "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %2;\n"
          "@!done bra again; }" ::"r"(address(&barrier)),
          "r"(bytes), "r"(parity)
          : "memory");
    }
    __syncthreads();
  }

  Block& block;
  Shared& inbox;
  uint32_t phase = 1;  // Histograms and details take turns, so neither overtakes its readers.
};

#else

// The host needs only its size, and a chip without clusters never launches it.
template <typename Block>
struct ClusterTeam : BlockTeam<Block> {
  using Shared = Inbox<Block>;
  __device__ ClusterTeam(Block& block, Shared& inbox) : BlockTeam<Block>(block, inbox) {}
};

#endif

}  // namespace jax_dsa::top_k
