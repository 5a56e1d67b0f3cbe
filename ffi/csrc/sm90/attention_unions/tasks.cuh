// Joins the tasks of neighbouring queries, and launches the kernels of a call that may share keys.

#pragma once

#include "sm90/attention_backward/kernel.cuh"
#include "sm90/attention_common/operands.cuh"
#include "sm90/attention_unions/plan.cuh"

namespace jax_dsa::sm90::attention::unions {

using Scratch = ffi::BufferR1<ffi::S32>;

constexpr size_t kSpareWords = 64;

// `alone` has a task for each query. The scratch holds the unions, the verdict, and then the sizes.
inline ffi::ErrorOr<Plan> read_plan(const Problem& alone, Scratch scratch, float key_cost) {
  const uint32_t queries = kTile / alone.heads, slots = alone.tiles * kTile;
  const size_t indices = size_t{alone.tasks} * slots;
  if (alone.heads % kHeadsPerOwnerBit || queries < 2 || alone.rows_per_entry.value() % queries ||
      alone.splits.value() != 1 || alone.keys > kNoKey || indices > INT32_MAX ||
      scratch.element_count() < indices + alone.tasks + kSpareWords) {
    return ffi::Unexpected(ffi::Error::InvalidArgument(
        "to share keys, sparse_mla takes whole rows, 8, 16, 24 or 32 heads, queries that fill "
        "their tasks, fewer than 2^24 keys, and scratch for the indices, the queries and 64 more"));
  }
  int32_t* const after_unions = scratch.typed_data() + indices;
  return Plan{reinterpret_cast<const uint32_t*>(alone.indices),
              reinterpret_cast<uint32_t*>(scratch.typed_data()),
              after_unions + kSpareWords,
              reinterpret_cast<Verdict*>(after_unions),
              alone.tasks / queries,
              queries,
              slots,
              alone.keys,
              alone.heads / kHeadsPerOwnerBit,
              key_cost};
}

// Neighbouring queries lie side by side, so their heads pass for those of one.
template <typename Problem>
Problem joined(Problem problem, const Plan& plan) {
  problem.indices = reinterpret_cast<int32_t*>(plan.unions);
  problem.lengths = plan.sizes;
  problem.tasks = plan.tasks;
  problem.heads *= plan.queries;
  problem.tiles *= plan.queries;
  problem.rows_per_entry = problem.rows_per_entry.value() / plan.queries;
  return problem;
}

template <typename Sum>
__global__ void clear_if_spoilt(const Verdict* verdict, uint4* pieces, size_t count) {
  if (!verdict->spoilt) return;
  const size_t stride = gridDim.x * blockDim.x;
  constexpr uint32_t kZero = kZeroByte<Sum> * 0x01010101;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    pieces[i] = {kZero, kZero, kZero, kZero};
  }
}

template <typename Element, bool kHasTail, typename Sum>
cudaError_t launch_backward(backward::Problem alone, const Plan& plan, cudaStream_t stream) {
  constexpr auto kOverUnions = backward::launch_as<Element, kHasTail, Launch::kUnions, Sum, 1>;
  alone.verdict = plan.verdict;
  JAX_DSA_TRY(launch_plan(plan, stream));
  JAX_DSA_TRY(kOverUnions(joined(alone, plan), stream));
  const cudaLaunchConfig_t config = {256, 512, 0, stream};
  JAX_DSA_TRY(cudaLaunchKernelEx(&config, clear_if_spoilt<Sum>, plan.verdict,
                                 reinterpret_cast<uint4*>(alone.d_kv), alone.d_kv_bytes / 16));
  return backward::launch_as<Element, kHasTail, Launch::kFallback, Sum, 1>(alone, stream);
}

}  // namespace jax_dsa::sm90::attention::unions
