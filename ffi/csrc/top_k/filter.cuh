// The one pass over the scores: those that pass the cut join the candidates, in order of position.

#pragma once

#include "top_k/select.cuh"

namespace jax_dsa::top_k {

// Goes chunk by chunk, 64 bytes a thread, with the next chunk on its way to the registers.
template <typename Score, typename Block>
class Filter {
  using Bits = typename Score::Bits;

 public:
  static constexpr uint32_t kPerThread = 4 * Score::kPerVector;
  static constexpr uint32_t kPerWarp = 32 * kPerThread;
  static constexpr uint32_t kPerChunk = Block::kThreads * kPerThread;

  // Starts the first loads of [from, to). `from` is a multiple of kPerThread. Vectors reach past
  // the window's ends unless `is_guarded`.
  __device__ Filter(Block& block, const Window<Score>& window, uint32_t from, uint32_t to,
                    bool is_guarded)
      : block(block), window(window), at(from), to(to), is_guarded(is_guarded) {
    load(at);
  }

  // Asks L2 for the chunk that lies so many ahead.
  __device__ void prefetch(uint32_t chunks) const {
    if (block.thread) return;
    window.prefetch(at + chunks * kPerChunk, min(to, at + (chunks + 1) * kPerChunk));
  }

  // Returns the number of candidates. Raises the cut whenever they would not fit.
  __device__ uint32_t run(uint32_t k, Cut cut) {
    uint32_t count = 0;
    while (at < to) {
      uint32_t mask = 0;
      if (at + block.warp * kPerWarp < to) {
        transpose();
        load(at + kPerChunk);
        prefetch(2);
        mask = passing(cut);
      }
      const uint32_t own_count = __popc(mask);
      const Sum sum = block.sum(own_count);
      const uint32_t slot = count + sum.before;
      const bool fits = slot + own_count <= Block::kCapacity;
      append(fits ? mask : 0, slot, own_count);
      count += sum.total;
      if (__builtin_expect(count <= Block::kCapacity, true)) {
        at += kPerChunk;
        continue;
      }
      const uint4 stop = block.broadcast(!fits && slot <= Block::kCapacity,
                                         [&] { return uint4{block.thread, slot}; });
      cut = shrink(block, block.close_list(stop.y), k, cut);
      count = k;
      at += stop.x * kPerThread;
      for (uint4& vector : loaded) vector = {};
      load(at);
    }
    return count;
  }

 private:
  Block& block;
  const Window<Score>& window;
  uint32_t at;
  const uint32_t to;
  const bool is_guarded;
  uint4 loaded[4] = {};

  __device__ void load(uint32_t chunk) {
    constexpr uint32_t kStep = 32 * Score::kPerVector;
    const uint32_t first = chunk + block.warp * kPerWarp + block.lane * Score::kPerVector;
    const uint32_t limit = is_guarded ? to / Score::kPerVector * Score::kPerVector : to;
    const Bits* address = window.origin + first;
    load_vector<0>(loaded[0], address, first < limit && (first || !is_guarded));
    load_vector<512>(loaded[1], address, first + kStep < limit);
    load_vector<1024>(loaded[2], address, first + 2 * kStep < limit);
    load_vector<1536>(loaded[3], address, first + 3 * kStep < limit);
  }

  // Warps load with their lanes side by side. Shared memory hands each lane adjacent scores.
  __device__ void transpose() {
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      block.shared.chunk[128 * block.warp + 32 * i + block.lane] = loaded[i];
    }
    __syncwarp();
    if (__builtin_expect(is_guarded, false)) load_ragged_ends();
  }

  // Reads the first vector, and a last one that is not whole, score by score.
  __device__ void load_ragged_ends() {
    const uint32_t last = to / Score::kPerVector * Score::kPerVector;
    const uint32_t position = block.lane < Score::kPerVector
                                  ? block.lane
                                  : max(last, Score::kPerVector) + block.lane - Score::kPerVector;
    if (position >= window.begin && position < to && (position - at) / kPerWarp == block.warp) {
      reinterpret_cast<Bits*>(block.shared.chunk)[position - at] = window.bits_at(position);
    }
    __syncwarp();
  }

  // Bit i says whether the thread's score i passes.
  __device__ uint32_t passing(Cut cut) const {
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
    const uint32_t inside =
        first < to && lowest <= Score::kNanKey ? min(to - first, kPerThread) : 0;
    mask &= __funnelshift_lc(kAllLanes, 0, inside);
    return first ? mask : mask & kAllLanes << window.begin;
  }

  __device__ void append(uint32_t mask, uint32_t slot, uint32_t own_count) {
    const Bits* scores = reinterpret_cast<const Bits*>(block.shared.chunk);
    const auto put = [&](uint32_t slot, uint32_t i) {
      block.shared.candidates.keys[slot] = Score::key(scores[i]);
      block.shared.candidates.positions[slot] = at + i;
    };
    if (__builtin_expect(__any_sync(kAllLanes, own_count > kPerThread * 7 / 8), false)) {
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
      for (slot += own_count; mask;) {
        put(--slot, block.thread * kPerThread + take_highest_bit(mask));
      }
    }
  }
};

}  // namespace jax_dsa::top_k
