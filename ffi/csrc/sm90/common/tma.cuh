// TMA loads: one thread starts a bulk copy to shared memory, and an mbarrier counts its bytes.

#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "common/runtime.cuh"

namespace jax_dsa::sm90 {

// Describes rows of 128 bytes, which TMA loads `box_rows` at a time and swizzles for WGMMA.
inline cudaError_t make_tensor_map(CUtensorMap& map, const void* data, uint64_t rows,
                                   uint32_t box_rows) {
  PFN_cuTensorMapEncodeTiled_v12000 encode;
  JAX_DSA_TRY(cudaGetDriverEntryPointByVersion(
      "cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000, cudaEnableDefault));
  const cuuint64_t shape[] = {128, rows}, row_stride = 128;
  const cuuint32_t box[] = {128, box_rows}, steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), shape, &row_stride,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result ? cudaErrorInvalidValue : cudaSuccess;
}

// TMA copies take an L2 policy. `cp.async` must not: ptxas 13.0 can miscompile that.
__device__ inline uint64_t cache_policy(bool is_read_once) {
  uint64_t early, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(early));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_read_once ? early : normal;
}

__device__ inline void tma_load_bytes(uint32_t to, const void* from, uint32_t bytes,
                                      uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// Copies the box of `map` that begins at `row`. Rows outside the tensor read as zeros.
__device__ inline void tma_load_rows(uint32_t to, const CUtensorMap& map, int row, uint32_t barrier,
                                     uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2}], [%3], %4;" ::"r"(to),
      "l"(&map), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

// These two bring global memory into L2.
__device__ inline void prefetch_bytes(const void* from, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ inline void prefetch_sector(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace jax_dsa::sm90
