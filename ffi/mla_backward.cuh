// Sparse MLA's backward pass on Hopper.
//
// A task is 64 heads of one query. Its queries and d_out stay in shared memory and its d_q in
// registers. For each tile of keys, one warpgroup finds the softmax and another its gradient. Then
// all three add to d_q, and add the keys' gradient to global memory, which is what takes longest.
//
// So with 128 heads two blocks pair up. Each takes half of the channels of both tasks, and adds to
// each key once for both. They trade partial products, and then the results of their own heads.

#pragma once

#include "mla_plan.cuh"

#ifndef RED
#define RED 1
#endif
#ifndef LATE
#define LATE 3
#endif

namespace jax_dsa::mla::backward {

struct Problem : mla::Problem {
  const char* d_out;      // As out.
  const float* kept;      // As lse: the share of the softmax that the sinks leave to keys.
  const float* d_common;  // As lse: what the gradient of every weight has added to it.
  char* d_q;              // As q.
  float* d_kv;            // As kv, with the channels in the order that `add_to_keys` gives.
  float scale;
};

// Shared memory, in panels. Of the two sides, 0 is the block's own heads and 1 its partner's.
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
  __device__ static uint32_t inbox(int role) { return role == 0 ? panel(22) : weights(0); }

  // Barriers: the keys are here; every warp is done with the last tile; the inboxes are full; the
  // results of side 1 are here.
  __device__ static uint32_t loaded() { return panel(28); }
  __device__ static uint32_t spent() { return panel(28) + 8; }
  __device__ static uint32_t delivered() { return panel(28) + 16; }
  __device__ static uint32_t joined() { return panel(28) + 24; }

  // Where the keys' panel `i` lies in a row of kv.
  __device__ static int channel_panel(int i) {
    return i < kOwnPanels ? blockIdx.x % kSides * kOwnPanels + i : kValuePanels;
  }
};

constexpr int kBlockBarrier = 1, kSoftmaxBarrier = 2;

template <typename Element, bool kHasTail, int kSides, int kRole>
struct Worker {
  using L = Layout<kHasTail, kSides>;
  static constexpr int kRowBytes = L::kQueryPanels * kPanelRowBytes;
  static constexpr int kFirst = 3 * kRole, kCount = kRole < 2 || kHasTail ? 3 : 2;  // Of d_q.

  const Problem& problem;
  uint32_t task = blockIdx.x, phase = 0;
  float shift[2], kept[2];
  float d_q[kCount][32];

  __device__ void run() {
    for (; task < problem.tasks; task += gridDim.x) {
      int2 slots = read_slots(0);
      start_task();
      gather(slots);
      for (int tile = 0, tiles = problem.tiles_of(task); tile < tiles; ++tile, phase ^= 1) {
        const int2 next = read_slots(min(tile + 1, tiles - 1));
        if constexpr (kRole < 2) differentiate(slots);
        sync_threads(kBlockBarrier, kThreads);
        add_to_queries();
        sync_threads(kBlockBarrier, kThreads);
        if (tile + 1 < tiles) gather(next);
        add_to_keys(slots);
        slots = next;
      }
      sync_threads(kBlockBarrier, kThreads);
      forget(task);
      write_d_q();
    }
  }

  __device__ int2 read_slots(int tile) const {
    return __ldg(reinterpret_cast<const int2*>(problem.indices_of(task) + tile * kTile) + lane());
  }

  __device__ static uint32_t key_at(int2 slots, uint32_t slot) {
    const int even = __shfl_sync(~0u, slots.x, slot / 2), odd = __shfl_sync(~0u, slots.y, slot / 2);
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
    for (int i = kFirst; i < kFirst + kCount; ++i) {
      for_each_piece(i, [&](uint32_t offset, size_t head, uint32_t byte, bool exists) {
        copy_or_zero(L::q(i) + offset, problem.q + head * kRowBytes + byte, exists);
        if (i == kValuePanels) return;
        copy_or_zero(L::d_out(i) + offset, problem.d_out + head * kValueBytes + byte, exists);
      });
#pragma unroll
      for (float& x : d_q[i - kFirst]) x = 0;
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t head = problem.first_head(task) + result_row(i);
      const size_t place = size_t{problem.row(task)} * problem.heads + head;
      shift[i] = kept[i] = 0;
      if (kRole == 2 || head >= problem.heads) continue;
      kept[i] = problem.kept[place] * (kRole == 0 ? 1 : problem.scale);
      shift[i] = kRole == 0 ? problem.lse[place] * -kLog2E : problem.d_common[place] * problem.scale;
    }
  }

  __device__ void gather(int2 slots) const {
    const char* kv = problem.kv + first_key() * kRowBytes + lane() % 8 * 16;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t key = key_at(slots, copied_row(j));
      const char* row = kv + size_t{key < problem.keys ? key : 0} * kRowBytes;
#pragma unroll
      for (int i = kRole; i < L::kKeyPanels; i += 3) {
        copy_or_zero(L::keys(i) + swizzled(copied_row(j), lane() % 8),
                     row + L::channel_panel(i) * kPanelRowBytes, key < problem.keys);
      }
    }
    arrive_after_copies(L::loaded());
  }

  // Role 0 writes the weights, and role 1 the gradient of the dot products.
  __device__ void differentiate(int2 slots) const {
    float x[32];
    wait(L::loaded(), phase);
    multiply_keys<kSides - 1>(x);
    wait(L::spent(), phase ^ 1);
    if constexpr (kSides == 2) trade(x);
    if (kRole == 0) {
#pragma unroll
      for (int i = 0; i < 32; ++i) x[i] = fast_exp2(x[i] * problem.scale_log2 + shift[i / 2 % 2]);
      mask(x, slots, problem.keys, 0);
      store_panel<Element>(L::softmax(), x);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      x[i] = kRole == 0 ? x[i] * kept[i / 2 % 2] : x[i] * kept[i / 2 % 2] + shift[i / 2 % 2];
    }
    sync_threads(kSoftmaxBarrier, 2 * kWarpgroup);
    if (kRole == 1) multiply_by_softmax(x);
    store_panel<Element>(kRole == 0 ? L::weights(0) : L::d_dots(0), x);
    publish_to_products();
    if constexpr (kSides == 2) {
      __syncwarp();
      const uint32_t rows = kRole * kPanelBytes + warp() * kWarpBytes;
      if (lane() == 0) {
        send_bytes(in_partner(L::weights(1) + rows), L::weights(0) + rows, kWarpBytes,
                   in_partner(L::joined()));
      }
    }
  }

  template <int kSide>
  __device__ static void multiply_keys(float (&x)[32]) {
    const Matrix vectors(kRole == 0 ? L::q(0) : L::d_out(0)), keys(L::keys(0));
    begin_products();
#pragma unroll
    for (int i = 0; i < (kRole == 0 ? L::kQueryPanels : kValuePanels); ++i) {
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        if (L::side_of(i) != kSide) continue;
        multiply_transposed<Element>(x, vectors.at(i * kPanelBytes + step * 32),
                                     keys.at(L::key_panel_of(i) * kPanelBytes + step * 32),
                                     i > kSide * L::kOwnPanels || step > 0);
      }
    }
    finish_products(x);
  }

  // Turns this block's part of side 1 into the whole of side 0. Each warp has its own rows of the
  // inbox, so it may overwrite them at once.
  __device__ void trade(float (&x)[32]) const {
    const uint32_t inbox = L::inbox(kRole) + warp() * kWarpBytes + lane() * 16;
    const auto place = [](int i) { return i / 16 * kPanelBytes + i % 16 / 4 * 512; };
    if (threadIdx.x == 0) {
      arrive_expecting(L::delivered(), 4 * kPanelBytes);
      arrive_expecting(L::joined(), 2 * kPanelBytes);
    }
#pragma unroll
    for (int i = 0; i < 32; i += 4) {
      send(in_partner(inbox) + place(i), {x[i], x[i + 1], x[i + 2], x[i + 3]},
           in_partner(L::delivered()));
    }
    multiply_keys<0>(x);
    wait(L::delivered(), phase);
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

  __device__ void add_to_queries() {
    if (kSides == 2 && kRole > 0) wait(L::joined(), phase);
    for (auto& part : d_q) pin(part);
    begin_products();
#pragma unroll
    for (int i = kFirst; i < kFirst + kCount; ++i) {
      const Matrix d_dots(L::d_dots(L::side_of(i))), keys(L::keys(L::key_panel_of(i)));
#pragma unroll
      for (int step = 0; step < kStepsPerPanel; ++step) {
        multiply<Element>(d_q[i - kFirst], d_dots.at(step * 32), keys.at(step * kStepBytes), true);
      }
    }
    finish_products(d_q[0]);
    for (auto& part : d_q) pin(part);
  }

  // The role that adds the keys' panel `i`.
  __device__ static constexpr int adder_of(int i) {
    if (kSides == 2) return i == 4 ? 1 : i < 2 ? i : 2;
    return i < LATE ? 2 : i % 2;
  }

  // A thread adds four neighbours at once, so channel 8a + 2b + c of every 16 goes to 4b + 2a + c.
  __device__ void add_to_keys(int2 slots) const {
    const uint32_t keys[2] = {key_at(slots, result_row(0)), key_at(slots, result_row(1))};
    uint32_t near[4];
    for (int j = 0; j < 4; ++j) near[j] = key_at(slots, (result_row(j / 2) & ~1) + j % 2);
#pragma unroll
    for (int i = 0; i < L::kKeyPanels; ++i) {
      if (adder_of(i) != kRole) continue;
      float x[32];
      multiply_heads(x, i);
      float* channels = problem.d_kv + L::channel_panel(i) * kPanelSide;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
#if RED != 2
        float* to = channels + (first_key() + keys[row]) * (kRowBytes / 2) + lane() % 4 * 4;
        if (keys[row] >= (RED ? problem.keys : problem.splits - 1)) continue;
#pragma unroll
        for (int j = 2 * row; j < 32; j += 8) {
          add_to_global(to + j / 8 * 16, x[j], x[j + 1], x[j + 4], x[j + 5]);
        }
#else
        const bool odd = lane() / 4 % 2;
#pragma unroll
        for (int j = 2 * row; j < 32; j += 16) {
          float v[2][4];
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            const float low = x[j + e / 2 * 4 + e % 2], high = x[j + 8 + e / 2 * 4 + e % 2];
            const float got = __shfl_xor_sync(~0u, odd ? low : high, 4);
            v[0][e] = odd ? got : low, v[1][e] = odd ? high : got;
          }
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            if (near[2 * row + r] < problem.keys)
              add_to_global(channels + (first_key() + near[2 * row + r]) * (kRowBytes / 2) + j / 16 * 32 + lane() % 8 * 4, v[r][0], v[r][1], v[r][2], v[r][3]);
          }
        }
#endif
      }
    }
    if (lane() == 0) arrive(L::spent());
    if (kSides == 2 && lane() == 0) arrive_in_cluster(in_partner(L::spent()));
  }

  // The gradient of the keys' panel `key_panel`, summed over the heads.
  __device__ void multiply_heads(float (&x)[32], int key_panel) const {
    if (kSides == 2 && kRole == 0) wait(L::joined(), phase);
    begin_products();
#pragma unroll
    for (int i = 0; i < L::kQueryPanels; ++i) {
      if (L::key_panel_of(i) != key_panel) continue;
      const Matrix d_dots(L::d_dots(L::side_of(i))), weights(L::weights(L::side_of(i)));
#pragma unroll
      for (int rows = 0; rows < kPanelBytes; rows += kStepBytes) {
        multiply<Element, true>(x, d_dots.at(rows), Matrix(L::q(i)).at(rows),
                                L::side_of(i) > 0 || rows > 0);
        if (i == kValuePanels) continue;
        multiply<Element, true>(x, weights.at(rows), Matrix(L::d_out(i)).at(rows), true);
      }
    }
    finish_products(x);
  }

  // Goes through the rows of the queries that this warp refills, to write whole lines.
  __device__ void write_d_q() const {
#pragma unroll
    for (int i = kFirst; i < kFirst + kCount; ++i) {
      store_panel<Element>(L::q(i), d_q[i - kFirst]);
      __syncwarp();
      for_each_piece(i, [&](uint32_t offset, size_t head, uint32_t byte, bool exists) {
        const uint4 piece = load_piece(L::q(i) + offset);
        if (exists) __stcs(reinterpret_cast<uint4*>(problem.d_q + head * kRowBytes + byte), piece);
      });
    }
  }
};

template <typename Element, bool kHasTail, int kSides>
__global__ __launch_bounds__(kThreads, 1) void sparse_mla_backward(
    const __grid_constant__ Problem problem) {
  using L = Layout<kHasTail, kSides>;
  if (threadIdx.x == 0) {
    init_barrier(L::loaded(), kThreads);
    init_barrier(L::spent(), kSides * kThreads / 32);
    init_barrier(L::delivered(), 1);
    init_barrier(L::joined(), 1);
  }
  sync_cluster();
  const int role = warpgroup();
  if (role == 0) {
    Worker<Element, kHasTail, kSides, 0>{problem}.run();
  } else if (role == 1) {
    Worker<Element, kHasTail, kSides, 1>{problem}.run();
  } else {
    Worker<Element, kHasTail, kSides, 2>{problem}.run();
  }
  sync_cluster();  // The partner may still write to this block's barriers.
}

template <typename Element, bool kHasTail>
cudaError_t launch(const Problem& problem, cudaStream_t stream) {
  constexpr int kBytes = Layout<kHasTail, 1>::kBytes;
#ifndef NOPAIR
  if (problem.head_tiles % 2 == 0) {
    return launch_resident(sparse_mla_backward<Element, kHasTail, 2>, problem, kBytes, 2, stream);
  }
#endif
  return launch_resident(sparse_mla_backward<Element, kHasTail, 1>, problem, kBytes, 1, stream);
}

}  // namespace jax_dsa::mla::backward
