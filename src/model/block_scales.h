#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/weights.h"

// The scales of quantised weights: their buffers, and FP8's as the loader reads or makes them.
namespace lockstep {

// Gives each quantised weight its companions, in the largest blocks that no slice of it straddles.
void add_block_scales(Program& program, const WeightTable& table);

// The scales of a part of a quantised weight, which begins on one of its blocks.
Block scales_of(const Program& program, const Block& block);
Block zero_points_of(const Program& program, const Block& block);
// For a block of NVFP4 weights. `input_scale` counts only with WeightFormat::has_fp4_inputs().
void write_tensor_scales(const Program& program, const Block& block, float scale, float input_scale,
                         WeightSink& sink);

// Rounds one row of blocks to E4M3 so that the largest magnitude in each becomes 448, and appends
// their scales. `values` and `codes` are both [rows, cols].
void round_blocks(const std::byte* values, DType dtype, int64_t rows, int64_t cols,
                  std::byte* codes, std::vector<float>& scales);

// The stored scales that cover a rectangle of a tensor.
struct StoredScales {
  int64_t first_row = 0;  // Of the rectangle, within the tensor.
  int64_t first_col = 0;
  int64_t stride = 0;
  std::vector<float> values;  // Whole rows of scales, from that of `first_row` on.
  int64_t block_rows = kScaleBlock;
  int64_t block_cols = kScaleBlock;

  // Of element (row, col) of the rectangle.
  float at(int64_t row, int64_t col) const {
    return values[(first_row % block_rows + row) / block_rows * stride +
                  (first_col + col) / block_cols];
  }
};

}  // namespace lockstep
