// Describes FP8 keys to Hopper's copy engine, which swizzles them for the tensor cores.

#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

namespace jax_dsa::hopper {

// Rows of 128 bytes, which are copied `box_rows` at a time.
inline cudaError_t map_rows(CUtensorMap& map, const void* data, uint64_t rows, uint32_t box_rows) {
  PFN_cuTensorMapEncodeTiled_v12000 encode;
  if (const cudaError_t error = cudaGetDriverEntryPointByVersion(
          "cuTensorMapEncodeTiled", reinterpret_cast<void**>(&encode), 12000, cudaEnableDefault)) {
    return error;
  }
  const cuuint64_t shape[] = {128, rows}, row_stride = 128;
  const cuuint32_t box[] = {128, box_rows}, steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(data), shape, &row_stride,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result ? cudaErrorInvalidValue : cudaSuccess;
}

}  // namespace jax_dsa::hopper
