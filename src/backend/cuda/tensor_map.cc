#include "backend/cuda/tensor_map.h"

#include <array>

#include "backend/cuda/context.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

// Found through the runtime, so that the program also starts on a machine without a driver.
auto find_encoder() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                         cudaEnableDefault),
        "cannot look into the CUDA driver");
  if (function == nullptr) fail(ErrorKind::kSystem, "the CUDA driver is too old: update it");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// `cols` and `stride` count elements of 1, 2 or 8 `bytes`.
CUtensorMap make_map(const void* data, int64_t rows, int64_t cols, int64_t stride, int tile_rows,
                     int64_t bytes, int tile_bytes, CUtensorMapSwizzle swizzle) {
  static const auto encode = find_encoder();
  const std::array sizes = {static_cast<cuuint64_t>(cols), static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride_bytes = stride * bytes;
  const CUtensorMapDataType type = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                                : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const std::array tile = {static_cast<cuuint32_t>(tile_bytes / bytes),
                           static_cast<cuuint32_t>(tile_rows)};
  const std::array<cuuint32_t, 2> steps = {1, 1};
  // A byte map's tiles have long rows already, and having L2 widen their reads slows them.
  const CUtensorMapL2promotion promotion = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE
                                               ? CU_TENSOR_MAP_L2_PROMOTION_NONE
                                               : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 2, const_cast<void*>(data), sizes.data(), &stride_bytes, tile.data(),
             steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::kSystem, "cannot describe a matrix of {} x {} to the GPU: driver error {}",
         rows, cols, static_cast<int>(status));
  }
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const void* data, int64_t rows, int64_t cols, int64_t stride,
                            int tile_rows, DType dtype) {
  return make_map(data, rows, cols, stride, tile_rows, size_of(dtype), 128,
                  CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap make_byte_map(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                          int tile_bytes) {
  const int64_t words = row_bytes / kByteMapUnit;
  return make_map(data, rows, words, words, tile_rows, kByteMapUnit, tile_bytes,
                  CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace lockstep::cuda
