#include "backend/cuda/gemm/four_bit/arrange.h"

#include "backend/cuda/gemm/four_bit/codes.cuh"

// Reorders four-bit weights while they load: codes with a thread for each run, and scales
// with a thread for each byte.
namespace lockstep::cuda {
namespace {

using namespace four_bit;

constexpr int kThreads = 256;

// A block may end within a run, whose other codes are then zero.
template <class Codes>
__global__ __launch_bounds__(kThreads) void arrange_kernel(PlainRows from, uint4* start,
                                                           Block block, int row_runs,
                                                           int band_shift) {
  const int64_t runs = ceil_div(block.cols, kRunCols);
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= block.rows * runs) return;
  const int64_t row = index / runs;
  const int run = static_cast<int>(index % runs);
  const auto* words =
      reinterpret_cast<const uint32_t*>(from.first + row * from.stride) + run * kRunWords;
  uint32_t written[kRunWords];
#pragma unroll
  for (int word = 0; word < kRunWords; ++word) {
    written[word] = run * kRunCols + word * kCodesPerWord < block.cols ? words[word] : 0;
  }
  uint32_t arranged[kRunWords] = {};
#pragma unroll
  for (int col = 0; col < kRunCols; ++col) {
    const uint32_t code = written[col / kCodesPerWord] >> 4 * (col % kCodesPerWord);
#pragma unroll
    for (int bit = 0; bit < 4; ++bit) {
      arranged[col % 8 / 2] |= (code >> bit & 1) << Codes::place(col / 8, col % 2, bit);
    }
  }
  start[place_of_run(block.first_row + row, run, row_runs, band_shift)] = {
      arranged[0], arranged[1], arranged[2], arranged[3]};
}

__global__ __launch_bounds__(kThreads) void band_kernel(PlainRows from, std::byte* start,
                                                        Block block, int width, int row_bytes,
                                                        int group_bytes) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= block.rows * width) return;
  const int64_t row = index / width;
  const int byte = static_cast<int>(index % width);
  const int64_t place = banded_place(block.first_row + row, byte / group_bytes,
                                     row_bytes / group_bytes, band_shift_of(kBandRows));
  start[place * group_bytes + byte % group_bytes] = from.first[row * from.stride + byte];
}

}  // namespace

void arrange_codes(cudaStream_t stream, PlainRows from, std::byte* start, const Buffer& buffer,
                   const Block& block) {
  const int64_t blocks = ceil_div(block.rows * ceil_div(block.cols, kRunCols), kThreads);
  if (blocks == 0) return;
  auto* kernel = visit_codes(four_bit_format_of(buffer.format),
                             []<class Codes>(Codes /*format*/) { return &arrange_kernel<Codes>; });
  kernel<<<blocks, kThreads, 0, stream>>>(from, reinterpret_cast<uint4*>(start), block,
                                          static_cast<int>(buffer.cols / kRunCols),
                                          band_shift_of(buffer.capacity));
  check(cudaGetLastError(), "cannot reorder four-bit weights");
}

void arrange_groups(cudaStream_t stream, PlainRows from, std::byte* start, const Buffer& buffer,
                    const Block& block, int group_bytes) {
  const auto width = static_cast<int>(buffer.bytes_of(block.cols));
  const int64_t blocks = ceil_div(block.rows * width, kThreads);
  if (blocks == 0) return;
  band_kernel<<<blocks, kThreads, 0, stream>>>(from, start, block, width,
                                               static_cast<int>(buffer.row_bytes()), group_bytes);
  check(cudaGetLastError(), "cannot reorder the scales of four-bit weights");
}

}  // namespace lockstep::cuda
