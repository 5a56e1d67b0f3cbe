// The backward kernel's problem, shared memory and barriers. README.md has a map and a table.

#pragma once

#include "sm90/attention_common/tile.cuh"
#include "sm90/attention_common/verdict.cuh"
#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::attention::backward {

struct Problem : attention::Problem {
  const char* d_out;      // As out.
  const float* kept;      // As lse: the share of the softmax that the sinks leave to keys.
  const float* d_common;  // As lse: what the gradient of every weight has added to it.
  char* d_q;              // As q.
  float* d_kv;            // As kv, with the channels in the order that key_sums.cuh gives.
  float scale;
  int polls_per_tile = 0;           // How long a block may wait for the others.
  const float* rounders = nullptr;  // With exact sums, one for each key. d_kv then holds those.
  Verdict* verdict = nullptr;
  size_t d_kv_bytes = 0;
};

// The warpgroups, by what they do before all three add to d_q and d_kv.
constexpr int kSoftmaxRole = 0;   // Finds the softmax weights.
constexpr int kGradientRole = 1;  // Finds d_dots, the gradient of the dot products.
constexpr int kHelperRole = 2;    // Only throttles the block.

// Shared memory, in panels. A block has a side for each block of its cluster: side 0 is its own
// heads, and side 1 its partner's.
template <bool kHasTail, int kSides>
struct Layout {
  static constexpr int kOwnPanels = kValuePanels / kSides;  // Of each side, and of the keys.
  static constexpr int kQueryPanels = kValuePanels + kHasTail, kKeyPanels = kOwnPanels + kHasTail;
  static constexpr int kBytes = 28 * kPanelBytes + 4 * sizeof(uint64_t);

  __device__ static uint32_t panel(int i) { return shared_base() + i * kPanelBytes; }

  // These run through each side's value channels, and then the tail of side 0.
  __device__ static uint32_t q(int i) { return panel(i); }
  __device__ static uint32_t d_out(int i) { return panel(9 + i); }
  __device__ static constexpr int side_of(int i) { return i / kOwnPanels % kSides; }
  __device__ static constexpr int key_panel_of(int i) {
    return i < kValuePanels ? i % kOwnPanels : kOwnPanels;
  }

  __device__ static uint32_t keys(int i) { return panel(17 + i); }
  __device__ static uint32_t weights(int side) { return panel(26 - 2 * side); }
  __device__ static uint32_t d_dots(int side) { return panel(27 - 2 * side); }
  __device__ static uint32_t softmax() { return kSides == 1 ? d_dots(0) : inbox(0); }

  // Two panels for the partner's part of the logits, or of the weights' gradient.
  __device__ static uint32_t inbox(int role) {
    return role == kSoftmaxRole ? panel(22) : weights(0);
  }

  // mbarriers: the keys are here; every warp of the cluster is done with the last tile; the
  // partner's partial products are in the inboxes; the weights and d_dots of side 1 are here.
  __device__ static uint32_t keys_full() { return panel(28); }
  __device__ static uint32_t tile_done() { return panel(28) + 8; }
  __device__ static uint32_t partials_full() { return panel(28) + 16; }
  __device__ static uint32_t results_full() { return panel(28) + 24; }

  // Where the keys' panel `i` lies in a row of kv.
  __device__ static int channel_panel(int i) {
    return i < kOwnPanels ? blockIdx.x % kSides * kOwnPanels + i : kValuePanels;
  }
};

// Describes panels from a base that is found anew. ptxas would otherwise work out every
// descriptor ahead of the loops, and spill them.
class Descriptors {
  const MatrixDescriptor first{__shfl_sync(kAllLanes, shared_base(), 0)};

 public:
  __device__ uint64_t at(uint32_t address) const { return first.at(address - shared_base()); }
};

// Named barriers.
constexpr int kBlockBarrier = 1, kSoftmaxBarrier = 2;

}  // namespace jax_dsa::sm90::attention::backward
