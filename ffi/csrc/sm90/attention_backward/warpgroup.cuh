// One of the three warpgroups of the backward pass.

#pragma once

#include <type_traits>

#include "sm90/attention_backward/throttle.cuh"
#include "sm90/attention_common/key_sums.cuh"
#include "sm90/attention_common/slots.cuh"
#include "sm90/common/cluster.cuh"
#include "sm90/common/cp_async.cuh"
#include "sm90/common/fragment.cuh"
#include "sm90/common/mbarrier.cuh"
#include "sm90/common/named_barrier.cuh"

namespace jax_dsa::sm90::attention::backward {

template <typename Element, bool kHasTail, bool kUnions, typename Sum, int kSides, int kRole>
struct Warpgroup {
  using L = Layout<kHasTail, kSides>;
  static constexpr int kChannels = L::kQueryPanels * kPanelSide, kRowBytes = 2 * kChannels;
  // The panels of the queries that this warpgroup loads, and whose d_q it holds.
  static constexpr int kFirstPanel = 3 * kRole, kPanels = kRole != kHelperRole || kHasTail ? 3 : 2;
  static constexpr bool kIsExact = std::is_same_v<Sum, ExactSum>;
  // The registers are all taken. This, and where `task` is made opaque, is what avoids a spill.
  static constexpr bool kRereadsSlots = kSides == 2 && !kIsExact;

  const Problem& problem;
  uint32_t task = blockIdx.x, phase = 0;
  float shift[2], kept[2];  // For this thread's two heads.
  float d_q[kPanels][32];

  __device__ void run() {
    for (; task < problem.tasks; task += gridDim.x) {
      int2 slots = read_slots(0);
      start_task();
      gather(slots);
      if (kRole == kHelperRole && warp() == 0) throttle(problem, task);
      for (int tile = 0, tiles = problem.tiles_of(task); tile < tiles; ++tile, phase ^= 1) {
        if constexpr (kRole != kHelperRole)
          find_weights_or_d_dots(kRereadsSlots ? read_slots(tile) : slots);
        named_barrier_sync(kBlockBarrier, kThreads);
        if (kRereadsSlots) slots = read_slots(tile);
        const int2 next = read_slots(min(tile + 1, tiles - 1));
        add_to_d_q();
        add_to_d_kv(kRole, slots);  // The additions take longest, so some start at once.
        named_barrier_sync(kBlockBarrier, kThreads);
        if (tile + 1 < tiles) gather(next);
#pragma unroll
        for (int i = panel_after(kRole); i < L::kKeyPanels; i = panel_after(i)) {
          add_to_d_kv(i, slots);
        }
        slots = next;
      }
      named_barrier_sync(kBlockBarrier, kThreads);
      if (kRole == kHelperRole && thread() % kWarpgroupThreads == 0) report_finished_task(problem);
      if (!kIsExact) make_opaque(task);
      write_d_q();
    }
  }

  // Lane i gets the slots 2i and 2i + 1 of a tile.
  __device__ int2 read_slots(int tile) const {
    return __ldg(reinterpret_cast<const int2*>(problem.indices_of(task) + tile * kTile) + lane());
  }

  __device__ static uint32_t slot_at(int2 slots, uint32_t slot) {
    const int even = __shfl_sync(kAllLanes, slots.x, slot / 2);
    const int odd = __shfl_sync(kAllLanes, slots.y, slot / 2);
    return slot % 2 ? odd : even;
  }

  __device__ size_t first_key() const {
    return size_t{problem.row(task) / problem.rows_per_entry} * problem.keys;
  }

  // Calls `move(offset in a panel, head among all rows, channel byte, exists)` for this thread's
  // pieces of the queries' panel `i`.
  template <typename Move>
  __device__ void for_each_piece(int i, Move move) const {
    const uint32_t first_head = problem.first_head(task) ^ L::side_of(i) * kTile;
    const uint32_t byte = L::channel_panel(L::key_panel_of(i)) * kPanelRowBytes + lane() % 8 * 16;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t head = first_head + copied_row(j);
      move(swizzled(copied_row(j), lane() % 8),
           size_t{problem.row(task)} * problem.heads + min(head, problem.heads - 1), byte,
           head < problem.heads);
    }
  }

  __device__ void start_task() {
#pragma unroll
    for (int i = kFirstPanel; i < kFirstPanel + kPanels; ++i) {
      for_each_piece(i, [&](uint32_t offset, size_t head, uint32_t byte, bool exists) {
        cp_async_or_zero(L::q(i) + offset, problem.q + head * kRowBytes + byte, exists);
        if (i == kValuePanels) return;
        cp_async_or_zero(L::d_out(i) + offset, problem.d_out + head * kValueBytes + byte, exists);
      });
#pragma unroll
      for (float& x : d_q[i - kFirstPanel]) x = 0;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t head = problem.first_head(task) + accumulator_row(i);
      const size_t place = size_t{problem.row(task)} * problem.heads + head;
      shift[i] = kept[i] = 0;
      if (kRole == kHelperRole || head >= problem.heads) continue;
      kept[i] = problem.kept[place] * (kRole == kSoftmaxRole ? 1 : problem.scale);
      shift[i] = kRole == kSoftmaxRole ? problem.lse[place] * -kLog2E
                                       : problem.d_common[place] * problem.scale;
    }
  }

  __device__ void gather(int2 slots) const {
    const char* kv = problem.kv + first_key() * kRowBytes + lane() % 8 * 16;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t key = slot_at(slots, copied_row(j)) & kKeyMask<kUnions>;
      const char* row = kv + size_t{key < problem.keys ? key : 0} * kRowBytes;
#pragma unroll
      for (int i = kRole; i < L::kKeyPanels; i += 3) {
        cp_async_or_zero(L::keys(i) + swizzled(copied_row(j), lane() % 8),
                         row + L::channel_panel(i) * kPanelRowBytes, key < problem.keys);
      }
    }
    mbarrier_arrive_after_cp_async(L::keys_full());
  }

  // The softmax role writes the weights, and the gradient role d_dots.
  __device__ void find_weights_or_d_dots(int2 slots) const {
    float x[32];
    mbarrier_wait(L::keys_full(), phase);
    multiply_keys<kSides - 1>(x);
    mbarrier_wait(L::tile_done(), phase ^ 1);
    if constexpr (kSides == 2) exchange_partials(x);
    if (kRole == kSoftmaxRole) {
#pragma unroll
      for (int i = 0; i < 32; ++i) x[i] = fast_exp2(x[i] * problem.scale_log2 + shift[i / 2 % 2]);
      mask_keys<kUnions>(x, slots, problem.keys, 0);
      store_panel<Element>(L::softmax(), x);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      x[i] = kRole == kSoftmaxRole ? x[i] * kept[i / 2 % 2]
                                   : x[i] * kept[i / 2 % 2] + shift[i / 2 % 2];
    }
    named_barrier_sync(kSoftmaxBarrier, 2 * kWarpgroupThreads);
    if (kRole == kGradientRole) multiply_by_softmax(x);
    store_panel<Element>(kRole == kSoftmaxRole ? L::weights(0) : L::d_dots(0), x);
    fence_async_proxy();
    if constexpr (kSides == 2) {
      __syncwarp();
      const uint32_t rows = kRole * kPanelBytes + warp() * kWarpBytes;
      if (lane() == 0) {
        tma_copy_remote(in_partner(L::weights(1) + rows), L::weights(0) + rows, kWarpBytes,
                        in_partner(L::results_full()));
      }
    }
  }

  // A side's queries, or its d_out, times this block's channels of the keys.
  template <int kSide>
  __device__ static void multiply_keys(float (&x)[32]) {
    const Descriptors descriptors;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < (kRole == kSoftmaxRole ? L::kQueryPanels : kValuePanels); ++i) {
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        if (L::side_of(i) != kSide) continue;
        wgmma_abt<Element>(
            x, descriptors.at((kRole == kSoftmaxRole ? L::q(i) : L::d_out(i)) + step * 32),
            descriptors.at(L::keys(L::key_panel_of(i)) + step * 32),
            i > kSide * L::kOwnPanels || step > 0);
      }
    }
    wgmma_commit_and_wait(x);
  }

  // Turns this block's part of side 1 into the whole of side 0. Each warp has its own rows of the
  // inbox, so it may overwrite them at once.
  __device__ void exchange_partials(float (&x)[32]) const {
    const uint32_t inbox = L::inbox(kRole) + warp() * kWarpBytes + lane() * 16;
    const auto place = [](int i) { return i / 16 * kPanelBytes + i % 16 / 4 * 512; };
    if (threadIdx.x == 0) {
      mbarrier_arrive_expect_tx(L::partials_full(), 4 * kPanelBytes);
      mbarrier_arrive_expect_tx(L::results_full(), 2 * kPanelBytes);
    }
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      store_remote(in_partner(inbox) + place(i), {x[i], x[i + 1], x[i + 2], x[i + 3]},
                   in_partner(L::partials_full()));
    }
    multiply_keys<0>(x);
    mbarrier_wait(L::partials_full(), phase);
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      const uint4 part = load_piece(inbox + place(i));
      x[i] += __uint_as_float(part.x), x[i + 1] += __uint_as_float(part.y);
      x[i + 2] += __uint_as_float(part.z), x[i + 3] += __uint_as_float(part.w);
    }
    __syncwarp();
  }

  __device__ static void multiply_by_softmax(float (&x)[32]) {
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step) {
      uint32_t pairs[4];
      load_fragment(pairs, fragment(L::softmax(), step));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 softmax = unpack<Element>(pairs[i]);
        x[8 * step + 2 * i] *= softmax.x, x[8 * step + 2 * i + 1] *= softmax.y;
      }
    }
  }

  __device__ void add_to_d_q() {
    if (kSides == 2 && kRole != kSoftmaxRole) mbarrier_wait(L::results_full(), phase);
    const Descriptors descriptors;
    for (auto& part : d_q) fence_registers(part);
    wgmma_fence();
#pragma unroll
    for (int i = kFirstPanel; i < kFirstPanel + kPanels; ++i) {
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        wgmma_ab<Element>(d_q[i - kFirstPanel],
                          descriptors.at(L::d_dots(L::side_of(i)) + step * 32),
                          descriptors.at(L::keys(L::key_panel_of(i)) + step * kStepBytes), true);
      }
    }
    wgmma_commit_and_wait(d_q[0]);
    for (auto& part : d_q) fence_registers(part);
  }

  // The roles take the keys' panels 0, 5, 8 and 1, 4, 7 and 2, 3, 6. Where there are fewer, the
  // helper is the last to lose one, since it has no softmax to find.
  __device__ static constexpr int panel_after(int i) { return i < 3 ? 5 - i : i + 3; }

  __device__ void add_to_d_kv(int key_panel, int2 slots) const {
    float x[32];
    find_d_kv_panel(x, key_panel);
    if (panel_after(key_panel) >= L::kKeyPanels) {
      if (lane() == 0) mbarrier_arrive(L::tile_done());
      if (kSides == 2 && lane() == 0) mbarrier_arrive_remote(in_partner(L::tile_done()));
    }
    const uint32_t channel = L::channel_panel(key_panel) * kPanelSide;
    const KeySums<Sum> sums = {reinterpret_cast<Sum*>(problem.d_kv) + first_key() * kChannels,
                               kChannels, problem.keys, channel};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if constexpr (kIsExact) {
        const uint32_t key = slot_at(slots, accumulator_row(row)) & kKeyMask<kUnions>;
        add_exactly(sums, x, row, key,
                    __ldg(problem.rounders + first_key() + min(key, problem.keys - 1)));
      } else {
        add(sums, x, row,
            {__shfl_sync(kAllLanes, slots.x, accumulator_row(row) / 2) & kKeyMask<kUnions>,
             __shfl_sync(kAllLanes, slots.y, accumulator_row(row) / 2) & kKeyMask<kUnions>});
      }
    }
  }

  // The gradient of the keys' panel `key_panel`, summed over the heads.
  __device__ void find_d_kv_panel(float (&x)[32], int key_panel) const {
    if (kSides == 2 && kRole == kSoftmaxRole) mbarrier_wait(L::results_full(), phase);
    const Descriptors descriptors;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < L::kQueryPanels; ++i) {
      if (L::key_panel_of(i) != key_panel) continue;
      const uint32_t d_dots = L::d_dots(L::side_of(i)), weights = L::weights(L::side_of(i));
#pragma unroll
      for (int rows = 0; rows < kPanelBytes; rows += kStepBytes) {
        wgmma_ab<Element, true>(x, descriptors.at(d_dots + rows), descriptors.at(L::q(i) + rows),
                                L::side_of(i) > 0 || rows > 0);
        if (i == kValuePanels) continue;
        wgmma_ab<Element, true>(x, descriptors.at(weights + rows),
                                descriptors.at(L::d_out(i) + rows), true);
      }
    }
    wgmma_commit_and_wait(x);
  }

  __device__ void check_finite(int i) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      spoil_unless_finite<Element>(problem.verdict,
                                   load_piece(L::q(i) + swizzled(copied_row(j), lane() % 8)));
    }
    __syncwarp();
  }

  // Goes through the rows of the queries that this warp refills, to write whole lines.
  __device__ void write_d_q() const {
#pragma unroll
    for (int i = kFirstPanel; i < kFirstPanel + kPanels; ++i) {
      if constexpr (kUnions) check_finite(i);  // A query with no key keeps its NaN out of d_q.
      store_panel<Element>(L::q(i), d_q[i - kFirstPanel]);
      __syncwarp();
      if constexpr (kUnions) check_finite(i);
      for_each_piece(i, [&](uint32_t offset, size_t head, uint32_t byte, bool exists) {
        const uint4 piece = load_piece(L::q(i) + offset);
        if (exists) __stcs(reinterpret_cast<uint4*>(problem.d_q + head * kRowBytes + byte), piece);
      });
    }
  }
};

}  // namespace jax_dsa::sm90::attention::backward
