#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/range.h"
#include "model/block_scales.h"
#include "model/safetensors.h"
#include "program/weight_sink.h"

// Reads rectangles of a checkpoint's tensors, in the types of their buffers.
namespace lockstep {

// A tensor, and the open file that holds it.
struct OpenTensor {
  const WeightFile* file = nullptr;
  const StoredTensor* tensor = nullptr;
};

// Some rows of a slice: what one thread reads at a time.
struct WeightChunk {
  OpenTensor values;
  OpenTensor scales;      // Only of an FP8 tensor.
  int64_t first_row = 0;  // Within the tensor.
  int64_t first_col = 0;
  Block to;
  DType wanted = DType::kF32;
  Range node_cols;  // Those that any rank of this node needs.

  DType stored() const { return *values.tensor->dtype; }
  bool rounds_to_fp8() const { return wanted == DType::kF8E4M3 && scales.tensor == nullptr; }
  int64_t row_bytes() const { return to.cols * size_of(stored()); }
  // Bytes from one row to the next, and where in the file the first value lies.
  int64_t stride() const { return values.tensor->shape.back() * size_of(stored()); }
  int64_t offset() const {
    return values.tensor->offset + first_row * stride() + first_col * size_of(stored());
  }
  // Whether other nodes' columns are wide enough to hold a whole block of the file in every row.
  bool skips_blocks() const {
    return stride() - node_cols.size() * size_of(stored()) >= 2 * values.file->block_bytes();
  }
};

// Adds pieces that cover `whole`.
void cut_into_pieces(const WeightChunk& whole, std::vector<WeightChunk>& pieces);

// Starts to read this node's part of the piece's rows, and their scales, into the page cache.
void prefetch(const WeightChunk& piece);

// One thread's memory for pieces.
class PieceReader {
 public:
  // Writes the piece's values, and their scales if they are wanted in FP8.
  void load(const Program& program, const WeightChunk& piece, WeightSink& sink);

 private:
  void read_unscaled(const WeightChunk& piece, DType wanted, void* values);
  void read_dequantised(const WeightChunk& piece, std::byte* values);
  StoredScales read_rounded(const WeightChunk& piece, std::byte* values);

  std::vector<std::byte> values_;
  std::vector<std::byte> stored_;
  std::vector<std::byte> codes_;
  std::vector<float> floats_;
};

}  // namespace lockstep
