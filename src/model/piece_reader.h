#pragma once

#include <cstddef>
#include <vector>

#include "model/block_scales.h"
#include "model/four_bit_reader.h"
#include "model/weight_chunk.h"

namespace lockstep {

// One thread's memory for reading pieces in the types and formats of their buffers.
class PieceReader {
 public:
  // Writes the piece's values, and their scales if the buffer has any.
  void load(const Program& program, const WeightChunk& piece, WeightSink& sink);

 private:
  StoredScales read_fp8_scales(const WeightChunk& piece);
  void read_dequantised(const WeightChunk& piece, std::byte* values);
  StoredScales read_rounded(const WeightChunk& piece, std::byte* values);

  FourBitReader four_bit_;
  std::vector<std::byte> values_;
  std::vector<std::byte> stored_;
  std::vector<std::byte> codes_;
  std::vector<float> floats_;
};

}  // namespace lockstep
