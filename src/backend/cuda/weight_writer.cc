#include "backend/cuda/weight_writer.h"

#include <algorithm>

#include "backend/cuda/gemm/four_bit/arrange.h"
#include "backend/cuda/gemm/grouped.h"
#include "backend/cuda/utility.h"
#include "base/range.h"

namespace lockstep::cuda {

WeightWriter::WeightWriter(const Program& program, cudaStream_t stream,
                           std::span<std::byte> staging)
    : program_(program), stream_(stream), group_bytes_(program.buffers.size()), staging_(staging) {
  for (const Buffer& buffer : program.buffers) {
    if (!buffer.format.is_four_bit() || band_shift_of(buffer.capacity) == 0) continue;
    group_bytes_[buffer.scales.value] = buffer.format.scale_type == ScaleType::kE8M0 ? 1 : 2;
    if (buffer.zero_points.valid()) group_bytes_[buffer.zero_points.value] = 1;
  }
}

template <class Stage>
void WeightWriter::write_in_bands(const Block& block, std::byte* start, Stage stage) {
  const Buffer& buffer = program_[block.buffer];
  const std::lock_guard lock(staging_mutex_);
  const int64_t most_rows = std::ssize(staging_) / buffer.row_bytes();
  for (int64_t first = 0; first < block.rows; first += most_rows) {
    const Range rows{first, std::min(first + most_rows, block.rows)};
    const Block part{block.buffer, block.first_row + rows.begin, rows.size(), block.cols};
    stage(rows, part);
    arrange_groups(stream_, staging_.data(), start, buffer, part, group_bytes_[block.buffer.value]);
    synchronise();
  }
}

void WeightWriter::write(const Block& block, std::byte* start, const void* data) {
  const Buffer& buffer = program_[block.buffer];
  const int64_t width = buffer.bytes_of(block.cols);
  if (group_bytes_[block.buffer.value] > 0) {
    return write_in_bands(block, start, [&](Range rows, const Block& /*part*/) {
      uploader_.copy(static_cast<const std::byte*>(data) + rows.begin * width, staging_.data(),
                     rows.size(), width, buffer.row_bytes());
    });
  }
  std::byte* first = start + block.first_row * buffer.row_bytes();
  uploader_.copy(data, first, block.rows, width, buffer.row_bytes());
  if (!buffer.format.is_four_bit()) return;
  arrange_codes(stream_, first, buffer, block);
  synchronise();
}

void WeightWriter::fill_random(const Block& block, std::byte* start, const RandomValues& values) {
  if (block.rows == 0) return;
  const Buffer& buffer = program_[block.buffer];
  if (group_bytes_[block.buffer.value] > 0) {
    return write_in_bands(block, start, [&](Range rows, const Block& part) {
      RandomValues own = values;
      own.first += rows.begin * values.stride;
      fill_block(stream_, staging_.data(), buffer, part, own);
    });
  }
  std::byte* first = start + block.first_row * buffer.row_bytes();
  fill_block(stream_, first, buffer, block, values);
  if (buffer.format.is_four_bit()) arrange_codes(stream_, first, buffer, block);
}

void WeightWriter::synchronise() const {
  check(cudaStreamSynchronize(stream_), "the GPU failed");
}

}  // namespace lockstep::cuda
