// The scorer of a decode step, whose cost is reading the keys.
//
// A block is one warpgroup. Each warp looks up 16 keys of every tile, streams them through a ring of
// its own, and hands them to the tensor cores from registers. Absent keys score -inf.

#pragma once

#include <cmath>

#include "decode_share.cuh"

namespace jax_dsa::decode {

__device__ inline uint32_t shared_address(const void* x) { return __cvta_generic_to_shared(x); }

__device__ inline uint64_t cache_policy(bool is_read_once) {
  uint64_t early, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(early));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_read_once ? early : normal;
}

// Starts a copy from the key in `slot`, whose rows have `kStride` bytes. No key gives zeros.
template <int kBytes, int kStride>
__device__ inline void copy_from_key(void* to, const void* first_row, int slot, uint64_t policy) {
  const void* from = static_cast<const uint8_t*>(first_row) + int64_t{slot} * kStride;
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred absent; setp.lt.s32 absent, %2, 0;\n"
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %3; }" ::"r"(
            shared_address(to)),
        "l"(from), "r"(slot), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred absent; setp.lt.s32 absent, %2, 0;\n"
        "cp.async.ca.shared.global [%0], [%1], 4, absent; }" ::"r"(shared_address(to)),
        "l"(from), "r"(slot)
        : "memory");
  }
}

template <int kHeads, bool kFp4, int kStages, int kSegmentTiles>
class Scorer {
  static constexpr int kKeyBytes = kFp4 ? kChannels / 2 : kChannels;

 public:
  struct alignas(1024) Shared {
    uint8_t keys[kStages][kTileKeys * kKeyBytes];
    uint32_t scales[kStages][kTileKeys];
    int32_t slots[kSegmentTiles][kTileKeys];
    float weights[kMostQueries + 1][kHeads];  // The last are those of a wide query.
    Plan plan;
  };
  using QueryTile = uint8_t[kHeads * kChannels];  // A bundle's lie after `Shared`.

  __device__ Scorer(const Problem& problem, const Schedule& schedule, Shared& shared)
      : problem_(problem), shared_(shared), policy_(cache_policy(schedule.is_read_once)) {}

  __device__ void score(const Bundle& bundle, int first_tile, int end_tile) {
    const KeyFinder finder(problem_, bundle.entry, bundle.first_row, bundle.columns);
    bool has_misfit_query = false;
    for (int first = first_tile; first < end_tile; first += kSegmentTiles) {
      const int tiles = min(end_tile - first, kSegmentTiles);
      look_up(finder, first * kTileKeys, tiles);
#pragma unroll 1
      for (int tile = 0; tile < kStages; ++tile) request(tile, tile, tiles);
      if (first == first_tile) has_misfit_query = load_queries(bundle);
      const bool has_misfit_key = stream(bundle, first * kTileKeys, tiles);
      if constexpr (kFp4) {
        if (__syncthreads_or(has_misfit_query || has_misfit_key)) {
          score_misfits(bundle, first * kTileKeys, tiles);
        }
      }
    }
  }

 private:
  __device__ void look_up(const KeyFinder& finder, int first_column, int tiles) {
    constexpr int kInFlight = 4;
    const int key = warp_key_ + lane_ % 16;
    __syncwarp();
#pragma unroll 1
    for (int first = lane_ / 16; first < tiles; first += 2 * kInFlight) {
      int found[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        found[i] = finder.position(first_column + (first + 2 * i) * kTileKeys + key);
      }
#pragma unroll
      for (int& position : found) position = finder.slot(position);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) shared_.slots[first + 2 * i][key] = found[i];
    }
    __syncwarp();
  }

  __device__ bool load_queries(const Bundle& bundle) {
    bool misfits = false;
#pragma unroll 1
    for (int i = 0; i < bundle.queries; ++i) {
      misfits |= load_query<kHeads, kFp4>(problem_, bundle.first_row + i, query_tile(i),
                                          shared_.weights[i]);
    }
    __syncthreads();
    return misfits;
  }

  __device__ void request(int stage, int tile, int tiles) {
    if (tile < tiles) {
      const int32_t* slots = shared_.slots[tile];
      if constexpr (kFp4) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          copy_from_key<16, kKeyBytes>(&codes(stage, half), problem_.keys.values + lane_ % 4 * 16,
                                       slots[first_key_ + 8 * half], policy_);
        }
      } else {
        const int row = warp_key_ + lane_ / 8 * 4, piece = lane_ % 8;
        const int4 four = *reinterpret_cast<const int4*>(slots + row);
        const int row_slots[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          copy_from_key<16, kKeyBytes>(shared_.keys[stage] + hopper::swizzled(row + i, piece),
                                       problem_.keys.values + piece * 16, row_slots[i], policy_);
        }
      }
      if (owns_key_) {
        copy_from_key<4, 4>(&shared_.scales[stage][own_key_], problem_.keys.scales, slots[own_key_],
                            policy_);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  // Returns whether this thread met a misfit.
  __device__ bool stream(const Bundle& bundle, int first_column, int tiles) {
    float* const row_scores = problem_.scores + int64_t{bundle.first_row} * problem_.columns;
    bool misfits = false;
#pragma unroll 1
    for (int tile = 0, stage = 0; tile < tiles; ++tile, stage = stage + 1 < kStages ? stage + 1 : 0) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      __syncwarp();
      uint32_t keys[4][4];
      float scale;
      if constexpr (kFp4) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const BlockScale block_scale(shared_.scales[stage][first_key_ + 8 * half], lane_ % 4);
          uint32_t words[8];
          narrow(codes(stage, half), block_scale, words);
#pragma unroll
          for (int i = 0; i < 8; ++i) keys[i / 2][i % 2 * 2 + half] = words[i];
          misfits |= block_scale.misfits_key();
          if (half == 0 || lane_ % 2) scale = block_scale.of_vector();
        }
      } else {
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const uint32_t piece = hopper::swizzled(warp_key_ + lane_ % 16, lane_ / 16) ^ step * 32;
          hopper::load_fragment(keys[step], shared_address(shared_.keys[stage]) + piece);
        }
        scale = __uint_as_float(shared_.scales[stage][own_key_]);
      }
      __syncwarp();
      request(stage, tile + kStages, tiles);

      const bool is_present = shared_.slots[tile][own_key_] >= 0;
      const int column = first_column + tile * kTileKeys + own_key_;
      float* score = row_scores + column;
      int query = 0;
#pragma unroll 1
      do {
        float dots[kHeads / 2];
        multiply<kHeads>(dots, keys, shared_address(query_tile(query)));
        const float sum = sum_heads<kHeads>(dots, shared_.weights[query]);
        if (owns_key_ && column < problem_.columns) *score = is_present ? sum * scale : -INFINITY;
        score += problem_.columns;
      } while (++query < bundle.queries);
    }
    return misfits;
  }

  // Works out in bfloat16 the scores whose query or key FP8 cannot hold. It takes over the ring.
  __device__ void score_misfits(const Bundle& bundle, int first_column, int tiles) {
    static_assert(!kFp4 || sizeof(shared_.keys) >= 2 * hopper::kPanelBytes);
    float* const weights = shared_.weights[kMostQueries];
#pragma unroll 1
    for (int row = bundle.first_row; row < bundle.first_row + bundle.queries; ++row) {
      const bool is_misfit_query =
          __syncthreads_or(load_wide_query<kHeads>(problem_, row, shared_.keys[0], weights));
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        uint32_t keys[8][4];
        const bool is_misfit_key = load_wide_keys(tile, keys);
        float dots[kHeads / 2];
        multiply<kHeads>(dots, keys, shared_address(shared_.keys));
        const float sum = sum_heads<kHeads>(dots, weights);
        if (owns_key_ && shared_.slots[tile][own_key_] >= 0 && (is_misfit_query || is_misfit_key)) {
          const int column = first_column + tile * kTileKeys + own_key_;
          problem_.scores[int64_t{row} * problem_.columns + column] = sum;
        }
      }
      __syncthreads();
    }
  }

  // Returns whether this thread's own key misfits.
  __device__ bool load_wide_keys(int tile, uint32_t (&keys)[8][4]) {
    bool misfits = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t slot = max(shared_.slots[tile][first_key_ + 8 * half], 0);
      const uint32_t scales = problem_.keys.scales[slot];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const BlockScale scale(scales, i / 4);
        const uint8_t pair = problem_.keys.values[slot * kKeyBytes + 4 * i + lane_ % 4];
        keys[i / 2][i % 2 * 2 + half] = widen(pair, scale.own);
        misfits |= half == lane_ % 2 && scale.misfits_key();
      }
    }
    return misfits;
  }

  __device__ uint8_t* query_tile(int query) const {
    return reinterpret_cast<QueryTile*>(&shared_ + 1)[query];
  }

  // The block `lane % 4` of one of this thread's keys.
  __device__ uint4& codes(int stage, int half) const {
    return reinterpret_cast<uint4*>(shared_.keys[stage])[(first_key_ + 8 * half) * 4 + lane_ % 4];
  }

  const Problem& problem_;
  Shared& shared_;
  const uint64_t policy_;
  const int lane_ = threadIdx.x % 32, warp_key_ = threadIdx.x / 32 * 16;
  const int first_key_ = warp_key_ + lane_ / 4;
  // Four lanes end up with the scores of two keys, and the first two of them store one each.
  const int own_key_ = first_key_ + lane_ % 2 * 8;
  const bool owns_key_ = lane_ % 4 < 2;
};

template <typename Scorer, int kResident>
__global__ void __launch_bounds__(kThreads, kResident)
    score_kernel(const __grid_constant__ Problem problem, const Schedule schedule) {
  extern __shared__ __align__(1024) uint8_t scorer_memory[];
  auto& shared = *reinterpret_cast<typename Scorer::Shared*>(scorer_memory);
  Scorer scorer(problem, schedule, shared);
  wait_for_earlier_kernels();
  if (schedule.trigger == 1) let_next_kernel_start();
  for_each_in_share(problem, schedule, shared.plan, [&](const Bundle& bundle, int first, int end) {
    scorer.score(bundle, first, end);
  });
}

}  // namespace jax_dsa::decode
