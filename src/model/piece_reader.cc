#include "model/piece_reader.h"

#include <algorithm>

namespace lockstep {
namespace {

void write_scales(const Program& program, const WeightChunk& piece, const StoredScales& stored,
                  WeightSink& sink) {
  const WeightFormat& held = program[piece.to.buffer].format;
  const Block block = scales_of(program, piece.to);
  std::vector<float> scales;
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t col = 0; col < block.cols; ++col) {
      scales.push_back(stored.at(row * held.block_rows, col * held.block_cols));
    }
  }
  sink.write(block, scales.data());
}

// The FP8 blocks of its tensor that a piece touches.
TensorRectangle whole_blocks_of(const WeightChunk& piece) {
  const auto widen = [](Range range, int64_t total) {
    return Range{range.begin - range.begin % kScaleBlock,
                 std::min(round_up(range.end, kScaleBlock), total)};
  };
  TensorRectangle blocks = values_of(piece);
  blocks.rows = widen(piece.rows, blocks.tensor->bytes / blocks.stride());
  blocks.cols = widen(piece.cols, blocks.tensor->shape.back());
  return blocks;
}

}  // namespace

void PieceReader::load(const Program& program, const WeightChunk& piece, WeightSink& sink) {
  if (program[piece.to.buffer].format.is_four_bit()) return four_bit_.load(program, piece, sink);
  std::byte* values = reserve(values_, piece.to.rows * piece.to.cols * size_of(piece.wanted));
  const bool to_fp8 = piece.wanted == DType::kF8E4M3;
  StoredScales scales;
  if (piece.rounds_to_fp8()) {
    scales = read_rounded(piece, values);
  } else if (to_fp8 || piece.source.format.element == Element::kPlain) {
    values_of(piece).read(piece.wanted, values, stored_);
    if (to_fp8) scales = read_fp8_scales(piece);
  } else {
    read_dequantised(piece, values);
  }
  sink.write(piece.to, values);
  if (to_fp8) write_scales(program, piece, scales, sink);
}

StoredScales PieceReader::read_fp8_scales(const WeightChunk& piece) {
  const WeightFormat& format = piece.source.format;
  TensorRectangle stored = stored_scales_of(piece);
  stored.cols = {0, stored.stride() / size_of(stored.dtype())};
  StoredScales scales{piece.rows.begin,  piece.cols.begin,
                      stored.cols.end,   std::vector<float>(stored.size()),
                      format.block_rows, format.block_cols};
  stored.read(DType::kF32, scales.values.data(), stored_);
  for (float& scale : scales.values) scale = scale_value(format.scale_type, scale);
  return scales;
}

void PieceReader::read_dequantised(const WeightChunk& piece, std::byte* values) {
  floats_.resize(piece.to.rows * piece.to.cols);
  if (piece.source.format.is_four_bit()) {
    four_bit_.dequantise(piece, floats_.data());
  } else {
    values_of(piece).read(DType::kF32, floats_.data(), stored_);
    const StoredScales scales = read_fp8_scales(piece);
    for (int64_t row = 0; row < piece.to.rows; ++row) {
      float* products = &floats_[row * piece.to.cols];
      for (int64_t col = 0; col < piece.to.cols; ++col) products[col] *= scales.at(row, col);
    }
  }
  convert(floats_.data(), DType::kF32, values, piece.wanted, std::ssize(floats_));
}

// The blocks are those of the whole tensor, so every layout gets the same weights.
StoredScales PieceReader::read_rounded(const WeightChunk& piece, std::byte* values) {
  const TensorRectangle blocks = whole_blocks_of(piece);
  const int64_t rows = blocks.rows.size();
  const int64_t cols = blocks.cols.size();
  const DType dtype = blocks.dtype();
  std::byte* unrounded = reserve(stored_, rows * cols * size_of(dtype));
  blocks.read(dtype, unrounded, codes_);
  std::byte* codes = reserve(codes_, rows * cols);

  StoredScales scales{piece.rows.begin, piece.cols.begin, ceil_div(blocks.cols.end, kScaleBlock)};
  for (int64_t row = 0; row < rows; row += kScaleBlock) {
    // The blocks left of the piece have places too.
    scales.values.resize(scales.values.size() + blocks.cols.begin / kScaleBlock);
    round_blocks(unrounded + row * cols * size_of(dtype), dtype,
                 std::min<int64_t>(kScaleBlock, rows - row), cols, codes + row * cols,
                 scales.values);
  }
  codes += piece.rows.begin % kScaleBlock * cols + piece.cols.begin % kScaleBlock;
  for (int64_t row = 0; row < piece.to.rows; ++row) {
    std::copy_n(codes + row * cols, piece.to.cols, values + row * piece.to.cols);
  }
  return scales;
}

}  // namespace lockstep
