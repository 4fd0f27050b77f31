#include "model/piece_reader.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

// Small enough to stay in a core's cache between the read and the sink's copy.
constexpr int64_t kPieceBytes = 2 << 20;

StoredScales read_scales(const WeightChunk& piece) {
  const StoredTensor& tensor = *piece.scales.tensor;
  const int64_t stride = tensor.shape.back();
  const int64_t first = piece.first_row / kScaleBlock * stride;
  const int64_t count = ceil_div(piece.first_row + piece.to.rows, kScaleBlock) * stride - first;
  const int64_t size = size_of(*tensor.dtype);
  std::vector<std::byte> stored(count * size);
  piece.scales.file->read(tensor.offset + first * size, count * size, stored.data());
  StoredScales scales{piece.first_row, piece.first_col, stride, std::vector<float>(count)};
  convert(stored.data(), *tensor.dtype, scales.values.data(), DType::kF32, count);
  return scales;
}

void write_scales(const Program& program, const WeightChunk& piece, const StoredScales& stored,
                  WeightSink& sink) {
  const Buffer& weight = program[piece.to.buffer];
  const Block block = scales_of(program, piece.to);
  std::vector<float> scales;
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t col = 0; col < block.cols; ++col) {
      scales.push_back(stored.at(row * weight.block_rows, col * weight.block_cols));
    }
  }
  sink.write(block, scales.data());
}

std::byte* reserve(std::vector<std::byte>& memory, int64_t bytes) {
  if (std::ssize(memory) < bytes) memory.resize(bytes);
  return memory.data();
}

// Maps all the piece's rows: reading would take a system call for each, or copy the other ranks'
// columns too.
void pick_columns(const WeightChunk& piece, DType wanted, std::byte* values) {
  const WeightFile& file = *piece.values.file;
  const int64_t lead = piece.offset() % sysconf(_SC_PAGESIZE);
  const int64_t span = (piece.to.rows - 1) * piece.stride() + piece.row_bytes();
  file.require_size(piece.offset() + span);
  void* mapping = mmap(nullptr, lead + span, PROT_READ, MAP_SHARED | MAP_POPULATE, file.fd(),
                       piece.offset() - lead);
  if (mapping == MAP_FAILED) fail_errno("cannot map " + file.path());
  for (int64_t row = 0; row < piece.to.rows; ++row) {
    convert(static_cast<const std::byte*>(mapping) + lead + row * piece.stride(), piece.stored(),
            values + row * piece.to.cols * size_of(wanted), wanted, piece.to.cols);
  }
  munmap(mapping, lead + span);
}

// The blocks of its tensor that a piece touches.
WeightChunk whole_blocks_of(const WeightChunk& piece) {
  const auto widen = [](int64_t& first, int64_t& count, int64_t total) {
    const int64_t end = std::min(round_up(first + count, kScaleBlock), total);
    first -= first % kScaleBlock;
    count = end - first;
  };
  WeightChunk blocks = piece;
  widen(blocks.first_row, blocks.to.rows, piece.values.tensor->bytes / piece.stride());
  widen(blocks.first_col, blocks.to.cols, piece.values.tensor->shape.back());
  return blocks;
}

}  // namespace

void cut_into_pieces(const WeightChunk& whole, std::vector<WeightChunk>& pieces) {
  // No two pieces may share a block of scales.
  const bool scaled = whole.scales.tensor != nullptr || whole.wanted == DType::kF8E4M3;
  const int64_t step = round_up(ceil_div(kPieceBytes, whole.stride()), scaled ? kScaleBlock : 1);
  for (int64_t row = 0; row < whole.to.rows; row += step) {
    WeightChunk& piece = pieces.emplace_back(whole);
    piece.first_row += row;
    piece.to.first_row += row;
    piece.to.rows = std::min(step, whole.to.rows - row);
  }
}

void prefetch(const WeightChunk& piece) {
  const int64_t size = size_of(piece.stored());
  const int64_t first = piece.offset() - (piece.first_col - piece.node_cols.begin) * size;
  const int64_t width = piece.node_cols.size() * size;
  if (piece.skips_blocks()) {
    for (int64_t row = 0; row < piece.to.rows; ++row) {
      piece.values.file->prefetch(first + row * piece.stride(), width);
    }
  } else {
    piece.values.file->prefetch(first, (piece.to.rows - 1) * piece.stride() + width);
  }
  if (const StoredTensor* scales = piece.scales.tensor) {
    piece.scales.file->prefetch(scales->offset, scales->bytes);
  }
}

void PieceReader::load(const Program& program, const WeightChunk& piece, WeightSink& sink) {
  std::byte* values = reserve(values_, piece.to.rows * piece.to.cols * size_of(piece.wanted));
  const bool from_fp8 = piece.scales.tensor != nullptr;
  const bool to_fp8 = piece.wanted == DType::kF8E4M3;
  StoredScales scales;
  if (from_fp8 == to_fp8) {
    read_unscaled(piece, piece.wanted, values);
    if (to_fp8) scales = read_scales(piece);
  } else if (to_fp8) {
    scales = read_rounded(piece, values);
  } else {
    read_dequantised(piece, values);
  }
  sink.write(piece.to, values);
  if (to_fp8) write_scales(program, piece, scales, sink);
}

void PieceReader::read_unscaled(const WeightChunk& piece, DType wanted, void* values) {
  const int64_t count = piece.to.rows * piece.to.cols;
  const int64_t bytes = count * size_of(piece.stored());
  const bool whole_rows = piece.row_bytes() == piece.stride();
  if (!whole_rows && !piece.skips_blocks()) {
    return pick_columns(piece, wanted, static_cast<std::byte*>(values));
  }
  const bool converts = piece.stored() != wanted;
  std::byte* stored = converts ? reserve(stored_, bytes) : static_cast<std::byte*>(values);
  const int64_t reads = whole_rows ? 1 : piece.to.rows;
  for (int64_t i = 0; i < reads; ++i) {
    piece.values.file->read(piece.offset() + i * piece.stride(), bytes / reads,
                            stored + i * piece.row_bytes());
  }
  if (converts) convert(stored, piece.stored(), values, wanted, count);
}

void PieceReader::read_dequantised(const WeightChunk& piece, std::byte* values) {
  floats_.resize(piece.to.rows * piece.to.cols);
  read_unscaled(piece, DType::kF32, floats_.data());
  const StoredScales scales = read_scales(piece);
  for (int64_t row = 0; row < piece.to.rows; ++row) {
    float* products = &floats_[row * piece.to.cols];
    for (int64_t col = 0; col < piece.to.cols; ++col) products[col] *= scales.at(row, col);
  }
  convert(floats_.data(), DType::kF32, values, piece.wanted, std::ssize(floats_));
}

// The blocks are those of the whole tensor, so every layout gets the same weights.
StoredScales PieceReader::read_rounded(const WeightChunk& piece, std::byte* values) {
  const WeightChunk blocks = whole_blocks_of(piece);
  const int64_t rows = blocks.to.rows;
  const int64_t cols = blocks.to.cols;
  const DType dtype = piece.stored();
  std::byte* unrounded = reserve(stored_, rows * cols * size_of(dtype));
  read_unscaled(blocks, dtype, unrounded);
  std::byte* codes = reserve(codes_, rows * cols);

  StoredScales scales{piece.first_row, piece.first_col,
                      ceil_div(blocks.first_col + cols, kScaleBlock)};
  for (int64_t row = 0; row < rows; row += kScaleBlock) {
    // The blocks left of the piece have places too.
    scales.values.resize(scales.values.size() + blocks.first_col / kScaleBlock);
    round_blocks(unrounded + row * cols * size_of(dtype), dtype,
                 std::min<int64_t>(kScaleBlock, rows - row), cols, codes + row * cols,
                 scales.values);
  }
  codes += piece.first_row % kScaleBlock * cols + piece.first_col % kScaleBlock;
  for (int64_t row = 0; row < piece.to.rows; ++row) {
    std::copy_n(codes + row * cols, piece.to.cols, values + row * piece.to.cols);
  }
  return scales;
}

}  // namespace lockstep
