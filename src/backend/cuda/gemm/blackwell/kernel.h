#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "program/native_fp4.h"

// What lockstep asks of a library's kernel for Blackwell's FP4 tensor cores.
namespace lockstep::cuda {

// Where an E4M3 scale lies among a matrix's tiles of scales. The tiles of the first rows come
// first.
constexpr int64_t tiled_place(int64_t row, int scale, int row_scales) {
  constexpr int kWidth = kFp4TileCols / kNvfp4.block_cols;
  const int64_t tile = row / kFp4TileRows * (row_scales / kWidth) + scale / kWidth;
  const int64_t row_in_tile = row % 32 * 4 + row % kFp4TileRows / 32;
  return (tile * kFp4TileRows + row_in_tile) * kWidth + scale % kWidth;
}

// Rows of E2M1 codes, with the first of each two in the low half of a byte.
struct Fp4Matrix {
  const uint8_t* codes = nullptr;
  const uint8_t* scales = nullptr;  // In tiles.
};

// out[rows, n] = factor * in[rows, k] * weights[n, k]^T, in bfloat16. 64 divides k, 16 divides n
// and out_stride, and all addresses are multiples of 16. With no rows, it is skipped.
struct Fp4Group {
  Fp4Matrix in;
  Fp4Matrix weights;
  uint16_t* out = nullptr;
  int32_t rows = 0;
  int32_t n = 0;
  int32_t k = 0;
  int32_t out_stride = 0;
  float factor = 0;
};
static_assert(sizeof(Fp4Group) == Fp4Scratch::kGroupBytes);

struct Fp4Launch {
  const Fp4Group* groups = nullptr;  // On the device, where earlier kernels may yet write them.
  int count = 0;
  std::span<std::byte> workspace;
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
};

struct Fp4Kernel {
  // Why the current GPU cannot run it, or null.
  const char* (*obstacle)();
  // It may be captured. It starts when earlier kernels have ended, and lets no later one start
  // early.
  void (*multiply)(const Fp4Launch& launch);
};

// CUTLASS's. In a build without that, it always has an obstacle.
const Fp4Kernel& library_fp4_kernel();

}  // namespace lockstep::cuda
