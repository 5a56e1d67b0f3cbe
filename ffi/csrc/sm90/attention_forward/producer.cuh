// The producer of the ring. Each value warpgroup runs one, for its own half of the channels.

#pragma once

#include "sm90/attention_common/slots.cuh"
#include "sm90/attention_forward/layout.cuh"
#include "sm90/common/cp_async.cuh"
#include "sm90/common/mbarrier.cuh"

namespace jax_dsa::sm90::attention::forward {

// Walks the block's stream of tiles, a whole ring ahead of their use. A warp copies 16 rows of a
// tile, four at a time.
template <bool kHasTail, bool kUnions>
struct Producer {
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
        const uint32_t head = head_in_row<kUnions>(copied_row(i));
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
      const uint32_t wanted = rows[i] & kKeyMask<kUnions>;
      const bool is_present = wanted < count;
      const char* from = source + size_t{is_present ? wanted : 0} * kRowBytes;
      const uint32_t to =
          stage.panel(half * kHalfPanels) + swizzled(copied_row(i), threadIdx.x % 8);
#pragma unroll
      for (int panel = 0; panel < kHalfPanels + kHasTail; ++panel) {
        if (panel < kHalfPanels || half == 1) {
          cp_async_or_zero(to + panel * kPanelBytes, from + panel * kPanelRowBytes, is_present);
        }
      }
    }
    mbarrier_arrive_after_cp_async(stage.full(half));
    if (++tile == tiles) tile = -1, task += gridDim.x;
    look_ahead();
  }
};

}  // namespace jax_dsa::sm90::attention::forward
