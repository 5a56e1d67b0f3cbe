// The warpgroup that fills the stages with each task's keys, in the queries' type.

#pragma once

#include "sm90/attention_key_sets/runs.cuh"

namespace jax_dsa::sm90::attention::key_sets {

template <typename Element, bool kHasTail>
class Producer {
  static constexpr int kChannels = Shared<kHasTail>::kChannels;

 public:
  __device__ Producer(const Problem& problem, Shared<kHasTail>& shared)
      : problem(problem), shared(shared) {}

  __device__ void run() {
    for (uint32_t task = blockIdx.x; task < problem.tasks; task += gridDim.x) {
      for (int done = 0;; done += kRunTiles) {
        make_opaque(task);
        const Run run = RunFinder(problem, task, done).find(shared.rows);
        fill(run);
        if (run.ends_task) break;
      }
    }
  }

 private:
  __device__ void fill(Run run) {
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
    return shared.rows.pairs[uint32_t(run.tile()) % kRunTiles][threadIdx.x % kWarpgroupThreads / 4];
  }

  __device__ static uint32_t find_present(uint2 rows) {
    return __ballot_sync(kAllLanes, (threadIdx.x % 2 ? rows.y : rows.x) != kAbsent);
  }

  // Brings the tile after the next into L2. Neighbouring blocks that have the heads of one query
  // take half of its keys each.
  __device__ void prefetch(Run run) const {
    run.advance();
    if (!run.due) return;
    const uint2 rows = rows_of(run);
    const KeySet& set = problem.sets[run.is_in_second_set()];
    const bool is_shared = problem.head_tiles.value() > 1;
    if (!is_shared || blockIdx.x % 2 == 0) set.prefetch(rows.x);
    if (!is_shared || blockIdx.x % 2 == 1) set.prefetch(rows.y);
  }

  __device__ void copy_tile(Run& run) {
    const char* const keys = problem.sets[run.is_in_second_set()].values;
    const uint2 rows = rows_of(run);
    const uint32_t row =
        __shfl_sync(kAllLanes, lane() % 2 ? rows.y : rows.x, lane() % 8 * 4 + lane() / 8 % 2);
    run.advance();
    take_half(0), take_half(1);
    write_notes(find_present(rows), run);
    __threadfence_block();  // An arrival for copies releases nothing else.
    reinterpret_cast<Matrix<kTile, kChannels>&>(shared.stages[ring.stage])
        .template gather<16>(16 * warp(), keys, 2 * kChannels, row, kAbsent);
    for (uint64_t& full : shared.notes[ring.stage].full) {
      mbarrier_arrive_after_cp_async(shared_address(&full));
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
    prefetch(run);
    for (bool is_first = true, goes_on = true; goes_on; is_first = false, ring.advance()) {
      wait_for(low[1]);
      if (!is_first) load(high, rows);
      take_half(0);
      store(low, 0);
      const uint32_t present = find_present(rows);
      run.advance();
      goes_on = run.due && format_of(run) == kFormat;
      rows = rows_of(run);
      wait_for(high[1]);
      if (goes_on) load(low, rows);
      take_half(1);
      write_notes(present, run);
      store(high, 1);
      if (goes_on) prefetch(run);
    }
  }

  // The first use of a load waits for all that have started, so it must come before the next ones
  // start. A store is a use that ptxas leaves in its place.
  template <typename Half>
  __device__ void wait_for(const Half& half) const {
    const_cast<volatile uint32_t&>(shared.unread[threadIdx.x % kWarpgroupThreads]) =
        half.any_word();
  }

  template <typename Half>
  __device__ void store(const Half (&halves)[2], int half) {
    const uint32_t key = threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    const uint32_t panels = shared_address(shared.stages + ring.stage);
#pragma unroll
    for (int i = 0; i < 2 * Half::kRuns; ++i) {
      const uint32_t rows = panels + i % 2 * 8 * kPanelRowBytes;
      halves[i % 2].decode(i / 2, [&](uint32_t panel, uint32_t piece, uint4 x) {
        store_piece(rows + panel * kPanelBytes + swizzled(key, piece), x);
      });
    }
    mbarrier_arrive_as_lanes(shared_address(shared.notes[ring.stage].full + half));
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
