// The second kernel of split-KV: combines the results of a query's splits by their log-sum-exps.

#pragma once

#include <cfloat>
#include <cmath>

#include "common/dependent_launch.cuh"
#include "common/runtime.cuh"
#include "sm90/attention_forward/layout.cuh"
#include "sm90/common/math.cuh"

namespace jax_dsa::sm90::attention::forward {

struct Combine {
  const char* split_out;   // [queries, splits, heads, kValueDim]
  const float* split_lse;  // [queries, splits, heads]
  const float* sinks;      // [queries, heads] or null
  char* out;               // [queries, heads, kValueDim]
  float* lse;              // [queries, heads]
  uint32_t splits, heads, queries;
};

constexpr int kCombineThreads = 256;
constexpr int kHeadPieces = kValueBytes / sizeof(uint4);
constexpr int kSplitsInFlight = 4;  // Of one thread's loads.

// `kLanes` threads of a warp sum eight channels of one head.
template <typename Element, int kLanes>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const Combine combine, uint32_t pieces) {
  constexpr int kWarpPieces = 32 / kLanes;
  const uint32_t piece = blockIdx.x * (kCombineThreads / kLanes) + threadIdx.x / 32 * kWarpPieces +
                         threadIdx.x % kWarpPieces;
  if (piece >= pieces) return;
  const uint32_t lane = threadIdx.x % 32 / kWarpPieces, place = piece / kHeadPieces;
  const uint32_t first =
      place / combine.heads * combine.splits * combine.heads + place % combine.heads;
  const uint4* means = reinterpret_cast<const uint4*>(combine.split_out) + piece % kHeadPieces;
  const float sink = combine.sinks ? combine.sinks[place] : -INFINITY;
  float top = -FLT_MAX, total = 0, sums[8] = {};
  wait_for_previous_kernel();
#pragma unroll 1
  for (uint32_t start = 0; start < combine.splits; start += kLanes * kSplitsInFlight) {
    uint4 batch[kSplitsInFlight];
    float logits[kSplitsInFlight], new_top = top;
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      const uint32_t split = start + i * kLanes + lane;
      const uint32_t row = first + min(split, combine.splits - 1) * combine.heads;
      batch[i] = means[row * kHeadPieces];
      logits[i] = split < combine.splits ? combine.split_lse[row] : -INFINITY;
    }
#pragma unroll
    for (float logit : logits) new_top = fmaxf(new_top, logit);
    new_top = reduce_lanes<kWarpPieces, 32>(new_top, fmaxf);
    const float rescale = __expf(top - new_top);
    top = new_top, total *= rescale;
#pragma unroll
    for (float& sum : sums) sum *= rescale;
#pragma unroll
    for (int i = 0; i < kSplitsInFlight; ++i) {
      const float weight = __expf(logits[i] - top);
      const uint32_t pairs[] = {batch[i].x, batch[i].y, batch[i].z, batch[i].w};
      total += weight;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack<Element>(pairs[j]);
        sums[2 * j] += weight * pair.x, sums[2 * j + 1] += weight * pair.y;
      }
    }
  }
  total = reduce_lanes<kWarpPieces, 32>(total, __fadd_rn);
  const float normalizer = total == 0 ? 0 : __fdividef(1, total + __expf(sink - top));
#pragma unroll
  for (float& sum : sums) sum = reduce_lanes<kWarpPieces, 32>(sum, __fadd_rn) * normalizer;
  if (lane) return;
  if (piece % kHeadPieces == 0) combine.lse[place] = top + __logf(total);
  reinterpret_cast<uint4*>(combine.out)[piece] = {
      pack<Element>(sums[0], sums[1]), pack<Element>(sums[2], sums[3]),
      pack<Element>(sums[4], sums[5]), pack<Element>(sums[6], sums[7])};
}

// A dependent launch, spread evenly. The forward kernel's `kSharedBytes` fill a multiprocessor.
template <typename Element, int kLanes>
cudaError_t launch_combine_as(const Combine& combine, cudaStream_t stream) {
  constexpr auto kKernel = combine_kernel<Element, kLanes>;
  int multiprocessors;
  JAX_DSA_TRY(read_device(multiprocessors, cudaDevAttrMultiProcessorCount));
  JAX_DSA_TRY(allow_shared_bytes(kKernel, spreading_bytes(kSharedBytes, 1)));
  const uint32_t pieces = combine.queries * combine.heads * kHeadPieces;
  const uint32_t blocks = (pieces - 1) / (kCombineThreads / kLanes) + 1;
  const size_t bytes = spreading_bytes(kSharedBytes, (blocks - 1) / multiprocessors + 1);
  cudaLaunchAttribute dependent = dependent_launch_attribute();
  const cudaLaunchConfig_t config = {blocks, kCombineThreads, bytes, stream, &dependent, 1};
  return cudaLaunchKernelEx(&config, kKernel, combine, pieces);
}

template <typename Element>
cudaError_t launch_combine(const Combine& combine, cudaStream_t stream) {
  if (combine.splits == 1) return cudaSuccess;
  const auto launch = combine.splits > 16  ? launch_combine_as<Element, 8>
                      : combine.splits > 8 ? launch_combine_as<Element, 4>
                      : combine.splits > 4 ? launch_combine_as<Element, 2>
                                           : launch_combine_as<Element, 1>;
  return launch(combine, stream);
}

}  // namespace jax_dsa::sm90::attention::forward
