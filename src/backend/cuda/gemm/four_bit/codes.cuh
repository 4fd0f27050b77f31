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
inline constexpr int kSpanRuns = 4;  // One for each lane of a quad.
inline constexpr int kSpanCols = kSpanRuns * kRunCols;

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

__device__ inline uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (bits & mask) | others, which the compiler would make two instructions of.
__device__ inline uint32_t mask_and_merge(uint32_t bits, uint32_t mask, uint32_t others) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
  return bits;
}

// The lowest eight bits of a bfloat16 count units of 2^-133. So two codes of each half of a word
// need only a mask, after which an odd pair's are 16 times too large.
struct Nibbles {
  using Scale = uint16_t;

  static constexpr int place(int pair, int second, int bit) { return 16 * second + 4 * pair + bit; }

  static __device__ uint32_t unscaled(uint32_t word, int pair) {
    return (word >> pair / 2 * 8) & (0x000f000fU << pair % 2 * 4);
  }
};

// Eight times a scale is exact in bfloat16, so one multiply-add gives a weight. A scale of 2^19 or
// more becomes infinite.
struct Int4 : Nibbles {
  static constexpr float kUnit = 1 << 24;

  // The factor of an even pair, and above it the term.
  static __device__ uint32_t prepare(RunScales run) {
    constexpr uint32_t kFactorAndTerm = 0xb5007600;  // 2^133 and -8, over kUnit.
    return multiply_bf16(repeat_half(run.scales, 0), kFactorAndTerm);
  }

  static __device__ uint32_t widen(uint32_t word, int pair, uint32_t prepared) {
    constexpr uint32_t kSixteenthAndOne = 0x3f803d80;
    if (pair % 2 == 1) prepared = multiply_bf16(prepared, kSixteenthAndOne);
    return multiply_add_bf16(unscaled(word, pair), repeat_half(prepared, 0),
                             repeat_half(prepared, 1));
  }

  static __device__ float row_factor(const float* /*tensor_scale*/) { return kUnit; }
};

// One exact step brings a code to (code - zero point) / kUnit, and a second scales it.
struct Int4WithZeroPoints : Nibbles {
  static constexpr float kUnit = 64;

  // The scale, and above it minus the zero point over kUnit.
  static __device__ uint32_t prepare(RunScales run) {
    constexpr float kWhole = 1 << 23;  // Its last bit is worth 1.
    const float raised = __uint_as_float(__float_as_uint(kWhole) | run.zero_point);
    return run.scales | __float_as_uint(fmaf(raised, -1 / kUnit, kWhole / kUnit));
  }

  static __device__ uint32_t widen(uint32_t word, int pair, uint32_t prepared) {
    constexpr uint32_t kTwoTo127 = 0x7f007f00;
    constexpr uint32_t kTwoTo123 = 0x7d007d00;
    const uint32_t centred = multiply_add_bf16(
        unscaled(word, pair), pair % 2 == 0 ? kTwoTo127 : kTwoTo123, repeat_half(prepared, 1));
    return multiply_bf16(centred, repeat_half(prepared, 0));
  }

  static __device__ float row_factor(const float* /*tensor_scale*/) { return kUnit; }
};

// With its sign on bfloat16's, and its other three bits on both sides of the binary point, a code
// reads as its value over 2^126, a subnormal one too. A rotation of the word brings each of three
// pairs there. No four rotations of that pattern cover a word, so the last pair has the bits that
// are left, and one multiplication spreads them out.
struct E2m1 {
  static constexpr int rotation(int pair) { return pair == 0 ? 0 : pair == 1 ? 10 : 13; }

  static constexpr int place(int pair, int second, int bit) {
    if (pair == 3) return 16 * second + (bit == 0 ? 4 : bit == 3 ? 3 : bit - 1);
    return (16 * second + (bit == 3 ? 15 : 6 + bit) - rotation(pair) + 32) % 32;
  }

  static __device__ uint32_t unscaled(uint32_t word, int pair) {
    constexpr uint32_t kBits = 0x81c081c0;
    constexpr uint32_t kLeft = 0x001b001b;
    constexpr uint32_t kShifts = 1 << 2 | 1 << 7 | 1 << 12;  // Their terms do not overlap.
    return (pair == 3 ? (word & kLeft) * kShifts : __funnelshift_l(word, word, rotation(pair))) &
           kBits;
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

// MXFP4 in the order that suits FP8, which makes it half as slow again to widen to bfloat16. Each
// nibble's lowest three bits are a magnitude, with which `prmt` picks a byte from a table.
struct Mxfp4W4A8 {
  using Scale = Mxfp4::Scale;

  static constexpr float kUnit = Mxfp4::kUnit * 64;

  // Of the four bytes that look_up() gives for pair / 2.
  static constexpr int byte_of(int pair, int second) { return pair % 2 + 2 * second; }

  static constexpr int place(int pair, int second, int bit) {
    const int byte = byte_of(pair, second);
    return bit == 3 ? 8 * byte + 3 + pair / 2 * 4 : pair / 2 * 16 + 4 * byte + bit;
  }

  // Pairs 2 * half and the next, as bytes with a sign and their magnitude's entry of `table`.
  static __device__ uint32_t look_up(uint32_t word, int half, uint2 table) {
    constexpr uint32_t kOnes = 0x3f803f80;
    uint32_t bytes = word & 0x77777777;
    // As a shift would, but the integer unit is the busier one.
    if (half == 1) bytes = multiply_bf16(repeat_half(bytes, 1), kOnes);
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(bytes) : "r"(table.x), "r"(table.y));
    return mask_and_merge(half == 0 ? word << 4 : word, 0x80808080, bytes);
  }

  static __device__ uint32_t prepare(RunScales run) { return Mxfp4::prepare(run); }

  // Twice a magnitude is a whole number, which reads as a subnormal bfloat16.
  static __device__ uint32_t widen(uint32_t word, int pair, uint32_t prepared) {
    const uint32_t bytes = look_up(word, pair / 2, {0x03020100, 0x0c080604});
    const uint32_t doubled = __byte_perm(bytes, 0, pair % 2 == 0 ? 0x2200 : 0x3311);
    return multiply_bf16(doubled & 0x800f800f, prepared);
  }

  static __device__ float row_factor(const float* /*tensor_scale*/) { return kUnit; }
};

// For look_up(): E2M1's magnitudes in E4M3. Table i has them times 2^(kTopExponent - i). There
// is one for every difference of two scales, though most are all zero.
struct MagnitudeTables {
  static constexpr int kTopExponent = 6;
  static constexpr int kCount = 256;

  uint2 tables[kCount];

  // By the first threads of a block.
  __device__ void fill() {
    if (threadIdx.x >= kCount) return;
    tables[threadIdx.x] = pack_fp8({0, 0.5F, 1, 1.5F, 2, 3, 4, 6},
                                   ldexpf(1, kTopExponent - static_cast<int>(threadIdx.x)));
  }
};

template <class Codes>
inline constexpr bool kHasZeroPoints = std::is_same_v<Codes, Int4WithZeroPoints>;

// Calls `visit` with the struct of a four-bit format.
template <class Visit>
auto visit_codes(Format format, Visit visit) {
  if (format == Format::kInt4) return visit(Int4{});
  if (format == Format::kInt4WithZeroPoints) return visit(Int4WithZeroPoints{});
  if (format == Format::kMxfp4) return visit(Mxfp4{});
  if (format == Format::kMxfp4W4A8) return visit(Mxfp4W4A8{});
  return visit(Nvfp4{});
}

}  // namespace lockstep::cuda::four_bit
