// The warpgroup that finds each task's keys, and fills the stages with them in the queries' type.

#pragma once

#include "sm90/attention_key_sets/layout.cuh"

namespace jax_dsa::sm90::attention::key_sets {

// What a query attends to in a set: its indices inside the window, or else the window itself.
struct Selection {
  int start, end, tiles;

  __device__ Selection(const KeySet& set, uint32_t query) {
    const auto clipped = [&](const int32_t* bounds, int otherwise) {
      return bounds ? min(max(__ldg(bounds + query), 0), int(set.positions)) : otherwise;
    };
    start = clipped(set.starts, 0), end = clipped(set.ends, set.positions);
    tiles = ((set.indices ? set.slots : max(end - start, 0)) + kTile - 1) / kTile;
  }
};

template <typename Element, bool kHasTail>
class Producer {
  static constexpr int kChannels = Shared<kHasTail>::kChannels;

 public:
  __device__ Producer(const Problem& problem, Shared<kHasTail>& shared)
      : problem(problem), shared(shared) {}

  __device__ void run() {
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      for (int done = 0; !take_run(task, done);) done += kRunTiles;
    }
  }

 private:
  // A query's tiles are those of its first set and then those of its second, and each split has a
  // share of them. Returns whether this run ends the task.
  __device__ bool take_run(uint32_t task, int done) {
    make_opaque(task);
    const uint32_t query = problem.row(task) / problem.splits;
    const Selection selections[] = {{problem.sets[0], query}, {problem.sets[1], query}};
    const uint32_t tiles = selections[0].tiles + selections[1].tiles;
    const uint32_t share = (tiles + problem.splits.value() - 1) / problem.splits;
    const uint32_t start = problem.row(task) % problem.splits * share;
    const int first = start + done, end = min(start + share, tiles);
    const bool is_last = first + kRunTiles >= end;
    fill({look_up(task, selections, first, end), selections[0].tiles - first, is_last});
    return is_last;
  }

  // Finds the row in its set of each key of a run of tiles. Returns a bit for each tile with a key.
  __device__ uint32_t look_up(uint32_t task, const Selection (&selections)[kSets], int first,
                              int end) {
    constexpr int kLookups = kRunTiles * kTile / kWarpgroupThreads;
    const uint32_t query = problem.row(task) / problem.splits;
    const uint32_t entry = problem.row(task) / problem.rows_per_entry;
    const uint32_t place = threadIdx.x % kTile,
                   column = place / 16 * 16 + place % 2 * 8 + place % 16 / 2, own_tile = warp() / 2;
    uint32_t with_keys = 0, rows[kLookups];
#pragma unroll
    for (uint32_t& row : rows) row = kAbsent;
#pragma unroll
    for (int which = 0; which < kSets; ++which) {
      const KeySet& set = problem.sets[which];
      const Selection selection = selections[which];
      const int before = which * selections[0].tiles;
      if (first >= before + selection.tiles || end <= before) continue;
      int positions[kLookups];
      uint32_t pages[kLookups];
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        const int tile = first + 2 * i + own_tile;
        const uint32_t slot = (tile - before) * kTile + column;
        const bool is_due = before <= tile && tile < end;
        positions[i] = is_due && !set.indices ? selection.start + int(slot) : -1;
        if (is_due && slot < set.slots) {
          positions[i] = __ldg(set.indices + size_t{query} * set.slots + slot);
        }
      }
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        const bool is_inside = selection.start <= positions[i] && positions[i] < selection.end;
        pages[i] = is_inside ? entry : kAbsent;
        if (is_inside && set.page_table) {
          pages[i] =
              __ldg(set.page_table + size_t{entry} * set.max_pages + positions[i] / set.page_size);
        }
      }
#pragma unroll
      for (int i = 0; i < kLookups; ++i) {
        if (pages[i] >= set.pages) continue;
        rows[i] = pages[i] * set.page_size.value() + positions[i] % set.page_size;
        with_keys |= 1u << 2 * i + own_tile;
      }
    }
    with_keys = __reduce_or_sync(kAllLanes, with_keys);
    named_barrier_sync(kProducerBarrier, kWarpgroupThreads);  // The last run is done with.
#pragma unroll
    for (int i = 0; i < kLookups; ++i) (&shared.rows[2 * i + own_tile][0].x)[place] = rows[i];
    if (lane() == 0) shared.tiles_with_keys[warp()] = with_keys;
    named_barrier_sync(kProducerBarrier, kWarpgroupThreads);
    return __reduce_or_sync(kAllLanes, shared.tiles_with_keys[lane() % 4]);
  }

  // The tiles of a run that are still to be filled. The second set begins at tile `border`.
  struct Run {
    uint32_t due;
    int border;
    bool ends_task;

    __device__ int tile() const { return __ffs(due) - 1; }
    __device__ bool is_in_second_set() const { return tile() >= border; }
    __device__ void advance() { due &= due - 1; }
    __device__ bool has_ended_task() const { return ends_task && !due; }
  };

  // Tiles with no key are left out, unless the task needs one to end on.
  __device__ void fill(Run run) {
    if (run.ends_task && !run.due) run.due = 1;
    while (run.due) {
      const Format format = format_of(run);
      if constexpr (std::is_same_v<Element, nv_bfloat16> && kHasTail) {
        if (format == Format::kV32) decode_tiles<Format::kV32>(run);
      } else if constexpr (std::is_same_v<Element, nv_bfloat16>) {
        if (format == Format::kV32NoRope) decode_tiles<Format::kV32NoRope>(run);
        if (format == Format::kV4) decode_tiles<Format::kV4>(run);
        if (format == Format::kV41) decode_tiles<Format::kV41>(run);
        if (format == Format::kV41Fp4) decode_tiles<Format::kV41Fp4>(run);
      }
      if (format == Format::kPlain) copy_tile(run);
    }
  }

  __device__ Format format_of(Run run) const {
    return run.is_in_second_set() ? problem.sets[1].format : problem.sets[0].format;
  }

  // The rows of this lane's two keys in the next tile. Four lanes share each key.
  __device__ uint2 rows_of(Run run) const {
    return shared.rows[uint32_t(run.tile()) % kRunTiles][threadIdx.x % kWarpgroupThreads / 4];
  }

  __device__ static uint32_t find_present(uint2 rows) {
    return __ballot_sync(kAllLanes, (threadIdx.x % 2 ? rows.y : rows.x) != kAbsent);
  }

  __device__ void copy_tile(Run& run) {
    const char* const keys = problem.sets[run.is_in_second_set()].values;
    const uint2 rows = rows_of(run);
    const uint32_t row =
        __shfl_sync(kAllLanes, lane() % 2 ? rows.y : rows.x, lane() % 8 * 4 + lane() / 8 % 2);
    run.advance();
    take_half(0), take_half(1);
    write_notes(find_present(rows), run);
    reinterpret_cast<Matrix<kTile, kChannels>&>(shared.stages[ring.stage])
        .template gather<16>(16 * warp(), keys, 2 * kChannels, row, kAbsent);
    for (uint64_t& full : shared.notes[ring.stage].full) {
      mbarrier_expect_cp_async(shared_address(&full));
      mbarrier_arrive_as_warp(shared_address(&full));
    }
    ring.advance();
  }

  // Goes on while the format stays the same. Each half of a tile is loaded while the half before
  // it is decoded.
  template <Format kFormat>
  __device__ void decode_tiles(Run& run) {
    HalfLatent<kFormat, 0> low[2];
    HalfLatent<kFormat, 1> high[2];
    const auto load = [&](auto& halves, uint2 rows) {
      const bool is_second = run.is_in_second_set();
      const char* const values = is_second ? problem.sets[1].values : problem.sets[0].values;
      const char* const scales = is_second ? problem.sets[1].scales : problem.sets[0].scales;
      halves[0].load(values, scales, rows.x), halves[1].load(values, scales, rows.y);
    };
    uint2 rows = rows_of(run);
    load(low, rows), load(high, rows);
    for (bool is_first = true, goes_on = true; goes_on; is_first = false, ring.advance()) {
      const uint32_t present = find_present(rows);
      take_half(0);
      store(low, 0, [&] {
        if (!is_first) load(high, rows);
      });
      run.advance();
      goes_on = run.due && format_of(run) == kFormat;
      rows = rows_of(run);
      take_half(1);
      write_notes(present, run);
      store(high, 1, [&] {
        if (goes_on) load(low, rows);
      });
    }
  }

  // The first use of a load waits for all that have started, so `load_next` must come after it.
  template <typename Half, typename Load>
  __device__ void store(const Half (&halves)[2], int half, Load load_next) {
    const uint32_t key = threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    const uint32_t panels = shared_address(shared.stages + ring.stage);
#pragma unroll
    for (int i = 0; i < 2 * Half::kRuns; ++i) {
      const uint32_t rows = panels + i % 2 * 8 * kPanelRowBytes;
      halves[i % 2].decode(i / 2, [&](uint32_t panel, uint32_t piece, uint4 x) {
        store_piece(rows + panel * kPanelBytes + swizzled(key, piece), x);
      });
      if (i == 0) load_next();
    }
    mbarrier_arrive_as_warp(shared_address(shared.notes[ring.stage].full + half));
  }

  // The notes and the last panel are free only when both halves are.
  __device__ void take_half(int half) const {
    mbarrier_wait(shared_address(shared.notes[ring.stage].empty + half), ring.phase ^ 1);
  }

  __device__ void write_notes(uint32_t present, Run run) {
    auto& notes = shared.notes[ring.stage];
    if (threadIdx.x % 32 == 0) (&notes.present.x)[threadIdx.x / 32 % 4] = present;
    if (threadIdx.x % kWarpgroupThreads == 0) notes.is_last = run.has_ended_task();
  }

  const Problem& problem;
  Shared<kHasTail>& shared;
  PipelineState<kStages> ring;
};

}  // namespace jax_dsa::sm90::attention::key_sets
