#pragma once

#include "backend/cuda/warp.cuh"

namespace lockstep::cuda {

inline constexpr int kPanelCols = 64;

// A bfloat16 matrix of kRows rows in shared memory, kept as panels of 64 columns. Each panel has
// the swizzle that wgmma expects, which also spares ldmatrix any bank conflict.
template <int kRows>
struct Panels {
  static constexpr int kRowBytes = kPanelCols * sizeof(bf16);
  static constexpr int kPanelBytes = kRows * kRowBytes;

  uint32_t base;

  static constexpr int bytes(int cols) { return cols / kPanelCols * kPanelBytes; }

  // The part from this row, a multiple of 8, and this column, a multiple of 64, on.
  __device__ Panels from(int row, int col) const { return {base + row * kRowBytes + bytes(col)}; }

  // The whole block starts copying kCount rows that lie `stride` values apart. Those from
  // `valid_rows` on are not read and become zero.
  template <int kCols, int kThreads, int kCount = kRows>
  __device__ void fill(const bf16* source, int stride, int valid_rows) const {
    constexpr int kRowsAtOnce = kThreads / 8;
    static_assert(kCount % kRowsAtOnce == 0 && kCols % kPanelCols == 0);
    const int row = threadIdx.x / 8;
    const int col = threadIdx.x % 8 * 8;
    const uint32_t destination = at(row, col);
#pragma unroll
    for (int down = 0; down < kCount; down += kRowsAtOnce) {
      const bf16* line = source + (row + down) * stride + col;
#pragma unroll
      for (int across = 0; across < kCols; across += kPanelCols) {
        copy_async(destination + down * kRowBytes + bytes(across), line + across,
                   row + down < valid_rows);
      }
    }
  }

  // The 16 x 16 block at (row, col) as the left operand of mma_16x8x16.
  __device__ void load(uint32_t (&a)[4], int row, int col) const {
    load_matrices(a, block_row(row, col));
  }

  // low, high += a * B^T, for the upper and the lower half of the 16 x 16 block B at (row, col).
  __device__ void multiply_transposed(float (&low)[4], float (&high)[4], const uint32_t (&a)[4],
                                      int row, int col) const {
    uint32_t b[4];
    load_matrices(b, block_row(row, col));
    mma_16x8x16(low, a, b[0], b[2]);
    mma_16x8x16(high, a, b[1], b[3]);
  }

  // low, high += a * B, for the left and the right half of that block.
  __device__ void multiply(float (&low)[4], float (&high)[4], const uint32_t (&a)[4], int row,
                           int col) const {
    uint32_t b[4];
    load_matrices_transposed(b, block_row(row, col));
    mma_16x8x16(low, a, b[0], b[1]);
    mma_16x8x16(high, a, b[2], b[3]);
  }

 private:
  __device__ uint32_t at(uint32_t row, uint32_t col) const {
    return base + col / kPanelCols * kPanelBytes + row * kRowBytes + ((col / 8 ^ row) % 8) * 16;
  }

  __device__ uint32_t block_row(int row, int col) const {
    const uint32_t lane = threadIdx.x % kWarpSize;
    return at(lane % 16, col % kPanelCols + lane / 16 * 8) + row * kRowBytes + bytes(col);
  }
};

// Stores the first `valid_rows` of a warp's 16 rows of sums. Neighbouring lanes trade halves so
// that every store fills whole sectors.
template <int kBlocks>
__device__ void store_sums(const float (&sums)[kBlocks][4], bf16* out, int stride, int valid_rows) {
  const int lane = threadIdx.x % kWarpSize;
  const bool odd = lane % 2 != 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    bf16* line = out + row * stride + (odd ? 8 : 0) + (lane & 2) * 2;
#pragma unroll
    for (int block = 0; block < kBlocks; block += 2) {
      const uint32_t left = pack_bf16(sums[block][2 * half], sums[block][2 * half + 1]);
      const uint32_t right = pack_bf16(sums[block + 1][2 * half], sums[block + 1][2 * half + 1]);
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
      if (row < valid_rows) {
        *reinterpret_cast<uint2*>(line + 8 * block) = {odd ? traded : left, odd ? right : traded};
      }
    }
  }
}

}  // namespace lockstep::cuda
