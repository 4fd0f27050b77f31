#pragma once

#include "backend/cuda/attention/panels.cuh"

namespace lockstep::cuda {

// What a lane multiplies its FP8 values of a 16 x 16 block by: a pair of scales from pack_as() for
// the block's upper eight rows, and one for the lower. A bfloat16 tile ignores them.
struct LaneScales {
  uint32_t upper = 0;
  uint32_t lower = 0;
};

// kRows cached tokens in shared memory, in the plane's own type, for warps that multiply with them
// one by one in the type Operand. Besides the products of Panels, it says what form queries and
// sums take.
template <int kRows, class Value, class Operand>
struct CachedTile;

template <int kRows>
struct CachedTile<kRows, bf16, bf16> : Panels<kRows> {
  static __device__ void load_queries(uint32_t (&a)[4], Panels<16> queries, int col) {
    queries.load(a, 0, col);
  }

  static __device__ LaneScales key_scales(uint32_t /*scales*/) { return {}; }
  static __device__ LaneScales value_scales(uint32_t /*scales*/) { return {}; }

  __device__ void score(float (&low)[4], float (&high)[4], const uint32_t (&a)[4], int row, int col,
                        LaneScales /*scales*/) const {
    this->multiply_transposed(low, high, a, row, col);
  }

  __device__ void add(float (&low)[4], float (&high)[4], const uint32_t (&a)[4], int row, int col,
                      LaneScales /*scales*/) const {
    this->multiply(low, high, a, row, col);
  }

  template <int kBlocks>
  static __device__ void store(const float (&sums)[kBlocks][4], bf16* out, int stride, int rows) {
    store_sums(sums, out, stride, rows);
  }
};

// A lane gets four neighbouring columns of every 16, so queries and sums are in that order too.
template <int kRows, class Operand>
struct CachedTile<kRows, fp8, Operand> {
  static constexpr int kPanelBytes = kRows * kPanelCols;

  uint32_t base;

  static constexpr int bytes(int cols) { return cols / kPanelCols * kPanelBytes; }

  __device__ CachedTile from(int row, int col) const {
    return {base + row * kPanelCols + bytes(col)};
  }

  // Two rows span all the banks, so the swizzle changes with every second one.
  template <class Value = fp8>
  __device__ uint32_t landing(uint32_t row, uint32_t col) const {
    return base + col / kPanelCols * kPanelBytes + row * kPanelCols + (col / 16 ^ row / 2) % 4 * 16;
  }

  static __device__ void load_queries(uint32_t (&a)[4], Panels<16> queries, int col) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = col + lane() % 4 * 4 + i / 2 * 2;
      asm volatile("ld.shared.u32 %0, [%1];"
                   : "=r"(a[i])
                   : "r"(queries.at(lane() / 4 + i % 2 * 8, own) + own % 8 * 2)
                   : "memory");
    }
    convert_operand<Operand>(a);
  }

  // Both take the shared address of 16 consecutive tokens' scales. In score() a lane holds one
  // token of each eight, and in add() two.
  static __device__ LaneScales key_scales(uint32_t scales) {
    return scales_of(scales, lane() / 4, lane() / 4);
  }
  static __device__ LaneScales value_scales(uint32_t scales) {
    return scales_of(scales, lane() % 4 * 2, lane() % 4 * 2 + 1);
  }

  // As Panels::multiply_transposed().
  __device__ void score(float (&low)[4], float (&high)[4], const uint32_t (&a)[4], int row, int col,
                        LaneScales scales) const {
    uint32_t upper;
    uint32_t lower;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(upper), "=r"(lower)
                 : "r"(block_row(row, col))
                 : "memory");
    mma(low, a, upper, {scales.upper, scales.upper});
    mma(high, a, lower, {scales.lower, scales.lower});
  }

  // As Panels::multiply(), but for the even and the odd columns.
  __device__ void add(float (&even)[4], float (&odd)[4], const uint32_t (&a)[4], int row, int col,
                      LaneScales scales) const {
    uint32_t upper;
    uint32_t lower;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(upper), "=r"(lower)
                 : "r"(block_row(row, col))
                 : "memory");
    mma(even, a, __byte_perm(upper, lower, 0x6420), scales);
    mma(odd, a, __byte_perm(upper, lower, 0x7531), scales);
  }

  template <int kBlocks>
  static __device__ void store(const float (&sums)[kBlocks][4], bf16* out, int stride, int rows) {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const int row = lane() / 4 + 4 * i;
      if (row >= rows) continue;
#pragma unroll
      for (int block = 0; block < kBlocks; block += 2) {
        *reinterpret_cast<uint2*>(out + row * stride + 8 * block + lane() % 4 * 4) = {
            pack_bf16(sums[block][i], sums[block + 1][i]),
            pack_bf16(sums[block][i + 1], sums[block + 1][i + 1])};
      }
    }
  }

 private:
  __device__ uint32_t block_row(int row, int col) const {
    return landing(threadIdx.x % 16, col % kPanelCols) + row * kPanelCols + bytes(col);
  }

  static __device__ LaneScales scales_of(uint32_t scales, int first, int second) {
    const auto pair = [&](int row) {
      const float low = load_shared_float(scales + (row + first) * sizeof(float));
      const float high = load_shared_float(scales + (row + second) * sizeof(float));
      return pack_as<Operand>(low, high);
    };
    return {pair(0), pair(8)};
  }

  // mma_16x8x16, where the two pairs of `four` are b0 and b1.
  static __device__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t four,
                             LaneScales scales) {
    mma_as<Operand>(sums, a, widen_pair<Operand, 0>(four, scales.upper),
                    widen_pair<Operand, 1>(four, scales.lower));
  }
};

}  // namespace lockstep::cuda
