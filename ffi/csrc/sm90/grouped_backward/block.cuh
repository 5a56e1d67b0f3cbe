// The backward pass with grouped heads. README.md explains the design.
//
// A task's queries and d_out stay in shared memory, and its d_q in registers. In each step, two
// warpgroups find the weights and d_dots of their own rows. Then one adds to the keys' gradient and
// the other to the values', once for all the rows.

#pragma once

#include <cstddef>

#include "sm90/attention_common/key_sums.cuh"
#include "sm90/grouped_common/walk.cuh"

namespace jax_dsa::sm90::attention::grouped {

// A key's weight is exp2(logit - shift). The gradient of its dot product is that weight times
// scale * d_weight + bias.
struct BackwardProblem : Problem {
  const char* d_out;          // As q, with the values' channels.
  const float *shift, *bias;  // [entries, queries, groups, heads]
  char* d_q;                  // As q.
  void* sums[2];             // As keys and as values, or null: floats, or with rounders exact sums.
  const float* rounders[2];  // For each vector of those, or null.
  void* tail_sums;           // As the keys' tails.
};

template <typename Element, typename W>
class BackwardBlock {
  static constexpr int kChannels = W::kKey, kValueChannels = W::kValue;
  static constexpr int kKeys = 64, kSlabs = kChannels > 128 ? 1 : 2;  // Of 64 rows, in a warpgroup.
  static constexpr int kPartChannels = W::kBody % 128 ? 64 : 128;  // That a warpgroup adds at once.

 public:
  using Problem = BackwardProblem;
  static constexpr int kRows = 2 * kSlabs * kPanelSide, kThreads = 2 * kWarpgroupThreads;

  // Of each two matrices, warpgroup 0 uses the first for the keys' gradient, and 1 the second for
  // the values'.
  struct Shared {
    Matrix<kRows, kChannels> q;
    Matrix<kRows, kValueChannels> d_out;
    Matrix<kKeys, kChannels> keys;
    Matrix<kKeys, kValueChannels> values;
    Matrix<kRows, kKeys> d_dots_and_weights[2];
    float2 shift_and_bias[kRows];
  };

  __device__ static void run(const Problem& problem) {
    const Task task(problem);
    BackwardBlock block(problem, task);
    block.load_heads();
    walk_until_exact(task, [&](int only) { return __syncthreads_or(!block.walk(only)); });
  }

 private:
  __device__ BackwardBlock(const Problem& problem, const Task& task)
      : problem(problem), task(task) {}

  // An addition to a key cannot be taken back, so what is not finite must not reach a neighbour's.
  // It is cleared here, and lives on in the row's shift, which the masks confine.
  __device__ void load_heads() {
#pragma unroll 1
    for (uint32_t first = 32 * warp(); first < kRows; first += kWarpgroupThreads) {
      side ? task.load_heads<kValueChannels>(shared.d_out, first, problem.d_out)
           : task.load_queries<W>(shared.q, first);
    }
    if (threadIdx.x < kRows) {
      const uint32_t head = task.head_of(threadIdx.x);
      const size_t place = task.first_head() + head;
      shared.shift_and_bias[threadIdx.x] =
          head == kAbsent ? float2{} : float2{problem.shift[place], problem.bias[place]};
    }
    cp_async_wait_all();
    __syncthreads();
    const auto finite = [](uint32_t pair) {
      return pair & ~((flag_non_finite<Element>(pair) >> 15) * 0xffff);
    };
    uint4* const pieces = reinterpret_cast<uint4*>(&shared);
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < offsetof(Shared, keys) / sizeof(uint4); i += kThreads) {
      const uint4 x = pieces[i];
      pieces[i] = {finite(x.x), finite(x.y), finite(x.z), finite(x.w)};
    }
  }

  // Returns whether this thread's part of d_q is finite. Only the first walk adds to the keys.
  __device__ bool walk(int only) {
    const Walk<kKeys> walk(task, only);
    const uint32_t column = warp() * 16 + lane() % 16;
    uint32_t key = walk.key_at(0, column), next = walk.key_at(1, column), masks[2 * kSlabs];
    gather(key);
    walk.find_masks(masks, first_row(0), 0);
    float d_q[kSlabs][kChannels / 2] = {};
    finish_gather();
#pragma unroll 1
    for (int step = 0; step < walk.steps(); ++step) {
      __syncthreads();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        differentiate(d_q, slab, masks[2 * slab], masks[2 * slab + 1], step);
      }
      fence_async_proxy();
      const uint32_t later = walk.key_at(step + 2, column);
      walk.find_masks(masks, first_row(0), step + 1);
#pragma unroll
      for (auto& slab : d_q) wgmma_wait<0>(slab);
      __syncthreads();
      if (step + 1 < walk.steps()) gather(next);
      if (only == kAllMembers && problem.sums[side]) {
        add_to_keys(key);
      } else {
        finish_gather();
      }
      key = next, next = later;
    }
    bool is_finite = true;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      char* const vector = problem.d_q + (task.first_head() + task.head_of(row(i))) * 2 * kChannels;
      is_finite &=
          store_row<Element>(vector, d_q[i / 2], i % 2, walk.includes(row(i) / problem.heads));
    }
    return is_finite;
  }

  // Lane i of each warp has the key in row i of the warp's 16.
  __device__ void gather(uint32_t key) {
    side ? task.load_values<W>(shared.values, key) : task.load_keys<W>(shared.keys, key);
  }

  __device__ static void finish_gather() {
    cp_async_wait_all();
    fence_async_proxy();
  }

  // Stores a slab's weights and d_dots, and starts to add to its d_q.
  __device__ void differentiate(float (&d_q)[kSlabs][kChannels / 2], int slab, uint32_t upper,
                                uint32_t lower, int step) {
    const uint32_t first = first_row(slab);
    float weights[kKeys / 2], d_dots[kKeys / 2];
    start_dots<Element>(weights, shared.q, first, shared.keys);
    if (slab > 0) wgmma_wait<1>(d_q[slab - 1]);  // That frees the registers of its operand.
    start_dots<Element>(d_dots, shared.d_out, first, shared.values);
    const float2 terms[] = {shared.shift_and_bias[row(2 * slab)],
                            shared.shift_and_bias[row(2 * slab + 1)]};
    wgmma_wait<1>(weights);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      weights[i] = fast_exp2(weights[i] * (problem.scale * kLog2E) - terms[i / 2 % 2].x);
    }
    Walk<kKeys>::apply(weights, upper, lower, step, 0);
    store_panel<Element>(panel(1, first), weights);
    wgmma_wait<0>(d_dots);
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      d_dots[i] = weights[i] * (d_dots[i] * problem.scale + terms[i / 2 % 2].y);
    }
    Walk<kKeys>::apply(d_dots, upper, lower, step, 0);
    uint32_t fragments[kKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kKeys / 16; ++i) {
      round_columns<Element>(fragments[i], d_dots, i);
      store_fragment(fragment(panel(0, first), i), fragments[i]);
    }
    start_weighted_sum<Element>(d_q[slab], fragments, shared.keys);
  }

  __device__ void add_to_keys(uint32_t key) const {
#pragma unroll
    for (int part = 0; part < kValueChannels / kPartChannels; ++part) {
      float x[kPartChannels / 2];
      start_part(x, part);
      wgmma_wait<0>(x);
      if (part == 0) finish_gather();  // Any later, its fence would wait for the additions.
      add_part(x, part, key);
    }
    if constexpr (kChannels > kValueChannels) {
      if (side == 1) return;
      float x[(kChannels - kValueChannels) / 2];
      start_part(x, kValueChannels / kPartChannels);
      wgmma_wait<0>(x);
      add_part(x, kValueChannels / kPartChannels, key);
    }
  }

  template <int kCount>
  __device__ void start_part(float (&x)[kCount], int part) const {
    constexpr int kTallPanelBytes = kRows * kPanelRowBytes;
    const MatrixDescriptor left = shared.d_dots_and_weights[side].describe();
    const MatrixDescriptor right(shared_address(&shared) + side * sizeof(shared.q),
                                 kTallPanelBytes);
    const int channels = part * kPartChannels / kPanelSide * kTallPanelBytes;
    wgmma_fence();
#pragma unroll
    for (int rows = 0; rows < kTallPanelBytes; rows += kStepBytes) {
      wgmma_ab<Element, true>(x, left.at(rows), right.at(channels + rows), rows > 0);
    }
    wgmma_commit();
  }

  template <typename Sum>
  __device__ KeySums<Sum> sums_of(int part) const {
    if (W::kTail > 0 && side == 0 && part * kPartChannels == W::kBody) {
      return {static_cast<Sum*>(problem.tail_sums) + task.first_tail() * W::kTail, W::kTail,
              problem.table_keys, 0};
    }
    return {static_cast<Sum*>(problem.sums[side]) + task.first_key() * W::kStride,
            problem.groups * W::kStride, problem.table_keys, uint32_t(part * kPartChannels)};
  }

  template <int kCount>
  __device__ void add_part(float (&x)[kCount], int part, uint32_t key) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t in_warp = lane() / 4 + 8 * i;
      if (const float* rounders = W::kTail ? nullptr : problem.rounders[side]) {
        const uint32_t own = __shfl_sync(kAllLanes, key, in_warp);
        const size_t place = task.first_key() + size_t{own} * problem.groups;
        add_exactly(sums_of<ExactSum>(part), x, i, own,
                    own < problem.table_keys ? __ldg(rounders + place) : 0);
      } else {
        add(sums_of<float>(part), x, i,
            {__shfl_sync(kAllLanes, key, in_warp & ~1), __shfl_sync(kAllLanes, key, in_warp | 1)});
      }
    }
  }

  __device__ uint32_t panel(int which, uint32_t first_row) const {
    return shared_address(shared.d_dots_and_weights + which) + first_row * kPanelRowBytes;
  }

  __device__ uint32_t first_row(int slab) const { return (side * kSlabs + slab) * kPanelSide; }
  __device__ uint32_t row(int i) const { return first_row(i / 2) + accumulator_row(i % 2); }

  const Problem& problem;
  const Task& task;
  Shared& shared = block_memory<Shared>();
  const int side = warpgroup();
};

}  // namespace jax_dsa::sm90::attention::grouped
