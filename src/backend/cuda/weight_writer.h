#pragma once

#include <mutex>
#include <span>

#include "backend/cuda/gemm/four_bit/row_peaks.h"
#include "backend/cuda/uploader.h"
#include "program/program.h"
#include "program/weight_sink.h"

namespace lockstep::cuda {

// Puts blocks of a Program's buffers on the current device, in the order that its kernels read.
// That is row after row, except for four-bit codes and their scales (GroupScales, codes.cuh).
// Several threads may call it at once. `start` is the address of the block's buffer.
class WeightWriter {
 public:
  // Random values of those pass through `staging`, which no step may use meanwhile.
  WeightWriter(const Program& program, cudaStream_t stream, std::span<std::byte> staging);

  // The block is there on return.
  void write(const Block& block, std::byte* start, const void* data);
  void fill_random(const Block& block, std::byte* start, const RandomValues& values);
  // `starts` has the address of each buffer. It also covers weights that were there beforehand.
  void finish(std::span<void* const> starts);

  std::span<uint8_t* const> row_peaks() const { return row_peaks_.addresses(); }

 private:
  bool is_arranged(BufferId id) const;
  // The rows at `from` are `stride` bytes apart.
  void arrange(cudaStream_t stream, const std::byte* from, int64_t stride, const Block& block,
               std::byte* start) const;

  const Program& program_;
  cudaStream_t stream_;
  Uploader uploader_;
  four_bit::RowPeaks row_peaks_;
  std::vector<int32_t> group_bytes_;  // By buffer: of a value in its bands, or 0 if it has none.
  std::mutex staging_mutex_;
  std::span<std::byte> staging_;
};

}  // namespace lockstep::cuda
