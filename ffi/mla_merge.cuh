// Merges the parts into which a query's slots were cut. A block takes one head of one query.

#pragma once

#include <cfloat>

#include "mla_plan.cuh"

namespace jax_dsa::mla {

struct Merge {
  const char* part_out;   // [queries, parts, heads, kValueDim]
  const float* part_lse;  // [queries, parts, heads]
  const float* sinks;     // [queries, heads] or null
  char* out;              // [queries, heads, kValueDim]
  float* lse;             // [queries, heads]
  uint32_t parts, heads;
};

constexpr int kMergeThreads = kValueDim / 4;

// Each thread sums four channels, with the loads of `kBatch` parts in flight.
template <typename Element, int kBatch>
__global__ __launch_bounds__(kMergeThreads) void merge_parts(const Merge merge) {
  struct alignas(8) Four {
    Element x[4];
  };
  const uint32_t place = blockIdx.x;
  const uint32_t first = place / merge.heads * merge.parts * merge.heads + place % merge.heads;
  const Four* means = reinterpret_cast<const Four*>(merge.part_out) + threadIdx.x;
  float top = -FLT_MAX, total = 0, sums[4] = {};
  wait_for_previous_kernel();
  for (uint32_t start = 0; start < merge.parts; start += kBatch) {
    Four batch[kBatch];
    float logits[kBatch], new_top = top;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t row = first + min(start + i, merge.parts - 1) * merge.heads;
      batch[i] = means[row * kMergeThreads];
      logits[i] = merge.part_lse[row];
    }
#pragma unroll
    for (float logit : logits) new_top = fmaxf(new_top, logit);
    const float decay = __expf(top - new_top);
    top = new_top, total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = start + i < merge.parts ? __expf(logits[i] - top) : 0;
      total += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j] += weight * float(batch[i].x[j]);
    }
  }
  if (threadIdx.x == 0) merge.lse[place] = top + __logf(total);
  const float sink = merge.sinks ? __expf(merge.sinks[place] - top) : 0;
  const float normalizer = total == 0 ? 0 : __fdividef(1, total + sink);
  reinterpret_cast<uint2*>(merge.out)[place * kMergeThreads + threadIdx.x] = {
      pack<Element>(sums[0] * normalizer, sums[1] * normalizer),
      pack<Element>(sums[2] * normalizer, sums[3] * normalizer)};
}

// The launch overlaps the kernel that writes the parts.
template <typename Element>
cudaError_t launch_merge(const Merge& merge, uint32_t queries, cudaStream_t stream) {
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {queries * merge.heads, kMergeThreads, 0, stream, &overlap, 1};
  const auto kernel = merge.parts > 8 ? merge_parts<Element, 32> : merge_parts<Element, 4>;
  return cudaLaunchKernelEx(&config, kernel, merge);
}

}  // namespace jax_dsa::mla
