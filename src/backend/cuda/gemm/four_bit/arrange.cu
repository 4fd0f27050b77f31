#include "backend/cuda/gemm/four_bit/arrange.h"

#include "backend/cuda/gemm/four_bit/codes.cuh"

// Reorders four-bit weights while they load: codes in place, with a thread for each run, and scales
// with a thread for each byte.
namespace lockstep::cuda {
namespace {

using namespace four_bit;

constexpr int kThreads = 256;

// A block may end within a run, whose other codes are then zero.
template <class Codes>
__global__ __launch_bounds__(kThreads) void arrange_kernel(uint4* first, int64_t stride,
                                                           int64_t rows, int64_t cols) {
  const int64_t runs = ceil_div(cols, kRunCols);
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= rows * runs) return;
  uint4& run = first[index / runs * stride + index % runs];
  const uint32_t written[] = {run.x, run.y, run.z, run.w};
  uint32_t arranged[kRunWords] = {};
#pragma unroll
  for (int col = 0; col < kRunCols; ++col) {
    if (index % runs * kRunCols + col >= cols) break;
    const uint32_t code = written[col / kCodesPerWord] >> 4 * (col % kCodesPerWord);
#pragma unroll
    for (int bit = 0; bit < 4; ++bit) {
      arranged[col % 8 / 2] |= (code >> bit & 1) << Codes::place(col / 8, col % 2, bit);
    }
  }
  run = {arranged[0], arranged[1], arranged[2], arranged[3]};
}

__global__ __launch_bounds__(kThreads) void band_kernel(const std::byte* from, std::byte* start,
                                                        Block block, int width, int row_bytes,
                                                        int group_bytes) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= block.rows * width) return;
  const int64_t row = index / width;
  const int byte = static_cast<int>(index % width);
  const int64_t place = banded_place(block.first_row + row, byte / group_bytes,
                                     row_bytes / group_bytes, band_shift_of(kBandRows));
  start[place * group_bytes + byte % group_bytes] = from[row * row_bytes + byte];
}

}  // namespace

void arrange_codes(cudaStream_t stream, void* first, const Buffer& buffer, const Block& block) {
  const int64_t blocks = ceil_div(block.rows * ceil_div(block.cols, kRunCols), kThreads);
  if (blocks == 0) return;
  auto* kernel =
      buffer.format.element == Element::kInt4 ? arrange_kernel<Int4> : arrange_kernel<E2m1>;
  kernel<<<blocks, kThreads, 0, stream>>>(static_cast<uint4*>(first), buffer.cols / kRunCols,
                                          block.rows, block.cols);
  check(cudaGetLastError(), "cannot reorder four-bit weights");
}

void arrange_groups(cudaStream_t stream, const std::byte* from, std::byte* start,
                    const Buffer& buffer, const Block& block, int group_bytes) {
  const auto width = static_cast<int>(buffer.bytes_of(block.cols));
  const int64_t blocks = ceil_div(block.rows * width, kThreads);
  if (blocks == 0) return;
  band_kernel<<<blocks, kThreads, 0, stream>>>(from, start, block, width,
                                               static_cast<int>(buffer.row_bytes()), group_bytes);
  check(cudaGetLastError(), "cannot reorder the scales of four-bit weights");
}

}  // namespace lockstep::cuda
