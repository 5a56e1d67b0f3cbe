// A warpgroup that owns half of the channels: it gathers them, and sums them with their weights.

#pragma once

#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::mla {

// Walks the block's stream of tiles, a whole ring ahead of their use. A warp copies 16 rows of a
// tile, four at a time.
template <bool kHasTail>
struct Gatherer {
  static constexpr int kRowBytes = (kValuePanels + kHasTail) * kPanelRowBytes;

  const Problem& problem;
  const int half;
  uint32_t task = blockIdx.x;
  int tile = -1, tiles = 0;  // Tile -1 is the queries.
  uint32_t rows[4];

  // Starts to read which rows the next tile holds, long before they are needed.
  __device__ void look_ahead() {
    if (task >= problem.tasks) return;
    if (tile < 0) {
      tiles = problem.tiles_of(task);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t head = dealt_head(copied_row(i));
        rows[i] = head < problem.task_heads ? problem.first_head(task) + head : problem.heads;
      }
      return;
    }
    const int32_t* indices = problem.indices_of(task) + tile * kTile;
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i] = __ldg(indices + copied_row(i));
  }

  __device__ void fill(Stage stage) {
    if (task >= problem.tasks) return;
    const uint32_t count = tile < 0 ? problem.heads : problem.keys;
    const uint32_t row = problem.row(task);
    const uint32_t matrix = tile < 0 ? row / problem.splits : row / problem.rows_per_entry;
    const char* source = (tile < 0 ? problem.q : problem.kv) + size_t{matrix} * count * kRowBytes +
                         half * kHalfPanels * kPanelRowBytes + threadIdx.x % 8 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_present = rows[i] < count;
      const char* from = source + size_t{is_present ? rows[i] : 0} * kRowBytes;
      const uint32_t to =
          stage.panel(half * kHalfPanels) + swizzled(copied_row(i), threadIdx.x % 8);
#pragma unroll
      for (int panel = 0; panel < kHalfPanels + kHasTail; ++panel) {
        if (panel < kHalfPanels || half == 1) {
          copy_or_zero(to + panel * kPanelBytes, from + panel * kPanelRowBytes, is_present);
        }
      }
    }
    arrive_after_copies(stage.loaded(half));
    if (++tile == tiles) tile = -1, task += gridDim.x;
    look_ahead();
  }
};

template <typename Element, bool kHasTail>
struct Summer {
  const Problem& problem;
  const int half;
  Stage stage;
  float sums[128];

  __device__ void run() {
    Gatherer<kHasTail> gatherer{problem, half};
    gatherer.look_ahead();
#pragma unroll 1
    for (uint32_t index = 0; index < kStages; ++index) gatherer.fill(Stage{index});
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      const int tiles = problem.tiles_of(task);
      for (int tile = -1; tile < tiles; ++tile) {
        wait(stage.scored(half), stage.phase);
        if (tile >= 0) add_tile(tile == 0);
        if (tile == tiles - 1) write_out(task);
        gatherer.fill(stage);
        stage.advance();
      }
    }
  }

  __device__ void add_tile(bool is_first) {
    const float2 decay = load_pair(stage.decay());
    if (!is_first && __any_sync(~0u, decay.x != 1 || decay.y != 1)) scale(decay);
    const Matrix weights(stage.tail()), values(stage.panel(half * kHalfPanels));
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < kStepsPerPanel; ++step) {
      multiply<Element>(sums, weights.at(step * 32), values.at(step * 16 * kPanelRowBytes),
                        step > 0 || !is_first);
    }
    finish_products(sums);
    // The second half refills the tail, from which both have read their weights.
    if (kHasTail && half == 1) {
      sync_threads(kTailBarrier + stage.index, 2 * kWarpgroup);
    } else {
      if (kHasTail) pass_threads(kTailBarrier + stage.index, 2 * kWarpgroup);
      sync_threads(kSummerBarrier + half, kWarpgroup);
    }
  }

  __device__ void scale(float2 factors) {
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i] *= i / 2 % 2 ? factors.y : factors.x;
  }

  // Goes through the rows of the spent stage that this warp refills, to write whole lines.
  __device__ void write_out(uint32_t task) {
    const uint32_t panels = stage.panel(half * kHalfPanels), lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 0; step < kHalfPanels * kStepsPerPanel; ++step) {
      store_columns<Element>(panels, sums, step);
    }
    __syncwarp();
    const uint32_t first_row = threadIdx.x % kWarpgroup / 32 * 16;
    const uint32_t first_head = problem.first_head(task), heads = problem.count_heads(first_head);
    uint4* out = reinterpret_cast<uint4*>(problem.out) + half * 32 + lane +
                 (size_t{problem.row(task)} * problem.heads + first_head) * 64;
#pragma unroll 1
    for (uint32_t first = 0; 4 * first < heads; first += 4) {
      uint4 pieces[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pieces[i] =
            load_piece(panels + lane / 8 * kPanelBytes + swizzled(first_row + first + i, lane % 8));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t head = 4 * (first + i) + first_row / 16;
        if (head < heads) __stcs(out + head * 64, pieces[i]);
      }
    }
    __syncwarp();
  }
};

}  // namespace jax_dsa::mla
