// Merges the parts into which a query's slots were cut.

#pragma once

#include <cfloat>
#include <cmath>

#include "sm90/attention_common/problem.cuh"

namespace jax_dsa::mla {

struct Merge {
  const char* part_out;   // [queries, parts, heads, kValueDim]
  const float* part_lse;  // [queries, parts, heads]
  const float* sinks;     // [queries, heads] or null
  char* out;              // [queries, heads, kValueDim]
  float* lse;             // [queries, heads]
  uint32_t parts, heads;
};

constexpr int kMergeThreads = 256;
constexpr int kHeadPieces = kValueBytes / sizeof(uint4);
constexpr int kBatch = 4;  // The parts whose loads a thread has in flight.

// `kLanes` threads of a warp sum eight channels of one head.
template <typename Element, int kLanes>
__global__ __launch_bounds__(kMergeThreads) void merge_parts(const Merge merge, uint32_t pieces) {
  constexpr int kWarpPieces = 32 / kLanes;
  const uint32_t piece = blockIdx.x * (kMergeThreads / kLanes) + threadIdx.x / 32 * kWarpPieces +
                         threadIdx.x % kWarpPieces;
  if (piece >= pieces) return;
  const uint32_t lane = threadIdx.x % 32 / kWarpPieces, place = piece / kHeadPieces;
  const uint32_t first = place / merge.heads * merge.parts * merge.heads + place % merge.heads;
  const uint4* means = reinterpret_cast<const uint4*>(merge.part_out) + piece % kHeadPieces;
  const float sink = merge.sinks ? merge.sinks[place] : -INFINITY;
  float top = -FLT_MAX, total = 0, sums[8] = {};
  wait_for_previous_kernel();
#pragma unroll 1
  for (uint32_t start = 0; start < merge.parts; start += kLanes * kBatch) {
    uint4 batch[kBatch];
    float logits[kBatch], new_top = top;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint32_t part = start + i * kLanes + lane;
      const uint32_t row = first + min(part, merge.parts - 1) * merge.heads;
      batch[i] = means[row * kHeadPieces];
      logits[i] = part < merge.parts ? merge.part_lse[row] : -INFINITY;
    }
#pragma unroll
    for (float logit : logits) new_top = fmaxf(new_top, logit);
    new_top = across<kWarpPieces, 32>(new_top, fmaxf);
    const float decay = __expf(top - new_top);
    top = new_top, total *= decay;
#pragma unroll
    for (float& sum : sums) sum *= decay;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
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
  total = across<kWarpPieces, 32>(total, __fadd_rn);
  const float normalizer = total == 0 ? 0 : __fdividef(1, total + __expf(sink - top));
#pragma unroll
  for (float& sum : sums) sum = across<kWarpPieces, 32>(sum, __fadd_rn) * normalizer;
  if (lane) return;
  if (piece % kHeadPieces == 0) merge.lse[place] = top + __logf(total);
  reinterpret_cast<uint4*>(merge.out)[piece] = {
      pack<Element>(sums[0], sums[1]), pack<Element>(sums[2], sums[3]),
      pack<Element>(sums[4], sums[5]), pack<Element>(sums[6], sums[7])};
}

// The launch overlaps the kernel that writes the parts, so its blocks would crowd onto the few idle
// multiprocessors. Shared memory that they never use holds each of those to its share.
template <typename Element, int kLanes>
cudaError_t launch_merge_as(const Merge& merge, uint32_t queries, cudaStream_t stream) {
  constexpr auto kKernel = merge_parts<Element, kLanes>;
  int processors;
  if (auto error = read_device(processors, cudaDevAttrMultiProcessorCount)) return error;
  if (auto error = cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        kSharedBytes / 2)) {
    return error;
  }
  const uint32_t pieces = queries * merge.heads * kHeadPieces;
  const uint32_t blocks = (pieces - 1) / (kMergeThreads / kLanes) + 1;
  const uint32_t share = (blocks - 1) / processors + 1;
  cudaLaunchAttribute overlap = {cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {blocks, kMergeThreads, kSharedBytes / (share + 1),
                                     stream, &overlap,      1};
  return cudaLaunchKernelEx(&config, kKernel, merge, pieces);
}

template <typename Element>
cudaError_t launch_merge(const Merge& merge, uint32_t queries, cudaStream_t stream) {
  const auto launch = merge.parts > 16  ? launch_merge_as<Element, 8>
                      : merge.parts > 8 ? launch_merge_as<Element, 4>
                      : merge.parts > 4 ? launch_merge_as<Element, 2>
                                        : launch_merge_as<Element, 1>;
  return launch(merge, queries, stream);
}

}  // namespace jax_dsa::mla
