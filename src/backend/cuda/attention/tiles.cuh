#pragma once

#include "backend/cuda/attention/panels.cuh"

namespace lockstep::cuda {

// kRows cached tokens in shared memory, in the plane's own type, for warps that multiply with them
// one by one. Besides the products of Panels, it says what form queries and sums take.
template <int kRows, class Value>
struct CachedTile;

template <int kRows>
struct CachedTile<kRows, bf16> : Panels<kRows> {
  static __device__ void load_queries(uint32_t (&a)[4], Panels<16> queries, int col) {
    queries.load(a, 0, col);
  }

  template <int kBlocks>
  static __device__ void store(const float (&sums)[kBlocks][4], bf16* out, int stride, int rows) {
    store_sums(sums, out, stride, rows);
  }
};

// A lane gets four neighbouring columns of every 16, so queries and sums are in that order too.
template <int kRows>
struct CachedTile<kRows, fp8> {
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
    convert_operand<f16>(a);
  }

  __device__ void multiply_transposed(float (&low)[4], float (&high)[4], const uint32_t (&a)[4],
                                      int row, int col) const {
    uint32_t upper;
    uint32_t lower;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(upper), "=r"(lower)
                 : "r"(block_row(row, col))
                 : "memory");
    mma(low, a, upper, upper >> 16);
    mma(high, a, lower, lower >> 16);
  }

  __device__ void multiply(float (&even)[4], float (&odd)[4], const uint32_t (&a)[4], int row,
                           int col) const {
    uint32_t upper;
    uint32_t lower;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(upper), "=r"(lower)
                 : "r"(block_row(row, col))
                 : "memory");
    mma(even, a, __byte_perm(upper, 0, 0x20), __byte_perm(lower, 0, 0x20));
    mma(odd, a, __byte_perm(upper, 0, 0x31), __byte_perm(lower, 0, 0x31));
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

  // mma_16x8x16 in float16. The low halves of b0 and b1 hold two FP8 values each.
  static __device__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(widen_pair<f16, 0>(b0)),
          "r"(widen_pair<f16, 0>(b1)));
  }
};

}  // namespace lockstep::cuda
