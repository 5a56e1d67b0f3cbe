// Lists the keys that any query of a task chose, each with its owners. README.md has the design.

#pragma once

#include <algorithm>

#include "common/block.cuh"
#include "common/runtime.cuh"
#include "sm90/attention_common/slots.cuh"
#include "sm90/attention_common/verdict.cuh"

namespace jax_dsa::sm90::attention::unions {

constexpr int kMostQueries = kTile / kHeadsPerOwnerBit;
constexpr int kPlanThreads = 512;
constexpr uint32_t kRoundKeys = kPlanThreads * sizeof(uint4);
constexpr uint32_t kMostWindowKeys = 8 * kRoundKeys;
constexpr int kMostWindows = 16;
constexpr uint32_t kSampledTasks = 64;

struct Plan {
  const uint32_t* indices;  // [tasks, queries, slots]
  uint32_t* unions;         // [tasks, queries * slots]
  int32_t* sizes;           // [tasks]
  Verdict* verdict;
  uint32_t tasks, queries, slots, keys, bits_per_query;
  float key_cost;  // Of a key in a union, beside that of one query's own.

  __host__ __device__ uint32_t window_keys() const {
    return min((keys / kRoundKeys + 1) * kRoundKeys, kMostWindowKeys);
  }
};

class Planner {
 public:
  __device__ Planner(const Plan& plan, uint32_t task) : plan(plan), task(task) {}

  __device__ void run(bool is_sample) {
    for (uint32_t i = threadIdx.x; i < pieces; i += kPlanThreads) owners()[i] = {};
    __syncthreads();
    uint32_t first_key = 0;
    for (int window = 0; window < kMostWindows && first_key < plan.keys; ++window) {
      const uint32_t next_key = block_min<kPlanThreads>(mark(first_key));
      collect(first_key);
      first_key = next_key;
    }
    const uint32_t padded_size = max((size + kTile - 1) / kTile, 1) * kTile;
    if (size + threadIdx.x < padded_size) slots[size + threadIdx.x] = kNoKey;
    if (has_repeat || first_key < plan.keys) plan.verdict->declined = 1;
    if (threadIdx.x == 0) plan.sizes[task] = size;
    if (!is_sample) return;
    const uint32_t of_warp = __reduce_add_sync(kAllLanes, chosen);
    if (lane() == 0) atomicAdd(&plan.verdict->sampled_slots, of_warp);
    if (threadIdx.x == 0) atomicAdd(&plan.verdict->sampled_keys, size);
  }

 private:
  // A byte for each key of the window.
  __device__ static uint4* owners() {
    extern __shared__ uint4 window[];
    return window;
  }

  // Returns this thread's lowest index after the window.
  __device__ uint32_t mark(uint32_t first_key) {
    const uint32_t* indices = plan.indices + size_t{task} * plan.queries * plan.slots;
    const uint32_t end = min(first_key + plan.window_keys(), plan.keys);
    uint32_t next_key = UINT32_MAX;
    for (uint32_t slot = threadIdx.x; slot < plan.slots; slot += kPlanThreads) {
      uint32_t keys[kMostQueries];
#pragma unroll
      for (int query = 0; query < kMostQueries; ++query) {
        keys[query] = query < plan.queries ? __ldg(indices + query * plan.slots + slot) : plan.keys;
      }
#pragma unroll
      for (int query = 0; query < kMostQueries; ++query) {
        if (keys[query] >= end) {
          next_key = min(next_key, keys[query]);
        } else if (keys[query] >= first_key) {
          own(keys[query] - first_key, query);
        }
      }
    }
    return next_key;
  }

  __device__ void own(uint32_t byte, int query) {
    const uint32_t bits = ((1u << plan.bits_per_query) - 1)
                          << (query * plan.bits_per_query + byte % 4 * 8);
    has_repeat |= bool(atomicOr(reinterpret_cast<uint32_t*>(owners()) + byte / 4, bits) & bits);
    ++chosen;
  }

  // Appends the window's owned keys in ascending order, and leaves the window clear.
  __device__ void collect(uint32_t first_key) {
    for (uint32_t piece = threadIdx.x; piece < pieces; piece += kPlanThreads) {
      const uint4 bytes = owners()[piece];
      owners()[piece] = {};
      const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
      uint32_t count = 0;
#pragma unroll
      for (uint32_t word : words) count += __popc(__vsetne4(word, 0));
      const BlockSums sums = block_sums<kPlanThreads>(count);
      uint32_t* slot = slots + size + sums.before;
      size += sums.total;
      if (!count) continue;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint32_t top_byte = words[i / 4] >> i % 4 * 8 << kKeyBits;
        if (top_byte) *slot++ = top_byte | (first_key + piece * 16 + i);
      }
    }
  }

  const Plan& plan;
  const uint32_t task;
  uint32_t* const slots = plan.unions + size_t{task} * plan.queries * plan.slots;
  const uint32_t pieces = plan.window_keys() / sizeof(uint4);
  uint32_t size = 0, chosen = 0;
  bool has_repeat = false;
};

__global__ void __launch_bounds__(kPlanThreads) sample_kernel(const __grid_constant__ Plan plan) {
  Planner(plan, uint64_t{blockIdx.x} * plan.tasks / gridDim.x).run(true);
}

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ Plan plan) {
  if (plan.verdict->sampled_keys * plan.key_cost < plan.verdict->sampled_slots) {
    Planner(plan, blockIdx.x).run(false);
  } else if (blockIdx.x == 0) {
    plan.verdict->declined = 1;
  }
}

inline cudaError_t launch_plan(const Plan& plan, cudaStream_t stream) {
  const auto launch = [&](void (*kernel)(Plan), uint32_t blocks) {
    const cudaLaunchConfig_t config = {blocks, kPlanThreads, plan.window_keys(), stream};
    JAX_DSA_TRY(allow_shared_bytes(kernel, kMostWindowKeys));
    return cudaLaunchKernelEx(&config, kernel, plan);
  };
  JAX_DSA_TRY(cudaMemsetAsync(plan.verdict, 0, sizeof(Verdict), stream));
  JAX_DSA_TRY(launch(sample_kernel, std::min(plan.tasks, kSampledTasks)));
  return launch(plan_kernel, plan.tasks);
}

}  // namespace jax_dsa::sm90::attention::unions
