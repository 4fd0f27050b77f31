#include "model/four_bit_reader.h"

#include <array>
#include <cmath>
#include <cstring>

#include "model/block_scales.h"

namespace lockstep {
namespace {

using Words = std::array<uint32_t, kCodesPerWord>;

// Where in its word AWQ puts each of eight consecutive rows.
constexpr std::array<int, kCodesPerWord> kAwqPlaces = {0, 4, 1, 5, 2, 6, 3, 7};

uint8_t code_at(uint32_t word, int64_t place) {
  return word >> (4 * place) & 15;
}

// Code j of word i becomes code i of word j, by swapping ever smaller squares.
void transpose_codes(Words& words) {
  uint32_t mask = 0x0000ffff;
  for (int apart = 4; apart > 0; apart /= 2, mask ^= mask << (4 * apart)) {
    for (int i = 0; i < kCodesPerWord; ++i) {
      if ((i & apart) != 0) continue;
      const uint32_t differing = (words[i] >> (4 * apart) ^ words[i + apart]) & mask;
      words[i] ^= differing << (4 * apart);
      words[i + apart] ^= differing;
    }
  }
}

Range groups_of(const WeightChunk& piece) {
  return blocks_over(piece.cols, piece.source.format.block_cols);
}

// How many of the first group's columns come before the piece.
int64_t leading_cols(const WeightChunk& piece) {
  return piece.cols.begin % piece.source.format.block_cols;
}

int64_t grouped_cols(const WeightChunk& piece) {
  return groups_of(piece).size() * piece.source.format.block_cols;
}

}  // namespace

void FourBitReader::read_codes(const WeightChunk& piece) {
  const TensorRectangle stored = values_of(piece);
  const int64_t row_words = grouped_cols(piece) / kCodesPerWord;
  codes_.resize(piece.rows.size() * row_words);
  if (!piece.source.is_awq) return stored.read(stored.dtype(), codes_.data(), scratch_);

  stored_words_.resize(stored.size());
  stored.read(DType::kI32, stored_words_.data(), scratch_);
  const int64_t stride = stored.cols.size();
  for (int64_t word = 0; word < row_words; ++word) {
    for (int64_t run = 0; run < stride; ++run) {
      Words square;
      for (int i = 0; i < kCodesPerWord; ++i) {
        square[i] = stored_words_[(word * kCodesPerWord + i) * stride + run];
      }
      transpose_codes(square);
      for (int i = 0; i < kCodesPerWord; ++i) {
        const int64_t row = (stored.cols.begin + run) * kCodesPerWord + i;
        if (!piece.rows.contains(row)) continue;
        codes_[(row - piece.rows.begin) * row_words + word] = square[kAwqPlaces[i]];
      }
    }
  }
}

void FourBitReader::read_scales(const WeightChunk& piece, DType wanted) {
  const TensorRectangle stored = stored_scales_of(piece);
  const int64_t size = size_of(wanted);
  std::byte* scales = reserve(scales_, stored.size() * size);
  if (!piece.source.is_awq) return stored.read(wanted, scales, scratch_);

  std::byte* transposed = reserve(staged_, stored.size() * size);
  stored.read(wanted, transposed, scratch_);
  const int64_t rows = piece.rows.size();
  const int64_t groups = groups_of(piece).size();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      std::memcpy(scales + (row * groups + group) * size, transposed + (group * rows + row) * size,
                  size);
    }
  }
}

// Both formats pack them along the rows.
void FourBitReader::read_zero_points(const WeightChunk& piece) {
  const TensorRectangle stored = stored_zero_points_of(piece);
  stored_words_.resize(stored.size());
  stored.read(DType::kI32, stored_words_.data(), scratch_);
  const int64_t stride = stored.cols.size();
  const int64_t groups = groups_of(piece).size();
  zero_points_.clear();
  for (int64_t row = piece.rows.begin; row < piece.rows.end; ++row) {
    const int64_t run = row / kCodesPerWord - piece.rows.begin / kCodesPerWord;
    const int64_t place = row % kCodesPerWord;
    for (int64_t group = 0; group < groups; ++group) {
      zero_points_.push_back(piece.source.is_awq
                                 ? code_at(stored_words_[group * stride + run], kAwqPlaces[place])
                                 : code_at(stored_words_[run * stride + group], place));
    }
  }
}

float FourBitReader::read_scalar(const WeightChunk& piece, OpenTensor tensor) {
  if (tensor.tensor == nullptr) return 1;
  float scale = 0;
  TensorRectangle{tensor, {0, 1}, {0, 1}}.read(DType::kF32, &scale, scratch_);
  return piece.source.tensor_scale_divides ? 1 / scale : scale;
}

// A shard that begins inside a stored group has smaller groups, which repeat its scale.
void FourBitReader::write(const WeightChunk& piece, const void* entries, int64_t size,
                          int64_t from_cols, int64_t to_cols, const Block& block,
                          WeightSink& sink) {
  if (from_cols == to_cols && grouped_cols(piece) == piece.cols.size()) {
    return sink.write(block, entries);
  }
  const int64_t from_stride = grouped_cols(piece) / from_cols;
  const int64_t count = ceil_div(piece.cols.size(), to_cols);
  std::byte* picked = reserve(staged_, block.rows * count * size);
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t from = row * from_stride + (leading_cols(piece) + i * to_cols) / from_cols;
      std::memcpy(picked + (row * count + i) * size,
                  static_cast<const std::byte*>(entries) + from * size, size);
    }
  }
  sink.write(block, picked);
}

void FourBitReader::load(const Program& program, const WeightChunk& piece, WeightSink& sink) {
  const WeightFormat& held = program[piece.to.buffer].format;
  const int64_t group = piece.source.format.block_cols;
  read_codes(piece);
  write(piece, codes_.data(), sizeof(uint32_t), kCodesPerWord, kCodesPerWord, piece.to, sink);
  const DType scale_dtype = dtype_of(held.scale_type);
  read_scales(piece, scale_dtype);
  write(piece, scales_.data(), size_of(scale_dtype), group, held.block_cols,
        scales_of(program, piece.to), sink);
  if (held.has_zero_points) {
    read_zero_points(piece);
    write(piece, zero_points_.data(), 1, group, held.block_cols, zero_points_of(program, piece.to),
          sink);
  }
  if (held.tensor_scale_rows > 0) {
    // An expert that calibration never reached has no usable scale for its input.
    const float input_scale =
        held.has_fp4_inputs() ? read_scalar(piece, piece.source.input_scale) : 1;
    write_tensor_scales(program, piece.to, read_scalar(piece, piece.source.tensor_scale),
                        input_scale > 0 && std::isnormal(input_scale) ? input_scale : 1, sink);
  }
}

void FourBitReader::dequantise(const WeightChunk& piece, float* values) {
  const WeightFormat& format = piece.source.format;
  const int64_t groups = groups_of(piece).size();
  read_codes(piece);
  read_scales(piece, DType::kF32);
  zero_points_.assign(piece.rows.size() * groups, kInt4Middle);
  if (format.has_zero_points) read_zero_points(piece);
  const float tensor_scale = read_scalar(piece, piece.source.tensor_scale);

  std::vector<float> row_values(grouped_cols(piece));
  for (int64_t row = 0; row < piece.rows.size(); ++row) {
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t at = row * groups + group;
      float scale = 0;
      std::memcpy(&scale, &scales_[at * sizeof(float)], sizeof(float));
      scale = scale_value(format.scale_type, scale) * tensor_scale;
      for (int64_t i = 0; i < format.block_cols; ++i) {
        const uint8_t code =
            code_at(codes_[(at * format.block_cols + i) / kCodesPerWord], i % kCodesPerWord);
        const float element = format.element == Element::kE2M1
                                  ? kE2M1Values[code]
                                  : static_cast<float>(code - zero_points_[at]);
        row_values[group * format.block_cols + i] = element * scale;
      }
    }
    values = std::copy_n(&row_values[leading_cols(piece)], piece.cols.size(), values);
  }
}

}  // namespace lockstep
