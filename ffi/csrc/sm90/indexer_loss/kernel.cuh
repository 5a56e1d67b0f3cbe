// The logits of latent attention, reduced to what the indexer's loss needs. README.md explains it.
//
// One warpgroup gathers panels into a ring. Two others keep 64 heads each in registers, and
// multiply them by every tile of keys.

#pragma once

#include "sm90/common/mbarrier.cuh"
#include "sm90/indexer_loss/epilogues.cuh"

namespace jax_dsa::sm90::attention::loss {

constexpr int kStages = 12, kThreads = 3 * kWarpgroupThreads;
constexpr int kRegisterPanels = 8;  // A ninth would leave no room for the accumulator.
constexpr int kTailBarrier = 3;     // There is one for each consumer.

struct Shared {
  Matrix<kTileKeys, kPanelSide> stages[kStages];
  Matrix<kRows, kPanelSide> tail;  // The heads' channels from 512 on.
  WarpSums sums;
  uint64_t full[kStages], empty[kStages];
};

// The ring holds a task's heads and then its tiles of keys, each as `kPanels` stages.
template <int kPanels>
__device__ inline void produce(const Problem& problem, Shared& shared) {
  constexpr int kVectorBytes = kPanels * kPanelRowBytes;
  PipelineState<kStages> ring;
  // Thread i has the `number` of row i's vector. Eight lanes copy each row.
  const auto fill = [&](const char* vectors, uint32_t number, uint32_t count) {
    const uint32_t piece = lane() % 8, first_row = 32 * warp() + lane() / 8 * 8;
    const uint32_t present = __ballot_sync(kAllLanes, number < count) >> lane() / 8 * 8;
    uint32_t numbers[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      numbers[i] = __shfl_sync(kAllLanes, number < count ? number : 0, i, 8);
    vectors += 16 * piece;
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel, vectors += kPanelRowBytes) {
      mbarrier_wait(shared_address(shared.empty + ring.stage), ring.phase ^ 1);
      const uint32_t to = shared_address(shared.stages + ring.stage) + swizzled(first_row, piece);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        cp_async_or_zero(to ^ swizzled(i, 0), vectors + size_t{numbers[i]} * kVectorBytes,
                         present >> i & 1);
      }
      mbarrier_arrive_after_cp_async(shared_address(shared.full + ring.stage));
      ring.advance();
    }
  };
  for_each_task(problem, [&](const Task& task) {
    if (task.is_empty()) return;
    const int row = thread() % kWarpgroupThreads;
    const int64_t entry = task.entry + (problem.corner ? problem.corner[0] : 0);
    const int query =
        task.first_row - task.entry * problem.queries + (problem.corner ? problem.corner[1] : 0);
    uint32_t key = task.key_in(problem, task.seen.start + row);
    fill(problem.q + (entry * problem.all_queries + query) * problem.heads * kVectorBytes,
         task.head_in(problem, row), kRows);
    for (int first = task.seen.start; first < task.seen.end; first += kTileKeys) {
      const uint32_t next = task.key_in(problem, first + kTileKeys + row);
      fill(problem.keys + entry * problem.key_count * kVectorBytes, key, problem.key_count);
      key = next;
    }
  });
  cp_async_wait_all();
}

__device__ inline void load_panel(uint32_t (&x)[kStepsPerPanel][4], uint32_t panel) {
#pragma unroll
  for (int step = 0; step < kStepsPerPanel; ++step) load_fragment(x[step], fragment(panel, step));
}

__device__ inline void keep_tail(uint32_t from, Shared& shared, int half) {
  uint32_t x[kStepsPerPanel][4];
  load_panel(x, from);
  named_barrier_sync(kTailBarrier + half, kWarpgroupThreads);  // The last task's WGMMAs are done.
#pragma unroll
  for (int step = 0; step < kStepsPerPanel; ++step) {
    store_fragment(fragment(shared_address(&shared.tail) + half * kPanelBytes, step), x[step]);
  }
  fence_async_proxy();
  named_barrier_sync(kTailBarrier + half, kWarpgroupThreads);
}

// Starts c[64, 128] = a[64, 16] b[128, 16]^T, plus c if `adds`.
template <typename Element>
__device__ inline void start_dots(Dots& c, const uint32_t (&a)[4], uint64_t b, bool adds) {
  DSA_WGMMA("m64n128k16", "%69", DSA_FIRST_64 ", {%64, %65, %66, %67}, %68, adds, 1, 1, 0",
            DSA_64(c, 0) : DSA_FRAGMENT(a), "l"(b), "r"(+adds))
}

template <typename Element, int kPanels, typename Epilogue>
__device__ inline void consume(const Problem& problem, Shared& shared, int half) {
  PipelineState<kStages> ring;
  int buffer = 0;
  const auto take_stage = [&] {
    const int stage = ring.stage;
    mbarrier_wait(shared_address(shared.full + stage), ring.phase);
    ring.advance();
    return stage;
  };
  const auto release = [&](int stage) {
    mbarrier_arrive_as_warp(shared_address(shared.empty + stage));
  };

  for_each_task(problem, [&](const Task& task) {
    Epilogue epilogue(problem, task);
    if (task.is_empty()) return epilogue.finish();
    uint32_t heads[kRegisterPanels][kStepsPerPanel][4];
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int stage = take_stage();
      const uint32_t own_rows = shared_address(shared.stages + stage) + half * kPanelBytes;
      if (panel < kRegisterPanels) {
        load_panel(heads[panel], own_rows);
      } else {
        keep_tail(own_rows, shared, half);
      }
      release(stage);
    }

#pragma unroll 1
    for (int first = task.seen.start; first < task.seen.end; first += kTileKeys, buffer ^= 1) {
      Dots dots;
      int last_stage;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const int stage = take_stage();
        const MatrixDescriptor keys = shared.stages[stage].describe();
        fence_async_proxy();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kStepsPerPanel; ++step) {
          if (panel < kRegisterPanels) {
            start_dots<Element>(dots, heads[panel][step], keys.at(32 * step), panel + step > 0);
          } else {
            const MatrixDescriptor tail = shared.tail.describe(half * kPanelSide);
            wgmma_abt<Element>(dots, tail.at(32 * step), keys.at(32 * step), true);
          }
        }
        wgmma_commit();
        if (panel > 0) wgmma_wait<1>(dots), release(last_stage);
        last_stage = stage;
      }
      wgmma_wait<0>(dots);
      release(last_stage);
      epilogue.add(dots, first, shared.sums, buffer);
    }
    epilogue.finish();
  });
}

template <typename Element, int kPanels, typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    target_kernel(const __grid_constant__ Problem problem) {
  Shared& shared = block_memory<Shared>();
  if (threadIdx.x < kStages) {
    mbarrier_init(shared_address(shared.full + threadIdx.x), kWarpgroupThreads);
    mbarrier_init(shared_address(shared.empty + threadIdx.x), 2 * kWarpgroupArrivals);
  }
  __syncthreads();
  if (const int role = warpgroup(); role == 2) {
    shrink_registers<56>();
    produce<kPanels>(problem, shared);
  } else {
    grow_registers<224>();
    consume<Element, kPanels, Epilogue>(problem, shared, role);
  }
}

}  // namespace jax_dsa::sm90::attention::loss
