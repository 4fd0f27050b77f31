#pragma once

#include <cuda.h>

#include <cstdint>

namespace lockstep::cuda {

// The width of every tile that the copy engine moves: one 128-byte swizzled row of bfloat16.
inline constexpr int kTileCols = 64;

// Describes a row-major bfloat16 matrix to Hopper's copy engine, for tiles of
// [tile_rows, kTileCols]. What a tile has outside the matrix reads as zero. `stride`, in elements,
// is a multiple of 8, and tile_rows is at most 256.
CUtensorMap make_tensor_map(const void* data, int64_t rows, int64_t cols, int64_t stride,
                            int tile_rows);

}  // namespace lockstep::cuda
