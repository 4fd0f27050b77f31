#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "model/weight_chunk.h"
#include "program/program.h"

namespace lockstep {

// One thread's memory for pieces of four-bit weights. It brings every published packing into the
// order of WeightFormat.
class FourBitReader {
 public:
  // Into a four-bit buffer, with its companions.
  void load(const Program& program, const WeightChunk& piece, WeightSink& sink);
  // Writes float32 [rows, cols].
  void dequantise(const WeightChunk& piece, float* values);

 private:
  // These fill their members for the whole groups that the piece touches.
  void read_codes(const WeightChunk& piece);
  void read_scales(const WeightChunk& piece, DType wanted);
  void read_zero_points(const WeightChunk& piece);

  // A scale of the whole tensor or of its input, as a factor. 1 if there is none.
  float read_scalar(const WeightChunk& piece, OpenTensor tensor);

  // Writes `block` from entries of `size` bytes, each for `from_cols` columns of those groups. The
  // block's own entries are for `to_cols` each.
  void write(const WeightChunk& piece, const void* entries, int64_t size, int64_t from_cols,
             int64_t to_cols, const Block& block, WeightSink& sink);

  std::vector<uint32_t> codes_;
  std::vector<std::byte> scales_;
  std::vector<uint8_t> zero_points_;
  std::vector<uint32_t> stored_words_;
  std::vector<std::byte> staged_;
  std::vector<std::byte> scratch_;
};

}  // namespace lockstep
