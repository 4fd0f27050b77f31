#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "model/config.h"
#include "model/weights.h"

// FP8 checkpoints as DeepSeek publishes them. Beside an E4M3 matrix "x.weight" lies
// "x.weight_scale_inv", with a number for each block, which despite its name multiplies the values.
namespace lockstep {

inline constexpr int32_t kScaleBlock = 128;  // Rows and columns. Edge blocks may be partial.
inline constexpr const char* kScaleSuffix = "_scale_inv";

// How activations are scaled, if the config declares this format. Other quantisations are refused.
std::optional<ScaleFormat> read_fp8_format(const Config& config);

// Gives each FP8 weight its scales, in the largest blocks that no slice of it straddles.
void add_block_scales(Program& program, const WeightTable& table, ScaleFormat input_format);

// The scales of a part of an FP8 weight, which begins on one of its blocks.
Block scales_of(const Program& program, const Block& block);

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

  // Of element (row, col) of the rectangle.
  float at(int64_t row, int64_t col) const {
    return values[(first_row % kScaleBlock + row) / kScaleBlock * stride +
                  (first_col + col) / kScaleBlock];
  }
};

}  // namespace lockstep
