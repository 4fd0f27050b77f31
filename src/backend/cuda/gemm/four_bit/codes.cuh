#pragma once

#include <type_traits>

#include "backend/cuda/gemm/work.cuh"
#include "backend/cuda/rounding.cuh"

// How four-bit codes lie in the GPU's memory, and how they become bfloat16.
//
// A run is kRunCols columns of one row, in four words. arrange_codes() reorders the bits of each
// run so that few instructions widen them: word q holds four pairs, and pair p is columns 8p + 2q
// and 8p + 2q + 1, which is what lane q of a quad needs of a tensor core's left operand.
//
// Each format is a struct of these functions:
//   place()       gives the bit of a word that holds one bit of a pair's first or second code;
//   prepare()     turns a run's scales into one word. A word of 0 makes every weight 0;
//   widen()       takes that word and a word of codes, and gives a pair's weights over a factor;
//   row_factor()  gives that factor, and reads the row's tensor scale if the format has one.
namespace lockstep::cuda::four_bit {

inline constexpr int kRunCols = kFourBitColumnUnit;
inline constexpr int kRunWords = kRunCols / kCodesPerWord;
inline constexpr int kWordPairs = kCodesPerWord / 2;

// As they lie in memory.
struct RunScales {
  uint32_t scales = 0;
  uint32_t zero_point = 0;
};

// One of the two bfloat16 in `pair`, twice.
__device__ inline uint32_t repeat_half(uint32_t pair, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// (bits & mask) | others, which the compiler would make two instructions of.
__device__ inline uint32_t mask_and_merge(uint32_t bits, uint32_t mask, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// The lowest eight bits of a bfloat16 count units of 2^-133. So two codes of each half of a word
// need only a mask, and one exact product brings each to (code - zero point) / kUnit.
struct Int4 {
  using Scale = uint16_t;

  static constexpr float kUnit = 64;

  static constexpr int place(int pair, int second, int bit) { return 16 * second + 4 * pair + bit; }

  // The scale, and above it minus the zero point over kUnit.
  static __device__ uint32_t prepare(RunScales run) {
    constexpr float kWhole = 1 << 23;  // Its last bit is worth 1.
    const float raised = __uint_as_float(__float_as_uint(kWhole) | run.zero_point);
    return run.scales | __float_as_uint(fmaf(raised, -1 / kUnit, kWhole / kUnit));
  }

  static __device__ uint32_t widen(uint32_t word, int pair, uint32_t prepared) {
    constexpr uint32_t kTwoTo127 = 0x7f007f00;
    constexpr uint32_t kTwoTo123 = 0x7d007d00;
    uint32_t weights = (word >> pair / 2 * 8) & (0x000f000fU << pair % 2 * 4);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;"
        : "+r"(weights)
        : "r"(pair % 2 == 0 ? kTwoTo127 : kTwoTo123), "r"(repeat_half(prepared, 1)));
    return multiply_bf16(weights, repeat_half(prepared, 0));
  }

  static __device__ float row_factor(const float* /*tensor_scale*/) { return kUnit; }
};

// With its sign on bfloat16's, and its other three bits on both sides of the binary point, a code
// reads as its value over 2^126, a subnormal one too. A rotation of the word brings each pair
// there, but for one bit of the last: no four rotations of that pattern cover a word.
struct E2m1 {
  static constexpr int place(int pair, int second, int bit) {
    const int target = 16 * second + (bit == 3 ? 15 : 6 + bit);
    const int rotation = pair == 0 ? 0 : pair == 1 ? 4 : pair == 2 ? 10 : bit == 2 ? -2 : 6;
    return (target - rotation + 32) % 32;
  }

  static __device__ uint32_t unscaled(uint32_t word, int pair) {
    constexpr uint32_t kBits = 0x81c081c0;
    constexpr uint32_t kStray = 0x01000100;
    if (pair == 3) return mask_and_merge(word >> 2, kStray, word << 6 & (kBits ^ kStray));
    return (pair == 2 ? __funnelshift_l(word, word, 10) : word << 4 * pair) & kBits;
  }
};

// Its weights are exact in bfloat16, and so are NVFP4's. Their scales take most of the 2^126 upon
// themselves, and kUnit is the rest.
struct Mxfp4 : E2m1 {
  using Scale = uint8_t;

  static constexpr int kLift = 100;
  static constexpr float kUnit = 1 << (126 - kLift);

  // E8M0 is bfloat16's exponent field. A scale above 2^27 becomes infinite.
  static __device__ uint32_t prepare(RunScales run) {
    constexpr uint32_t kBothExponents = 0x00800080;
    return min(run.scales, 255U - kLift) * kBothExponents + kLift * kBothExponents;
  }

  static __device__ uint32_t widen(uint32_t word, int pair, uint32_t prepared) {
    return multiply_bf16(unscaled(word, pair), prepared);
  }

  static __device__ float row_factor(const float* /*tensor_scale*/) { return kUnit; }
};

struct Nvfp4 : E2m1 {
  using Scale = uint16_t;  // Both of a run.

  static constexpr float kUnit = 256;

  static __device__ uint32_t prepare(RunScales run) {
    constexpr uint32_t kTwoTo118 = 0x7a807a80;  // A scale is at most 448.
    return multiply_bf16(widen_fp8<0>(run.scales), kTwoTo118);
  }

  static __device__ uint32_t widen(uint32_t word, int pair, uint32_t prepared) {
    return multiply_bf16(unscaled(word, pair), repeat_half(prepared, pair / 2));
  }

  static __device__ float row_factor(const float* tensor_scale) { return kUnit * *tensor_scale; }
};

// It does nothing that would wait for them. `place` is from GroupScales.
template <class Codes>
__device__ RunScales fetch_scales(const GroupScales& groups, uint32_t place) {
  RunScales run{__ldg(static_cast<const Codes::Scale*>(groups.values) + place), kInt4Middle};
  if (std::is_same_v<Codes, Int4> && groups.zero_points != nullptr) {
    run.zero_point = __ldg(groups.zero_points + place);
  }
  return run;
}

}  // namespace lockstep::cuda::four_bit
