// Lists the keys that any member of a tile chose, and gives each member a mask over that list.

#pragma once

#include "common/block.cuh"
#include "common/runtime.cuh"
#include "sm90/grouped_common/problem.cuh"

namespace jax_dsa::sm90::attention::grouped {

constexpr int kPlanThreads = 1024;
constexpr uint32_t kMostPlannedKeys = 1 << 20;
constexpr uint32_t kPlanMaskWords = 8192;
constexpr uint32_t kMostUnionKeys = 32 * kPlanMaskWords;

__host__ __device__ constexpr uint32_t count_runs(uint32_t keys) { return (keys + 63) / 64; }

constexpr int plan_bytes(uint32_t keys) { return 4 * kPlanMaskWords + 12 * count_runs(keys); }

// Shared memory holds some members' masks, a bit for each key, and for each run of 64 keys how many
// bits before it are set. The last two give any key's slot in the union.
class Planner {
 public:
  __device__ Planner(const Problem& problem, uint32_t* shared)
      : problem(problem),
        masks(shared),
        bits(shared + kPlanMaskWords),
        slots_before(bits + 2 * runs) {}

  // Returns the size of the union.
  __device__ uint32_t run() {
    mark_keys();
    const uint32_t size = count_keys();
    if (size > problem.unions.capacity) return Unions::kNone;
    if (size == 0) return 0;
    list_keys();
    const uint32_t words = (size + kSlotsPerMask - 1) / kSlotsPerMask * 4;
    for (uint32_t first = 0; first < tile.members; first += kPlanMaskWords / words) {
      if (!make_masks(first, min(kPlanMaskWords / words, tile.members - first), words)) {
        return Unions::kNone;
      }
    }
    return size;
  }

 private:
  // Calls `visit(member - first, key)` for each index of `count` members that names a key.
  template <typename Visit>
  __device__ void for_each_key(uint32_t first, uint32_t count, Visit visit) const {
    constexpr int kInFlight = 8;
    const uint32_t slots = count * problem.slots.value();
    const int32_t* indices =
        problem.indices + size_t{tile.first_query + first} * problem.slots.value();
    for (uint32_t start = threadIdx.x; start < slots; start += kInFlight * kPlanThreads) {
      uint32_t keys[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const uint32_t slot = start + i * kPlanThreads;
        keys[i] = slot < slots ? __ldg(indices + slot) : kAbsent;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (keys[i] < problem.table_keys)
          visit((start + i * kPlanThreads) / problem.slots, keys[i]);
      }
    }
  }

  __device__ uint64_t bits_of(uint32_t run) const { return reinterpret_cast<uint64_t*>(bits)[run]; }

  __device__ uint32_t slot_of(uint32_t key) const {
    return slots_before[key / 64] + __popcll(bits_of(key / 64) & (uint64_t{1} << key % 64) - 1);
  }

  __device__ void mark_keys() {
    for (uint32_t i = threadIdx.x; i < 2 * runs; i += kPlanThreads) bits[i] = 0;
    __syncthreads();
    for_each_key(0, tile.members, [&](uint32_t, uint32_t key) {
      // Most keys are marked already, and atomics on one word take turns.
      if (!(bits[key / 32] >> key % 32 & 1)) atomicOr(bits + key / 32, 1u << key % 32);
    });
    __syncthreads();
  }

  __device__ uint32_t count_keys() {
    uint32_t size = 0;
    for (uint32_t run = threadIdx.x; run - threadIdx.x < runs; run += kPlanThreads) {
      const BlockSums sums = block_sums<kPlanThreads>(run < runs ? __popcll(bits_of(run)) : 0);
      if (run < runs) slots_before[run] = size + sums.before;
      size += sums.total;
    }
    __syncthreads();
    return size;
  }

  __device__ void list_keys() const {
    uint32_t* const list = problem.unions.keys(tile.in_launch);
    for (uint32_t key = threadIdx.x; key < problem.table_keys; key += kPlanThreads) {
      if (bits[key / 32] >> key % 32 & 1) list[slot_of(key)] = key;
    }
  }

  // A bit cannot count, so this fails if a member repeats a key.
  __device__ bool make_masks(uint32_t first, uint32_t count, uint32_t words) {
    for (uint32_t i = threadIdx.x; i < count * words; i += kPlanThreads) masks[i] = 0;
    __syncthreads();
    bool has_repeat = false;
    for_each_key(first, count, [&](uint32_t member, uint32_t key) {
      // The word is that of the lane which holds the slot's column of an accumulator.
      const uint32_t slot = slot_of(key), word = slot / kSlotsPerMask * 4 + slot / 2 % 4;
      const uint32_t bit = 1u << (slot % kSlotsPerMask / 8 * 2 + slot % 2);
      has_repeat |= bool(atomicOr(masks + member * words + word, bit) & bit);
    });
    if (__syncthreads_or(has_repeat)) return false;
    const uint32_t stride = problem.unions.capacity / 32;
    for (uint32_t member = threadIdx.x / 32; member < count; member += kPlanThreads / 32) {
      uint32_t* const to = problem.unions.masks(tile.in_launch) + (first + member) * stride;
      for (uint32_t i = threadIdx.x % 32; i < words; i += 32) to[i] = masks[member * words + i];
    }
    __syncthreads();
    return true;
  }

  const Problem& problem;
  const Tile tile{problem, gridDim.x - 1 - blockIdx.x};
  const uint32_t runs = count_runs(problem.table_keys);
  uint32_t *const masks, *const bits, *const slots_before;
};

__global__ void __launch_bounds__(kPlanThreads, 2)
    plan_kernel(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(8) uint32_t plan_memory[];
  const uint32_t size =
      problem.table_keys > kMostPlannedKeys ? Unions::kNone : Planner(problem, plan_memory).run();
  if (threadIdx.x == 0) problem.unions.size(gridDim.x - 1 - blockIdx.x) = size;
}

inline cudaError_t launch_plan(const Problem& problem, cudaStream_t stream) {
  const size_t bytes = problem.table_keys > kMostPlannedKeys ? 0 : plan_bytes(problem.table_keys);
  const cudaLaunchConfig_t config = {problem.tiles, kPlanThreads, bytes, stream};
  JAX_DSA_TRY(allow_shared_bytes(plan_kernel, plan_bytes(kMostPlannedKeys)));
  return cudaLaunchKernelEx(&config, plan_kernel, problem);
}

}  // namespace jax_dsa::sm90::attention::grouped
