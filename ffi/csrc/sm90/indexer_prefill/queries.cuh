// Puts a task's queries in shared memory, as the columns of a WGMMA, and their weights beside them.

#pragma once

#include "sm90/common/cp_async.cuh"
#include "sm90/common/fp4.cuh"
#include "sm90/common/head_sum.cuh"
#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_prefill/task.cuh"

namespace jax_dsa::sm90::indexer_prefill {

constexpr int kScoringThreads = 256;

// Lane l of a scoring warp gets all the heads of query l % 4, and then those of query l % 4 + 4.
// They come in the order of the sum: four chains, which four lanes hold in the other scorers.
// Heads beyond the problem's are zero.
template <int kHeads, int kQueries>
class QueryLoader {
  static constexpr int kColumns = kHeads * kQueries;

 public:
  __device__ QueryLoader(const Problem& problem, const Task& task)
      : problem_(problem), task_(task) {}

  // `weights` is by query and term.
  __device__ void load(uint8_t* tile, float* weights) const {
    problem_.is_interleaved ? interleave(tile, weights) : copy(tile, weights);
    fence_async_proxy();
  }

 private:
  struct Head {
    int64_t number;  // Among all of q's. It is in bounds even if the head does not exist.
    bool exists;
    int place;  // Of its weight.
  };

  __device__ Head head_in(uint32_t column) const {
    constexpr int kChainTerms = kHeads / 4;
    const uint32_t own_term = column / 8 * 2 + column % 2;
    const int query = own_term / kHeads * 4 + column / 2 % 4, term = own_term % kHeads;
    const int in_chain = head_sum_order<kChainTerms>(term % kChainTerms);
    const int head = in_chain / 2 * 8 + term / kChainTerms * 2 + in_chain % 2;
    const int64_t row = task_.first_row + min(query, task_.queries - 1);
    return {row * problem_.heads + min(head, problem_.heads - 1), head < problem_.heads,
            query * kHeads + term};
  }

  __device__ void copy(uint8_t* tile, float* weights) const {
    const int piece = thread() % 8;
#pragma unroll
    for (int first = 0; first < kColumns; first += kScoringThreads / 8) {
      const uint32_t column = first + thread() / 8;
      const Head head = head_in(column);
      cp_async_or_zero(shared_address(tile) + swizzled(column, piece),
                       problem_.q + head.number * kChannels + piece * 16, head.exists);
    }
    if (thread() < kColumns) {
      const Head head = head_in(thread());
      const float scale = __uint_as_float(problem_.q_scales[head.number]);
      weights[head.place] = head.exists ? problem_.weights[head.number] * scale : 0;
    }
    cp_async_wait_all();
  }

  // A thread moves blocks of 32 channels. A misfit gets a weight of NaN.
  __device__ void interleave(uint8_t* tile, float* weights) const {
    constexpr int kTurns = 4 * kColumns / kScoringThreads;
    const int block = thread() % 4;
    const bool is_fp4 = problem_.is_q_fp4;
    const auto column_in = [](int turn) { return turn * kScoringThreads / 4 + thread() / 4; };
    struct {
      uint4 parts[2];
      uint32_t scale;
      float weight;
    } blocks[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Head head = head_in(column_in(turn));
      if (!head.exists) continue;
      const uint4* parts =
          reinterpret_cast<const uint4*>(problem_.q) + (4 * head.number + block) * (is_fp4 ? 1 : 2);
      blocks[turn] = {{parts[0], parts[!is_fp4]},
                      problem_.q_scales[head.number],
                      problem_.weights[head.number]};
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const auto& [parts, scale_bits, weight] = blocks[turn];
      uint32_t words[8];
      memcpy(words, parts, sizeof(words));
      float scale = __uint_as_float(scale_bits);
      if (is_fp4) {
        const VectorScale whole(scale_bits);
        unpack_to_fp8(parts[0], whole.largest - byte_of(scale_bits, block), words);
        const uint32_t misfits = __ballot_sync(kAllLanes, whole.misfits_query(parts[0]));
        scale = misfits >> lane() / 4 * 4 & 15 ? NAN : whole.of_vector();
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        reinterpret_cast<uint32_t*>(tile + swizzled(column_in(turn), i))[block] = words[i];
      }
      if (block == 0) weights[head_in(column_in(turn)).place] = weight * scale;
    }
  }

  const Problem& problem_;
  const Task& task_;
};

}  // namespace jax_dsa::sm90::indexer_prefill
