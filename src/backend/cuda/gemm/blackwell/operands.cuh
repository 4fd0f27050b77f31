#pragma once

#include "backend/cuda/gemm/blackwell/kernel.h"
#include "backend/cuda/gemm/four_bit/codes.cuh"

// Brings a few values of either operand into the form that the FP4 tensor cores read.
namespace lockstep::cuda::blackwell {

inline constexpr int kGroupCols = kNvfp4.block_cols;

// Rounds to the nearest E2M1 value, or on a tie to the even code. Over 2^126, the codes' magnitudes
// are float's bits 22 to 24, the subnormal one too.
__device__ inline uint32_t round_to_e2m1(float value) {
  const uint32_t bits = __float_as_uint(fminf(fabsf(value), 6) * 0x1p-126F);
  return (bits + 0x1fffff + (bits >> 22 & 1)) >> 22 | __float_as_uint(value) >> 31 << 3;
}

struct RoundedGroup {
  uint2 codes;
  uint8_t scale;
};

// Of kGroupCols values in bfloat16. A value is about its code * the scale * `tensor_scale`.
__device__ inline RoundedGroup round_to_nvfp4(const uint4* group, float tensor_scale) {
  float values[2][8];
  unpack_bf16(group[0], values[0]);
  unpack_bf16(group[1], values[1]);
  uint32_t largest = 0;  // Compared as bits, a NaN is the largest, and so spoils the scale.
#pragma unroll
  for (int i = 0; i < kGroupCols; ++i) {
    largest = max(largest, __float_as_uint(fabsf(values[i / 8][i % 8])));
  }
  const __nv_fp8_e4m3 scale(__uint_as_float(largest) / (6 * tensor_scale));
  const float unit = static_cast<float>(scale) * tensor_scale;
  const float inverse = unit > 0 ? 1 / unit : 0;
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kGroupCols; ++i) {
    words[i / 8] |= round_to_e2m1(values[i / 8][i % 8] * inverse) << i % 8 * 4;
  }
  return {{words[0], words[1]}, scale.__x};
}

// Undoes arrange_codes() for one run. Byte q of the result's word p is pair p of the run's word q,
// so once the bytes are transposed, each shift moves a bit of all four words.
__device__ inline uint4 restore_run(uint4 run) {
  const uint32_t low[] = {__byte_perm(run.x, run.y, 0x5140), __byte_perm(run.z, run.w, 0x5140)};
  const uint32_t high[] = {__byte_perm(run.x, run.y, 0x7362), __byte_perm(run.z, run.w, 0x7362)};
  const uint32_t bytes[] = {
      __byte_perm(low[0], low[1], 0x5410), __byte_perm(low[0], low[1], 0x7632),
      __byte_perm(high[0], high[1], 0x5410), __byte_perm(high[0], high[1], 0x7632)};
  uint32_t words[four_bit::kWordPairs] = {};
#pragma unroll
  for (int pair = 0; pair < four_bit::kWordPairs; ++pair) {
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      const int place = four_bit::Nvfp4::place(pair, bit / 4, bit % 4);
      const int shift = bit - place % 8;
      const uint32_t moved = shift >= 0 ? bytes[place / 8] << shift : bytes[place / 8] >> -shift;
      words[pair] |= moved & 0x01010101U << bit;
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace lockstep::cuda::blackwell
