// The one pass over the scores: those that pass the cut join the candidates, in order of position.
#pragma once

#include "top_k_select.cuh"

namespace jax_dsa {

// Goes chunk by chunk, 64 bytes a thread, with the next chunk on its way to the registers.
template <typename Score, typename Block>
class Filter {
  using Bits = typename Score::Bits;

 public:
  static constexpr uint32_t kPerThread = 4 * Score::kPerVector;
  static constexpr uint32_t kPerWarp = 32 * kPerThread;
  static constexpr uint32_t kPerChunk = Block::kThreads * kPerThread;

  // Starts the first loads of [from, to). `from` is a multiple of kPerThread.
  __device__ Filter(Block& block, const Window<Score>& window, uint32_t from, uint32_t to)
      : block(block), window(window), at(from), to(to) {
    load(at);
  }

  // Returns the number of candidates. Raises the cut whenever they would not fit.
  __device__ uint32_t run(uint32_t k, Cut& cut, uint32_t ahead) {
    uint32_t count = 0;
    while (at < to) {
      stage();
      load(at + kPerChunk);
      if (ahead && block.thread == 0) window.prefetch(at + ahead * kPerChunk, min(to, at + (ahead + 1) * kPerChunk));
      const uint32_t mask = passing(cut), own_count = __popc(mask);
      const Sum sum = block.sum(own_count);
      const uint32_t slot = count + sum.before;
      const bool fits = slot + own_count <= Block::kCapacity;
      append(fits ? mask : 0, slot);
      count += sum.total;
      if (count <= Block::kCapacity) {
        at += kPerChunk;
        continue;
      }
      const Bin stop = block.announce(!fits && slot <= Block::kCapacity, {block.thread, slot});
      cut = shrink(block, stop.before, k, cut);
      count = k;
      at += stop.index * kPerThread;
      load(at);
    }
    __syncthreads();
    return count;
  }

 private:
  Block& block;
  const Window<Score>& window;
  uint32_t at;
  const uint32_t to;
  uint4 loaded[4];

  __device__ void load(uint32_t chunk) {
    const uint32_t first = chunk + block.warp * kPerWarp + block.lane * Score::kPerVector;
    const uint32_t limit = min(to, window.vectors_end);
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      const uint32_t position = first + i * kPerWarp / 4;
      const bool is_safe = position < limit && (i || position >= window.vectors_begin);
      loaded[i] = is_safe ? window.vector_at(first, i * kPerWarp / 4) : uint4{};
    }
  }

  __device__ bool is_warp_idle() const { return at + block.warp * kPerWarp >= to; }

  // Warps load with their lanes side by side. Shared memory hands each lane adjacent scores.
  __device__ void stage() {
    if (is_warp_idle()) return;
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      block.shared.chunk[128 * block.warp + 32 * i + block.lane] = loaded[i];
    }
    __syncwarp();
    if (window.vectors_begin || window.vectors_end < window.end) stage_ends_of_array();
  }

  __device__ void stage_ends_of_array() {
    const uint32_t lane = block.lane % Score::kPerVector;
    const bool is_head = block.lane < Score::kPerVector;
    const uint32_t position = is_head ? lane : window.vectors_end + lane;
    if (block.lane < 2 * Score::kPerVector && (!is_head || position < window.vectors_end) &&
        position >= window.begin && position < to && (position - at) / kPerWarp == block.warp) {
      reinterpret_cast<Bits*>(block.shared.chunk)[position - at] = window.origin[position];
    }
    __syncwarp();
  }

  // Bit i says whether the thread's score i passes.
  __device__ uint32_t passing(Cut cut) const {
    if (is_warp_idle()) return 0;
    const uint32_t first = at + block.thread * kPerThread;
    const uint32_t lowest = cut.key + (first >= cut.ties_end);
    const uint32_t rotation = block.lane / 2 % 4;  // Spreads the lanes over the banks.
    uint4 vectors[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      vectors[i] = block.shared.chunk[4 * block.thread + (i + rotation) % 4];
    }
    uint32_t mask = Score::exceeding(vectors, Score::bound_below(lowest));
    if constexpr (kPerThread == 16) mask *= 0x10001u;
    mask = __funnelshift_l(mask, mask, rotation * Score::kPerVector);
    const uint32_t inside = first < to && lowest <= Score::kNanKey ? min(to - first, kPerThread) : 0;
    mask &= __funnelshift_lc(kAllLanes, 0, inside);
    return first ? mask : mask & kAllLanes << window.begin;
  }

  __device__ void append(uint32_t mask, uint32_t slot) {
    const Bits* scores = reinterpret_cast<const Bits*>(block.shared.chunk);
    const auto put = [&](uint32_t slot, uint32_t i) {
      block.shared.candidates[slot] = {Score::key(scores[i]), at + i};
    };
    if (__any_sync(kAllLanes, __popc(mask) > kPerThread * 3 / 4)) {
      // Where nearly all pass, lanes that each took their own scores would share a bank.
      const uint32_t bit = block.lane % kPerThread;
#pragma unroll 4
      for (uint32_t i = block.lane; i < kPerWarp; i += 32) {
        const uint32_t owner_mask = __shfl_sync(kAllLanes, mask, i / kPerThread);
        const uint32_t owner_slot = __shfl_sync(kAllLanes, slot, i / kPerThread);
        if (owner_mask >> bit & 1) {
          put(owner_slot + __popc(owner_mask & ~(kAllLanes << bit)), block.warp * kPerWarp + i);
        }
      }
    } else {
      for (slot += __popc(mask); mask;) {
        const uint32_t bit = 31 - __clz(mask);
        mask ^= 1u << bit;
        put(--slot, block.thread * kPerThread + bit);
      }
    }
  }
};

}  // namespace jax_dsa
