#pragma once

#include <type_traits>

#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/rounding.cuh"

// What both four-bit kernels share: how codes become bfloat16, and which weight rows a lane takes.
//
// A run is kRunCols columns of one row. Runs are numbered through the whole matrix, of all experts.
// Each format is a struct of three functions for one of them:
//   fetch()    reads the run's scales, and does nothing that would wait for them;
//   prepare()  turns them into one word. A word of 0 makes every weight 0;
//   widen()    takes that word, the half of the run, and two codes in bits 0-3 and 16-19 among any
//              other bits. It returns their weights, but for row_factor().
namespace lockstep::cuda::four_bit {

inline constexpr int kRunCols = kFourBitColumnUnit;
inline constexpr int kChunkRuns = 4;
inline constexpr int kChunkCols = kChunkRuns * kRunCols;  // Both kernels step through k by this.

// As they lie in memory.
struct RunScales {
  uint32_t scales = 0;
  uint32_t zero_point = 0;
};

inline constexpr uint32_t kBothCodes = 0x000f000f;

// One of the two bfloat16 in `pair`, twice.
__device__ inline uint32_t repeat_half(uint32_t pair, int half) {
  return __byte_perm(pair, 0, half == 0 ? 0x1010 : 0x3232);
}

// E2M1 values over 2^126, subnormal ones too. The product leaves two copies of each code: one whose
// sign lies on bfloat16's, and one whose other bits lie on both sides of its binary point.
__device__ inline uint32_t widen_e2m1(uint32_t codes) {
  return (codes & kBothCodes) * 0x1040 & 0x81c081c0;
}

struct Int4 {
  static __device__ RunScales fetch(const GroupScales& groups, uint32_t run) {
    const uint32_t group = run >> groups.run_shift;
    RunScales fetched{__ldg(static_cast<const uint16_t*>(groups.values) + group), kInt4Middle};
    if (groups.zero_points != nullptr) fetched.zero_point = __ldg(groups.zero_points + group);
    return fetched;
  }

  // The scale, and above it -(128 + the zero point).
  static __device__ uint32_t prepare(RunScales run) {
    return run.scales | (0xc300 | run.zero_point) << 16;
  }

  // The last bit of 128 is worth 1, so the difference is exact and only the product rounds.
  static __device__ uint32_t widen(uint32_t codes, uint32_t prepared, int /*half*/) {
    constexpr uint32_t kTwice128 = 0x43004300;
    constexpr uint32_t kTwiceOne = 0x3f803f80;
    uint32_t pair;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // (codes & kBothCodes) | kTwice128, in one instruction.
        : "=r"(pair)
        : "r"(codes), "r"(kBothCodes), "r"(kTwice128));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;"
        : "+r"(pair)
        : "r"(kTwiceOne), "r"(repeat_half(prepared, 1)));
    return multiply_bf16(pair, repeat_half(prepared, 0));
  }
};

// Its weights are exact in bfloat16, and so are NVFP4's.
struct Mxfp4 {
  static __device__ RunScales fetch(const GroupScales& groups, uint32_t run) {
    return {__ldg(static_cast<const uint8_t*>(groups.values) + run)};
  }

  // E8M0 is bfloat16's exponent field.
  static __device__ uint32_t prepare(RunScales run) { return run.scales * 0x00800080; }

  static __device__ uint32_t widen(uint32_t codes, uint32_t prepared, int /*half*/) {
    constexpr uint32_t kTwoTo126 = 0x7e807e80;
    return multiply_bf16(multiply_bf16(widen_e2m1(codes), kTwoTo126), prepared);
  }
};

// A scale is at most 448, so it has room for all but 2^8 of the 2^126. That saves a product.
struct Nvfp4 {
  static constexpr float kUnit = 256;

  static __device__ RunScales fetch(const GroupScales& groups, uint32_t run) {
    return {__ldg(static_cast<const uint16_t*>(groups.values) + run)};
  }

  static __device__ uint32_t prepare(RunScales run) {
    constexpr uint32_t kTwoTo118 = 0x7a807a80;
    return multiply_bf16(widen_fp8<0>(run.scales), kTwoTo118);
  }

  static __device__ uint32_t widen(uint32_t codes, uint32_t prepared, int half) {
    return multiply_bf16(widen_e2m1(codes), repeat_half(prepared, half));
  }
};

// A warp multiplies by two tiles of 16 weight rows. As in mma_16x8x16, each quad of lanes has two
// rows of each: its four slots. They are neighbouring columns of the output, so that a lane can
// store its sums together. Gated, the first tile is the gate's and the second is up's.
inline constexpr int kSlots = 4;
inline constexpr int kWarpWeightRows = 8 * kSlots;

constexpr int warp_cols(bool gated) {
  return gated ? kWarpWeightRows / 2 : kWarpWeightRows;
}

// Within the work item. `quad` counts through the warps that have different rows.
__device__ inline int column_of(bool gated, int quad, int slot) {
  return gated ? 2 * quad + slot % 2 : kSlots * quad + slot;
}

// Columns past the edge repeat the last one.
__device__ inline int weight_row_of(const WorkList& list, const WorkItem& work, int quad,
                                    int slot) {
  const int n = list.product_of(work).n;
  const bool gated = list.gemm.gated();
  return work.weight_row + min(column_of(gated, quad, slot), n - 1 - work.first_col) +
         (gated && slot >= 2 ? n : 0);
}

__device__ inline uint32_t first_run_of(const Product& product, int row) {
  return static_cast<uint32_t>(row) * (product.k / kRunCols);
}

// What a row's sums are to be multiplied by.
template <class Codes>
__device__ float row_factor(const Product& product, int row) {
  if constexpr (std::is_same_v<Codes, Nvfp4>)
    return Nvfp4::kUnit * __ldg(product.scales.of_row(row));
  return 1;
}

}  // namespace lockstep::cuda::four_bit
