// The key sets kernel's problem, shared memory and barriers. README.md has a table of them.

#pragma once

#include "sm90/attention_common/matrix.cuh"
#include "sm90/attention_common/problem.cuh"
#include "sm90/attention_key_sets/formats.cuh"
#include "sm90/common/mbarrier.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/common/tma.cuh"

namespace jax_dsa::sm90::attention::key_sets {

constexpr int kSets = 2;

// An absent set has no positions.
struct KeySet {
  const char* values;         // [entries or pages, page_size, bytes]. A dense entry is one page.
  const char* scales;         // Likewise, or null.
  const int32_t* page_table;  // [entries, max_pages] or null
  const int32_t* indices;     // [queries, slots] or null
  const int32_t* starts;      // [queries] or null
  const int32_t* ends;        // [queries] or null
  uint32_t slots, positions, pages, max_pages, value_bytes, scale_bytes;
  Divisor page_size;
  Format format;

  // Four lanes bring a quantized key into L2.
  __device__ void prefetch(uint32_t row) const {
    if (row == kAbsent || !scales) return;
    const uint32_t part = threadIdx.x % 4;
    const char* const key = values + size_t{row} * value_bytes + 64 * part;
#pragma unroll
    for (uint32_t byte = 0; byte < 640; byte += 256) {
      if (byte + 64 * part < value_bytes) prefetch_sector(key + byte);
    }
    if (part == 3) prefetch_sector(scales + size_t{row} * scale_bytes);
  }
};

// The sets stand in for kv, indices and lengths.
struct Problem : attention::Problem {
  KeySet sets[kSets];
};

constexpr int kBlockThreads = 4 * kWarpgroupThreads;
constexpr int kStages = 2;
constexpr int kRunTiles = 16;  // The producer looks up the keys of so many tiles at once.

// Where the keys of a run lie in their sets. Of each 16 slots, i and i + 8 form a pair.
struct RunRows {
  uint2 pairs[kRunTiles][kTile / 2];
  uint32_t tiles_with_keys[4];  // As each warp of the producer found them.
};

template <bool kHasTail>
struct Shared {
  static constexpr int kChannels = kValueDim + kHasTail * kPanelSide;

  struct Notes {
    uint4 present;  // From each warp of the producer, a bit for each slot that holds a key.
    uint64_t full[2], scored, empty[2];  // Each half of the channels is handed over on its own.
    uint32_t is_last;                    // Of its task.
    // For each thread's two heads: the factor of the sums before this tile, and after the last one.
    float2 rescale[kTile / 2], shares[kTile / 2];
  };

  Matrix<kTile, kChannels> q;
  // The last panel holds any tail of the keys until they are scored, and then the softmax weights.
  Matrix<kTile, kValueDim + kPanelSide> stages[kStages];
  Notes notes[kStages];
  RunRows rows;
  uint32_t unread[kWarpgroupThreads];  // For the producer's `wait_for`.
};

// Named barriers.
constexpr int kSoftmaxBarrier = 1, kProducerBarrier = 2;

}  // namespace jax_dsa::sm90::attention::key_sets
