// The ring of key tiles in shared memory, and the warp that fills it.
//
// A tile is made of runs: 8 to 64 keys that lie side by side in memory.

#pragma once

#include "sm90/common/hopper.cuh"
#include "sm90/indexer_decode/share.cuh"

namespace jax_dsa::decode {

constexpr int kBlockThreads = hopper::kWarpgroup + 32;

template <bool kFp4>
struct alignas(1024) Ring {
  static constexpr int kStages = kFp4 ? 8 : 2;  // More only queue for memory.
  static constexpr int kKeyBytes = kFp4 ? kChannels / 2 : kChannels;
  using Cursor = hopper::Cursor<kStages>;

  uint8_t keys[kStages][kTileKeys * kKeyBytes];
  struct alignas(16) Notes {
    uint32_t scales[kTileKeys];
    Window present[kTileKeys / kShortestRun];  // The columns of each run that hold a key.
    uint64_t filled, drained;
  } notes[kStages];
  Job job;  // One with no tiles ends the block's work.
  uint64_t job_posted, job_taken;

  __device__ uint32_t filled(Cursor at) { return hopper::shared_address(&notes[at.slot].filled); }
  __device__ uint32_t drained(Cursor at) { return hopper::shared_address(&notes[at.slot].drained); }

  // The scoring warps call this, while the filling warp works out its share.
  __device__ void init(const Problem& problem) {
    if (threadIdx.x < kStages) {
      hopper::init_barrier(filled({int(threadIdx.x)}), hopper::kWarpArrivals);
      hopper::init_barrier(drained({int(threadIdx.x)}), hopper::kWarpgroupArrivals);
      hopper::publish_to_products();
    } else if (threadIdx.x == 32) {
      hopper::init_barrier(hopper::shared_address(&job_posted), 1);
      hopper::init_barrier(hopper::shared_address(&job_taken), hopper::kWarpgroupArrivals);
    } else if (threadIdx.x == 64 && !kFp4) {
      hopper::prefetch_map(problem.key_map);
    }
    meet();
  }

  __device__ Job take_job(int parity) {
    hopper::wait(hopper::shared_address(&job_posted), parity);
    const Job taken = job;
    hopper::arrive_as_warp(hopper::shared_address(&job_taken));
    return taken;
  }

  // Each lane looks up one run, and copies it when its tile's turn comes.
  __device__ void fill(const Problem& problem, const Schedule& schedule) {
    const int lane = threadIdx.x % 32, run_keys = 1 << problem.run_bits;
    const int own_tile = lane * run_keys / kTileKeys, own_key = lane * run_keys % kTileKeys;
    const uint64_t policy = hopper::cache_policy(schedule.is_read_once);
    Share share(problem, schedule);
    meet();
    Cursor at;
    int parity = 0;
    share.for_each_job([&](const Job& next) {
      post(next, parity ^= 1);
      auto [bundle, first, end] = next;
      const KeyFinder finder(problem, bundle.entry, bundle.first_row, bundle.columns);
      for (const int batch = 32 * run_keys / kTileKeys; first < end; first += batch) {
        const Run run = finder.run(first * kTileKeys + lane * run_keys, run_keys);
#pragma unroll 1
        for (int tile = 0; tile < min(batch, end - first); ++tile, at.advance()) {
          hopper::wait(drained(at), at.parity ^ 1);
          if (tile == own_tile) copy(problem, run, own_key, at, policy);
          __syncwarp();
          if (lane == 0) hopper::arrive_expecting(filled(at), kTileKeys * (kKeyBytes + 4));
          if (lane > 0 && lane < hopper::kWarpArrivals) hopper::arrive(filled(at));
        }
      }
    });
    post({}, parity ^ 1);
  }

 private:
  static __device__ void meet() {
    __syncwarp();
    hopper::sync_threads(2, kBlockThreads);
  }

  __device__ void post(const Job& next, int parity) {
    hopper::wait(hopper::shared_address(&job_taken), parity);
    __syncwarp();
    if (threadIdx.x % 32) return;
    job = next;
    hopper::arrive(hopper::shared_address(&job_posted));
  }

  __device__ void copy(const Problem& problem, Run run, int key, Cursor at, uint64_t policy) {
    const uint32_t values = hopper::shared_address(keys[at.slot] + key * kKeyBytes);
    if (kFp4) {
      hopper::copy_bytes(values, problem.keys.values + int64_t{run.slot} * kKeyBytes,
                         kKeyBytes << problem.run_bits, filled(at), policy);
    } else {
      hopper::copy_rows(values, problem.key_map, run.slot, filled(at), policy);
    }
    hopper::copy_bytes(hopper::shared_address(notes[at.slot].scales + key),
                       problem.keys.scales + run.slot, 4 << problem.run_bits, filled(at), policy);
    notes[at.slot].present[key >> problem.run_bits] = run.present;
  }
};

}  // namespace jax_dsa::decode
