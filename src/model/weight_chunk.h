#pragma once

#include <vector>

#include "model/tensor_rectangle.h"
#include "program/weight_format.h"
#include "program/weight_sink.h"

// The units in which weights are loaded, and where their bytes lie.
namespace lockstep {

// A StoredWeight whose files are open.
struct OpenWeight {
  WeightFormat format;
  OpenTensor values;
  OpenTensor scales;
  OpenTensor zero_points;
  OpenTensor tensor_scale;
  OpenTensor input_scale;
  bool tensor_scale_divides = false;
  bool is_awq = false;
};

// Some rows of a slice: what one thread reads at a time. Its ranges are those of the unquantised
// tensor.
struct WeightChunk {
  OpenWeight source;
  Range rows;
  Range cols;
  Range node_cols;  // Those that any rank of this node needs.
  Block to;
  DType wanted = DType::kF32;

  bool rounds_to_fp8() const {
    return wanted == DType::kF8E4M3 && source.format.element == Element::kPlain;
  }
};

// The runs of `size` that `range` touches.
constexpr Range blocks_over(Range range, int64_t size) {
  return {range.begin / size, ceil_div(range.end, size)};
}

// Adds pieces that cover `whole`.
void cut_into_pieces(const WeightChunk& whole, std::vector<WeightChunk>& pieces);

// The parts of the stored tensors that cover a piece. In four bits, they cover whole groups.
TensorRectangle values_of(const WeightChunk& piece);
TensorRectangle stored_scales_of(const WeightChunk& piece);
TensorRectangle stored_zero_points_of(const WeightChunk& piece);

// Starts to read this node's part of them into the page cache.
void prefetch(const WeightChunk& piece);

}  // namespace lockstep
