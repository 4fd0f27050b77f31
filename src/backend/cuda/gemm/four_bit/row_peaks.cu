#include "backend/cuda/gemm/four_bit/row_peaks.h"

#include "backend/cuda/gemm/grouped.h"
#include "program/memory.h"

namespace lockstep::cuda::four_bit {
namespace {

constexpr int kThreads = 256;

// A thread has a row.
__global__ __launch_bounds__(kThreads) void find_peaks(const uint8_t* scales, int groups,
                                                       Range rows, uint8_t* peaks) {
  const int64_t row = rows.begin + int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= rows.end) return;
  uint8_t peak = 0;
  for (int group = 0; group < groups; ++group) {
    peak = max(peak, scales[banded_place(row, group, groups, band_shift_of(kBandRows))]);
  }
  peaks[row] = peak;
}

}  // namespace

RowPeaks::RowPeaks(const Program& program) : program_(program), addresses_(program.buffers.size()) {
  const int64_t bytes = row_peak_bytes(program);
  if (bytes == 0) return;
  memory_ = allocate_device(bytes, "the largest scales of four-bit weights");
  auto* next = reinterpret_cast<uint8_t*>(memory_.get());
  for (const Buffer& weight : program.buffers) {
    if (!has_row_peaks(weight)) continue;
    addresses_[weight.scales.value] = next;
    next += weight.capacity;
  }
}

void RowPeaks::update(cudaStream_t stream, BufferId id, const std::byte* start, Range rows) const {
  if (addresses_[id.value] == nullptr || rows.empty()) return;
  find_peaks<<<ceil_div(rows.size(), kThreads), kThreads, 0, stream>>>(
      reinterpret_cast<const uint8_t*>(start), static_cast<int>(program_[id].cols), rows,
      addresses_[id.value]);
  check(cudaGetLastError(), "cannot find the largest scales of four-bit weights");
}

}  // namespace lockstep::cuda::four_bit
