#pragma once

#include "backend/cuda/gemm/blackwell/kernel.h"

// A stand-in for the library's FP4 kernel that runs on any GPU. It shares no code with lockstep.
namespace lockstep::test {

// As cuBLAS documents its layout of block scales.
constexpr int64_t documented_scale_place(int64_t row, int64_t col, int64_t cols) {
  const int64_t scale = col / 16;
  const int64_t tile = (scale / 4 * 4 + row / 128 * (cols / 16)) * 128;
  return tile + row % 32 * 16 + row % 128 / 32 * 4 + scale % 4;
}

constexpr float e2m1_value(int code) {
  const int exponent = code / 2 % 4;
  const float size = exponent == 0 ? 0.5F * (code % 2) : 0.25F * ((2 + code % 2) << exponent);
  return code >= 8 ? -size : size;
}

// What a kernel, or a misreading of its manual, might get wrong.
enum class Fp4Flaw : uint8_t {
  kNone,
  kSwapsWeightNibbles,
  kReadsScalesByRow,
  kTakesFirstFactor,
  kSkipsLastRow,
  kSkipsLastColumnsOfK,
};

void multiply_plainly(const cuda::Fp4Launch& launch, Fp4Flaw flaw);

template <Fp4Flaw kFlaw = Fp4Flaw::kNone>
inline constexpr cuda::Fp4Kernel kPlainFp4Kernel{
    []() -> const char* { return nullptr; },
    [](const cuda::Fp4Launch& launch) { multiply_plainly(launch, kFlaw); }};

}  // namespace lockstep::test
