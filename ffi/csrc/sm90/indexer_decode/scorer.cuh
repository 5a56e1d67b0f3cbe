// The decode scorer, whose cost is reading the keys. README.md explains the design.
//
// A scorer is a consumer warpgroup that scores and a producer warp that fetches. Each consumer warp
// hands 16 keys of every tile to WGMMA from registers.

#pragma once

#include <cmath>

#include "sm90/common/fragment.cuh"
#include "sm90/indexer_decode/pipeline.cuh"
#include "sm90/indexer_decode/query.cuh"

namespace jax_dsa::sm90::indexer_decode {

constexpr int kBlocksPerMultiprocessor = 3;

// Where a job's scores go.
struct Destination {
  float* scores;   // Of the bundle's first row, from the column `start` on.
  int start, end;  // No column from `end` on is stored.
  float absent;    // Stored for a column that has no key.
};

template <int kHeads, bool kFp4>
class Scorer {
  using Pipeline = KeyPipeline<kFp4>;
  static constexpr int kSegmentTiles = 32;  // A misfit makes this many tiles slow.

 public:
  struct alignas(1024) Shared {
    Pipeline pipeline;
    float weights[kMaxBundleQueries + 1][kHeads];  // The last are those of `bf16_query`.
    alignas(kFp4 ? 1024 : 1) uint8_t bf16_query[kFp4 ? 2 * kPanelBytes : 1];  // For misfits.
  };
  using QueryTile = uint8_t[kHeads * kChannels];  // A bundle's lie after `Shared`.

  __device__ Scorer(const Problem& problem, Shared& shared) : problem_(problem), shared_(shared) {}

  // Calls `visit(job)` for each job that the producer posts. It must score the job.
  template <typename Visit>
  __device__ void for_each_job(Visit visit) {
    shared_.pipeline.init(problem_);
    for (int phase = 0;; phase ^= 1) {
      const Job job = shared_.pipeline.take_job(phase);
      if (job.first_tile == job.end_tile) return;
      visit(job);
    }
  }

  // All the consumers leave together, and see each other's scores.
  __device__ void score(const Job& job, Destination destination) {
    const auto [bundle, first_tile, end_tile] = job;
    destination_ = destination;
    const bool has_misfit_query = load_queries(bundle);
    if constexpr (kFp4) {
      for (int first = first_tile; first < end_tile; first += kSegmentTiles) {
        const int end = min(first + kSegmentTiles, end_tile);
        const bool has_misfit_key = score_tiles(bundle, first, end);
        if (any(has_misfit_query || has_misfit_key)) score_misfits(bundle, first, end);
      }
    } else {
      score_tiles(bundle, first_tile, end_tile);
      sync();  // The next bundle's queries may now replace these.
    }
  }

 private:
  __device__ void sync() const { named_barrier_sync(kConsumerBarrier, kConsumerThreads); }
  __device__ bool any(bool x) const {
    return named_barrier_or(kConsumerBarrier, kConsumerThreads, x);
  }

  __device__ bool load_queries(const Bundle& bundle) {
    bool misfits = false;
#pragma unroll 1
    for (int i = 0; i < bundle.queries; ++i) {
      misfits |= load_query<kHeads, kFp4>(problem_, bundle.first_row + i, query_tile(i),
                                          shared_.weights[i]);
    }
    sync();
    return misfits;
  }

  // Returns whether this thread met a misfit.
  __device__ bool score_tiles(const Bundle& bundle, int first_tile, int end_tile) {
    Pipeline& pipeline = shared_.pipeline;
    const int own_end = owns_key_ ? destination_.end : 0, own_run = own_key_ >> problem_.run_bits;
    bool misfits = false;
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; ++tile, state_.advance()) {
      const int column = tile * kTileKeys + own_key_;
      uint32_t keys[4][4];
      mbarrier_wait(pipeline.full(state_), state_.phase);
      const bool is_present = pipeline.metadata[state_.stage].present[own_run].holds(column);
      const float scale = kFp4 ? unpack_keys(keys, is_present, misfits) : read_keys(keys);
      mbarrier_arrive_as_warp(pipeline.empty(state_));

      float* score = destination_.scores + (column - destination_.start);
      int query = 0;
#pragma unroll 1
      do {
        float dots[kHeads / 2];
        multiply_tile<kHeads>(dots, keys, shared_address(query_tile(query)));
        const float sum = sum_heads<kHeads>(dots, shared_.weights[query]);
        if (column < own_end) *score = is_present ? sum * scale : destination_.absent;
        score += problem_.columns;
      } while (++query < bundle.queries);
    }
    return misfits;
  }

  // These two return the scale of this thread's own key.
  __device__ float read_keys(uint32_t (&keys)[4][4]) const {
    const uint32_t tile = shared_address(shared_.pipeline.keys[state_.stage]);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint32_t piece = swizzled(warp_key_ + lane_ % 16, lane_ / 16) ^ step * 32;
      load_fragment(keys[step], tile + piece);
    }
    return __uint_as_float(shared_.pipeline.metadata[state_.stage].scales[own_key_]);
  }

  __device__ float unpack_keys(uint32_t (&keys)[4][4], bool is_present, bool& misfits) const {
    const uint4* blocks = reinterpret_cast<const uint4*>(shared_.pipeline.keys[state_.stage]);
    const uint32_t* scales = shared_.pipeline.metadata[state_.stage].scales;
    const VectorScale own(scales[own_key_]);
    misfits |= is_present && own.misfits_key();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = first_key_ + 8 * half;
      const uint32_t largest = __shfl_sync(kAllLanes, own.largest, half, 4);
      const uint32_t byte = reinterpret_cast<const uint8_t*>(scales + key)[lane_ % 4];
      uint32_t words[8];
      unpack_to_fp8(blocks[4 * key + lane_ % 4], largest - byte, words);
#pragma unroll
      for (int i = 0; i < 8; ++i) keys[i / 2][i % 2 * 2 + half] = words[i];
    }
    return own.of_vector();
  }

  // Works out in bfloat16 the scores whose query or key FP8 cannot hold.
  __device__ void score_misfits(const Bundle& bundle, int first_tile, int end_tile) {
    const KeyFinder finder(problem_, bundle.entry, bundle.first_row, bundle.columns);
    float* const weights = shared_.weights[kMaxBundleQueries];
#pragma unroll 1
    for (int row = bundle.first_row; row < bundle.first_row + bundle.queries; ++row) {
      const bool is_misfit_query =
          any(load_bf16_query<kHeads>(problem_, row, shared_.bf16_query, weights));
#pragma unroll 1
      for (int tile = first_tile; tile < end_tile; ++tile) {
        const int column = tile * kTileKeys + own_key_, slot = finder.slot(finder.position(column));
        uint32_t keys[8][4];
        load_bf16_keys(max(slot, 0), keys);
        float dots[kHeads / 2];
        multiply_tile<kHeads>(dots, keys, shared_address(shared_.bf16_query));
        const float sum = sum_heads<kHeads>(dots, weights);
        if (!owns_key_ || slot < 0) continue;
        if (is_misfit_query || VectorScale(problem_.keys.scales[slot]).misfits_key()) {
          destination_.scores[int64_t{row - bundle.first_row} * problem_.columns +
                              (column - destination_.start)] = sum;
        }
      }
      sync();
    }
  }

  __device__ void load_bf16_keys(int own_slot, uint32_t (&keys)[8][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t slot = __shfl_sync(kAllLanes, own_slot, half, 4);
      const uint32_t scales = problem_.keys.scales[slot];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint8_t pair = problem_.keys.values[slot * Pipeline::kKeyBytes + 4 * i + lane_ % 4];
        keys[i / 2][i % 2 * 2 + half] = unpack_to_bf16(pair, byte_of(scales, i / 4));
      }
    }
  }

  __device__ uint8_t* query_tile(int query) const {
    return reinterpret_cast<QueryTile*>(&shared_ + 1)[query];
  }

  const Problem& problem_;
  Shared& shared_;
  Destination destination_;
  typename Pipeline::State state_;
  const int lane_ = threadIdx.x % 32, warp_key_ = threadIdx.x / 32 * 16;
  const int first_key_ = warp_key_ + lane_ / 4;
  // Four lanes end up with the scores of two keys, and the first two of them store one each.
  const int own_key_ = first_key_ + lane_ % 2 * 8;
  const bool owns_key_ = lane_ % 4 < 2;
};

}  // namespace jax_dsa::sm90::indexer_decode
