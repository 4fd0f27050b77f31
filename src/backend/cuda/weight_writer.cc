#include "backend/cuda/weight_writer.h"

#include <algorithm>

#include "backend/cuda/gemm/four_bit/arrange.h"
#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/utility.h"
#include "base/range.h"

namespace lockstep::cuda {
namespace {

Block part_of(const Block& block, Range rows) {
  return {block.buffer, block.first_row + rows.begin, rows.size(), block.cols};
}

}  // namespace

WeightWriter::WeightWriter(const Program& program, cudaStream_t stream,
                           std::span<std::byte> staging)
    : program_(program),
      stream_(stream),
      row_peaks_(program),
      group_bytes_(program.buffers.size()),
      staging_(staging) {
  for (const Buffer& buffer : program.buffers) {
    if (!buffer.format.is_four_bit() || band_shift_of(buffer.capacity) == 0) continue;
    group_bytes_[buffer.scales.value] = buffer.format.scale_type == ScaleType::kE8M0 ? 1 : 2;
    if (buffer.zero_points.valid()) group_bytes_[buffer.zero_points.value] = 1;
  }
}

bool WeightWriter::is_arranged(BufferId id) const {
  return program_[id].format.is_four_bit() || group_bytes_[id.value] > 0;
}

void WeightWriter::arrange(cudaStream_t stream, const std::byte* from, int64_t stride,
                           const Block& block, std::byte* start) const {
  const Buffer& buffer = program_[block.buffer];
  if (buffer.format.is_four_bit())
    return arrange_codes(stream, {from, stride}, start, buffer, block);
  arrange_groups(stream, {from, stride}, start, buffer, block, group_bytes_[block.buffer.value]);
  row_peaks_.update(stream, block.buffer, start, {block.first_row, block.first_row + block.rows});
}

void WeightWriter::write(const Block& block, std::byte* start, const void* data) {
  const Buffer& buffer = program_[block.buffer];
  const int64_t width = buffer.bytes_of(block.cols);
  if (!is_arranged(block.buffer)) {
    return uploader_.copy(data, start + block.first_row * buffer.row_bytes(), block.rows, width,
                          buffer.row_bytes());
  }
  uploader_.feed(data, block.rows, width,
                 [&](cudaStream_t stream, const std::byte* pinned, Range rows) {
                   arrange(stream, pinned, width, part_of(block, rows), start);
                 });
}

void WeightWriter::fill_random(const Block& block, std::byte* start, const RandomValues& values) {
  if (block.rows == 0) return;
  const Buffer& buffer = program_[block.buffer];
  if (!is_arranged(block.buffer)) {
    return fill_block(stream_, start + block.first_row * buffer.row_bytes(), buffer, block, values);
  }
  const std::lock_guard lock(staging_mutex_);
  const int64_t most_rows = std::ssize(staging_) / buffer.row_bytes();
  for (int64_t first = 0; first < block.rows; first += most_rows) {
    const Block part = part_of(block, {first, std::min(first + most_rows, block.rows)});
    RandomValues own = values;
    own.first += first * values.stride;
    fill_block(stream_, staging_.data(), buffer, part, own);
    arrange(stream_, staging_.data(), buffer.row_bytes(), part, start);
  }
}

void WeightWriter::finish(std::span<void* const> starts) {
  for (BufferId id{0}; id.value < std::ssize(starts); ++id.value) {
    row_peaks_.update(stream_, id, static_cast<const std::byte*>(starts[id.value]),
                      {0, program_[id].capacity});
  }
  uploader_.release();
}

}  // namespace lockstep::cuda
