#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace lockstep {

enum class DType : uint8_t { kF32, kBF16, kF16, kF8E4M3, kI32, kU8 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kBF16:
    case DType::kF16:
      return 2;
    case DType::kF8E4M3:
    case DType::kU8:
      return 1;
  }
  return 0;
}

constexpr bool is_floating(DType dtype) {
  return dtype != DType::kI32 && dtype != DType::kU8;
}

std::string_view name_of(DType dtype);

constexpr float bf16_to_float(uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even.
constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

float f16_to_float(uint16_t bits);
float f8e4m3_to_float(uint8_t bits);

// Converts `count` values, which need not be aligned. Either type may be int32 only if both
// are. It rounds to nearest, and clamps to 448 in FP8. What goes to uint8 must fit it.
void convert(const void* source, DType from, void* destination, DType to, int64_t count);

}  // namespace lockstep
