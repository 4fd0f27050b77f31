#include "model/weight_chunk.h"

#include <algorithm>

namespace lockstep {
namespace {

// Small enough to stay in a core's cache between the read and the sink's copy.
constexpr int64_t kPieceBytes = 2 << 20;

// Of a tensor whose elements each stand for `rows` x `cols` weights.
TensorRectangle covering(const WeightChunk& piece, OpenTensor tensor, int64_t rows, int64_t cols) {
  const WeightFormat& format = piece.source.format;
  const int64_t group = format.is_four_bit() ? format.block_cols : 1;
  const auto columns = [&](Range range) {
    return blocks_over({range.begin / group * group, round_up(range.end, group)}, cols);
  };
  if (piece.source.is_awq) {
    // Other pieces of this node read the rest of these rows.
    return {tensor,
            columns(piece.cols),
            blocks_over(piece.rows, rows),
            {0, tensor.tensor->shape.back()}};
  }
  return {tensor, blocks_over(piece.rows, rows), columns(piece.cols), columns(piece.node_cols)};
}

}  // namespace

void cut_into_pieces(const WeightChunk& whole, std::vector<WeightChunk>& pieces) {
  const OpenWeight& source = whole.source;
  const int64_t row_bytes = source.is_awq ? whole.cols.size() / 2 + 1 : values_of(whole).stride();
  // No two pieces may share a block of scales.
  const bool scaled = source.format.element != Element::kPlain || whole.rounds_to_fp8();
  const int64_t step = round_up(ceil_div(kPieceBytes, row_bytes), scaled ? kScaleBlock : 1);
  for (int64_t row = 0; row < whole.to.rows; row += step) {
    WeightChunk& piece = pieces.emplace_back(whole);
    piece.to.first_row += row;
    piece.to.rows = std::min(step, whole.to.rows - row);
    piece.rows = {whole.rows.begin + row, whole.rows.begin + row + piece.to.rows};
  }
}

TensorRectangle values_of(const WeightChunk& piece) {
  const OpenWeight& source = piece.source;
  if (source.is_awq) return covering(piece, source.values, kCodesPerWord, 1);
  const int64_t each = source.format.is_four_bit() ? 2 * size_of(*source.values.tensor->dtype) : 1;
  return covering(piece, source.values, 1, each);
}

TensorRectangle stored_scales_of(const WeightChunk& piece) {
  const WeightFormat& format = piece.source.format;
  return covering(piece, piece.source.scales, format.block_rows, format.block_cols);
}

TensorRectangle stored_zero_points_of(const WeightChunk& piece) {
  return covering(piece, piece.source.zero_points, kCodesPerWord, piece.source.format.block_cols);
}

void prefetch(const WeightChunk& piece) {
  const OpenWeight& source = piece.source;
  values_of(piece).prefetch();
  if (source.scales.tensor != nullptr) stored_scales_of(piece).prefetch();
  if (source.zero_points.tensor != nullptr) stored_zero_points_of(piece).prefetch();
}

}  // namespace lockstep
