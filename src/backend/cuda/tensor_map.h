#pragma once

#include <cuda.h>

#include <cstdint>

#include "base/dtype.h"

namespace lockstep::cuda {

// The width of every tile that the copy engine moves: one 128-byte swizzled row of bfloat16.
inline constexpr int kTileCols = 64;

// Describes a row-major matrix in bfloat16 or FP8 to Hopper's copy engine, for tiles of tile_rows
// (at most 256) by 128 bytes. What a tile has outside the matrix reads as zero, and is not
// written. `stride` counts elements, and makes a multiple of 16 bytes.
CUtensorMap make_tensor_map(const void* data, int64_t rows, int64_t cols, int64_t stride,
                            int tile_rows, DType dtype = DType::kBF16);
// The same for bytes, in tiles that have no swizzle and any multiple of 16 bytes up to 2,048 in a
// row. Its columns count kByteMapUnit bytes each.
inline constexpr int kByteMapUnit = 8;
CUtensorMap make_byte_map(const void* data, int64_t rows, int64_t row_bytes, int tile_rows,
                          int tile_bytes);

}  // namespace lockstep::cuda
