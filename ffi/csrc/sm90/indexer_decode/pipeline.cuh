// The ring of key tiles in shared memory, and the producer warp that fills it by TMA.
//
// A tile is made of runs: 8 to 64 keys that lie side by side in memory.

#pragma once

#include "sm90/common/mbarrier.cuh"
#include "sm90/common/named_barrier.cuh"
#include "sm90/common/shared_memory.cuh"
#include "sm90/common/tma.cuh"
#include "sm90/common/warpgroup.cuh"
#include "sm90/indexer_decode/share.cuh"

namespace jax_dsa::sm90::indexer_decode {

constexpr int kBlockThreads = kWarpgroupThreads + 32;  // The consumers, then the producer.

// Named barriers.
constexpr int kConsumerBarrier = 1, kStartBarrier = 2;

template <bool kFp4>
struct alignas(1024) KeyPipeline {
  static constexpr int kStages = kFp4 ? 8 : 2;  // More only queue for memory.
  static constexpr int kKeyBytes = kFp4 ? kChannels / 2 : kChannels;
  using State = PipelineState<kStages>;

  uint8_t keys[kStages][kTileKeys * kKeyBytes];
  struct alignas(16) Metadata {
    uint32_t scales[kTileKeys];
    Window present[kTileKeys / kShortestRun];  // The columns of each run that hold a key.
    uint64_t full, empty;
  } metadata[kStages];
  Job job;  // One with no tiles ends the block's work.
  uint64_t job_posted, job_taken;

  __device__ uint32_t full(State state) { return shared_address(&metadata[state.stage].full); }
  __device__ uint32_t empty(State state) { return shared_address(&metadata[state.stage].empty); }

  // The consumers call this, while the producer works out its jobs.
  __device__ void init(const Problem& problem) {
    if (threadIdx.x < kStages) {
      mbarrier_init(full({int(threadIdx.x)}), kWarpArrivals);
      mbarrier_init(empty({int(threadIdx.x)}), kWarpgroupArrivals);
      fence_async_proxy();
    } else if (threadIdx.x == 32) {
      mbarrier_init(shared_address(&job_posted), 1);
      mbarrier_init(shared_address(&job_taken), kWarpgroupArrivals);
    } else if (threadIdx.x == 64 && !kFp4) {
      prefetch_tensor_map(problem.key_map);
    }
    sync_block();
  }

  // The consumers' side of `post`.
  __device__ Job take_job(int phase) {
    mbarrier_wait(shared_address(&job_posted), phase);
    const Job taken = job;
    mbarrier_arrive_as_warp(shared_address(&job_taken));
    return taken;
  }

  // Each lane looks up one run, and copies it when its tile's turn comes.
  template <typename Jobs>
  __device__ void produce(const Problem& problem, Jobs jobs, bool is_read_once) {
    const int lane = threadIdx.x % 32, run_keys = 1 << problem.run_bits;
    const int own_tile = lane * run_keys / kTileKeys, own_key = lane * run_keys % kTileKeys;
    const uint64_t policy = cache_policy(is_read_once);
    sync_block();
    State state;
    int phase = 0;
    jobs.for_each_job([&](const Job& next) {
      post(next, phase ^= 1);
      auto [bundle, first, end] = next;
      const KeyFinder finder(problem, bundle.entry, bundle.first_row, bundle.columns);
      for (const int batch = 32 * run_keys / kTileKeys; first < end; first += batch) {
        const Run run = finder.run(first * kTileKeys + lane * run_keys, run_keys);
#pragma unroll 1
        for (int tile = 0; tile < min(batch, end - first); ++tile, state.advance()) {
          mbarrier_wait(empty(state), state.phase ^ 1);
          if (tile == own_tile) load_run(problem, run, own_key, state, policy);
          __syncwarp();
          if (lane == 0) mbarrier_arrive_expect_tx(full(state), kTileKeys * (kKeyBytes + 4));
          if (lane > 0 && lane < kWarpArrivals) mbarrier_arrive(full(state));
        }
      }
    });
    post({}, phase ^ 1);
  }

 private:
  static __device__ void sync_block() {
    __syncwarp();
    named_barrier_sync(kStartBarrier, kBlockThreads);
  }

  __device__ void post(const Job& next, int phase) {
    mbarrier_wait(shared_address(&job_taken), phase);
    __syncwarp();
    if (threadIdx.x % 32) return;
    job = next;
    mbarrier_arrive(shared_address(&job_posted));
  }

  __device__ void load_run(const Problem& problem, Run run, int key, State state, uint64_t policy) {
    const uint32_t values = shared_address(keys[state.stage] + key * kKeyBytes);
    if (kFp4) {
      tma_load_bytes(values, problem.keys.values + int64_t{run.slot} * kKeyBytes,
                     kKeyBytes << problem.run_bits, full(state), policy);
    } else {
      tma_load_rows(values, problem.key_map, run.slot, full(state), policy);
    }
    tma_load_bytes(shared_address(metadata[state.stage].scales + key),
                   problem.keys.scales + run.slot, 4 << problem.run_bits, full(state), policy);
    metadata[state.stage].present[key >> problem.run_bits] = run.present;
  }
};

}  // namespace jax_dsa::sm90::indexer_decode
