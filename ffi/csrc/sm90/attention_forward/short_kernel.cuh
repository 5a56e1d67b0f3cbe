// Sparse MLA's forward pass for a few short rows, where latency is all that counts.
//
// A block has one task, of up to 32 heads and two tiles of keys, and takes each step with all its
// warps at once. Its WGMMAs have the keys on the left, so that they suit few heads.

#pragma once

#include <cfloat>

#include "common/dependent_launch.cuh"
#include "common/runtime.cuh"
#include "sm90/attention_forward/layout.cuh"
#include "sm90/common/cp_async.cuh"
#include "sm90/common/fragment.cuh"
#include "sm90/common/wgmma.cuh"

namespace jax_dsa::sm90::attention::forward {

constexpr int kShortThreads = 4 * kWarpgroupThreads;
constexpr int kShortHeads = 32;
constexpr int kShortTiles = 2;

template <typename T>
struct alignas(16) Four {
  T at[4];
};

template <typename Element, bool kHasTail, int kTiles>
class ShortTask {
  static constexpr int kPanels = kValuePanels + kHasTail, kRowBytes = kPanels * kPanelRowBytes;
  static constexpr int kHeadLanes = kShortThreads / kShortHeads;
  static constexpr int kOwnPanels = kValuePanels * kWarpgroupThreads / kShortThreads;

 public:
  struct Shared {
    char keys[kTiles][kPanels][kPanelBytes];
    char vectors[kPanels][kShortHeads * kPanelRowBytes];  // The queries, and later the results.
    char weights[kTiles][kShortHeads * kPanelRowBytes];
    float logits[kShortHeads][kTiles * kTile + 4];  // The padding spreads a column over the banks.
  };

  __device__ explicit ShortTask(const Problem& problem) : problem(problem) {}

  __device__ void run() {
    gather();
    cp_async_wait_all();
    fence_async_proxy();
    __syncthreads();
    if (group < kTiles) score(group);
    __syncthreads();
    softmax();
    fence_async_proxy();
    __syncthreads();
    sum_values();
    __syncthreads();
    write_out();
  }

 private:
  // The queries go while the indices are on their way.
  __device__ void gather() {
    const int32_t* indices = problem.indices + row * kTiles * kTile;
    uint32_t keys[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      keys[tile] = __ldg(indices + tile * kTile + copied);
      own_keys[tile] = reinterpret_cast<const Four<uint32_t>*>(indices + tile * kTile)[head_lane];
    }
    if (problem.sinks && own_head < heads) sink = __ldg(problem.sinks + own_place());
    if (copied < kShortHeads) {
      const size_t first = size_t{row / problem.splits} * problem.heads + first_head;
      copy_row(shared.vectors, problem.q + first * kRowBytes, copied, heads);
    }
    const char* kv = problem.kv + size_t{row / problem.rows_per_entry} * problem.keys * kRowBytes;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      copy_row(shared.keys[tile], kv, keys[tile], problem.keys);
    }
  }

  // Eight threads copy row `index` of a matrix of `count` rows, or zeros if it has no such row.
  template <typename Panels>
  __device__ void copy_row(Panels& panels, const char* matrix, uint32_t index, uint32_t count) {
    const uint32_t piece = threadIdx.x % 8, to = shared_address(panels) + swizzled(copied, piece);
    const char* from = matrix + size_t{index < count ? index : 0} * kRowBytes + piece * 16;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      cp_async_or_zero(to + i * sizeof(panels[0]), from + i * kPanelRowBytes, index < count);
    }
  }

  __device__ void score(int tile) {
    const MatrixDescriptor keys(shared_address(shared.keys[tile])),
        queries(shared_address(shared.vectors));
    float x[16];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kPanels * kStepsPerPanel; ++i) {
      const int panel = i / kStepsPerPanel, byte = i % kStepsPerPanel * 32;
      wgmma_abt<Element>(x, keys.at(panel * kPanelBytes + byte),
                         queries.at(panel * sizeof(shared.vectors[0]) + byte), i > 0);
    }
    wgmma_commit_and_wait(x);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      shared.logits[i / 4 * 8 + lane() % 4 * 2 + i % 2][tile * kTile + accumulator_row(i / 2 % 2)] =
          x[i];
    }
  }

  // A head's lanes take four slots each from every tile. The softmax is in base 2.
  __device__ void softmax() {
    float x[kTiles][4], top = -FLT_MAX, total = 0;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const auto logits =
          reinterpret_cast<Four<float>*>(shared.logits[own_head] + tile * kTile)[head_lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool is_present = own_keys[tile].at[i] < problem.keys;
        x[tile][i] = is_present ? logits.at[i] * problem.scale_log2 : -INFINITY;
        top = fmaxf(top, x[tile][i]);
      }
    }
    top = reduce_lanes<1, kHeadLanes>(top, fmaxf);
#pragma unroll
    for (auto& four : x) {
#pragma unroll
      for (float& logit : four) total += logit = fast_exp2(logit - top);
    }
    total = reduce_lanes<1, kHeadLanes>(total, __fadd_rn);
    if (own_head < heads && head_lane == 0) {
      problem.lse[own_place()] = (top + __log2f(total)) * (1 / kLog2E);
    }
    const float share = total == 0 ? 0 : __fdividef(1, total + fast_exp2(sink * kLog2E - top));
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      char* piece = shared.weights[tile] + swizzled(own_head, head_lane / 2);
      reinterpret_cast<uint2*>(piece)[head_lane % 2] = {
          pack<Element>(x[tile][0] * share, x[tile][1] * share),
          pack<Element>(x[tile][2] * share, x[tile][3] * share)};
    }
  }

  __device__ void sum_values() {
    const MatrixDescriptor values(shared_address(shared.keys[0][group * kOwnPanels]));
    const MatrixDescriptor weights(shared_address(shared.weights));
    float sums[kOwnPanels][16];
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kTiles * kStepsPerPanel; ++i) {
      const int tile = i / kStepsPerPanel, step = i % kStepsPerPanel;
#pragma unroll
      for (int panel = 0; panel < kOwnPanels; ++panel) {
        wgmma_abt<Element, true>(
            sums[panel], values.at((tile * kPanels + panel) * kPanelBytes + step * kStepBytes),
            weights.at(tile * sizeof(shared.weights[0]) + step * 32), i > 0);
      }
    }
    wgmma_commit_and_wait(sums[0]);
#pragma unroll
    for (int panel = 0; panel < kOwnPanels; ++panel) {
      fence_registers(sums[panel]);
      store_transposed<Element>(shared_address(shared.vectors[group * kOwnPanels + panel]),
                                sums[panel]);
    }
  }

  __device__ void write_out() const {
    if (own_head >= heads) return;
    uint4* out = reinterpret_cast<uint4*>(problem.out + own_place() * kValueBytes);
#pragma unroll
    for (int i = 0; i < kValueBytes / 16; i += kHeadLanes) {
      const uint32_t piece = i + head_lane;
      out[piece] =
          *reinterpret_cast<uint4*>(shared.vectors[piece / 8] + swizzled(own_head, piece % 8));
    }
  }

  __device__ size_t own_place() const {
    return size_t{row} * problem.heads + first_head + own_head;
  }

  const Problem& problem;
  Shared& shared = block_memory<Shared>();
  const int group = warpgroup();
  const uint32_t row = blockIdx.y, first_head = blockIdx.x * problem.task_heads;
  const uint32_t heads = problem.count_heads(first_head);
  const uint32_t own_head = threadIdx.x / kHeadLanes, head_lane = threadIdx.x % kHeadLanes;
  const uint32_t copied = threadIdx.x / 8;  // The row of a panel that this thread fills.
  Four<uint32_t> own_keys[kTiles];          // Those that this thread weighs.
  float sink = -INFINITY;
};

template <typename Task>
__global__ void __launch_bounds__(kShortThreads)
    short_kernel(const __grid_constant__ Problem problem) {
  allow_dependent_launch();
  Task(problem).run();
}

template <typename Task>
cudaError_t launch_short(const Problem& problem, cudaStream_t stream) {
  constexpr auto kKernel = short_kernel<Task>;
  constexpr int kBytes = sizeof(typename Task::Shared);
  JAX_DSA_TRY(allow_shared_bytes(kKernel, kBytes));
  const uint32_t head_tiles = problem.head_tiles.value();
  const cudaLaunchConfig_t config = {dim3(head_tiles, problem.tasks / head_tiles), kShortThreads,
                                     kBytes, stream};
  return cudaLaunchKernelEx(&config, kKernel, problem);
}

}  // namespace jax_dsa::sm90::attention::forward
