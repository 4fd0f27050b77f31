#include "base/dtype.h"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace lockstep {
namespace {

// Rounds to nearest, ties to even.
uint16_t float_to_f16(float value) {
  if (std::isnan(value)) return 0x7e00;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fmin(std::fabs(value), 65536.0F);  // Which encodes as infinity.
  const int exponent = std::ilogb(std::fmax(magnitude, 0x1p-14F));
  // The significand's leading one, and any carry out of it, add to the exponent field.
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return static_cast<uint16_t>(sign | (((exponent + 14) << 10) + significand));
}

// Rounds to nearest, ties to even. The format has no infinity, so larger values become 448. It has
// no branch, so that loops over it are vectorised.
inline uint8_t float_to_f8e4m3(float value) {
  constexpr int32_t kExponent = 0x7f800000;
  const auto bits = std::bit_cast<int32_t>(value);
  const auto where = [](bool condition) { return -static_cast<int32_t>(condition); };
  const int32_t magnitude = bits & 0x7fffffff;
  const int32_t excess = magnitude - std::bit_cast<int32_t>(448.0F);
  const int32_t clamped = magnitude - (excess & where(excess > 0));
  // Counted from that of the least normal value, whose step the subnormal ones share.
  int32_t exponent = (clamped & kExponent) - std::bit_cast<int32_t>(0x1p-6F);
  exponent &= where(exponent > 0);
  // The last bit of a sum with this is worth one step, so the sum rounds and counts the steps.
  const int32_t rounder = exponent + std::bit_cast<int32_t>(0x1p14F);
  const float sum = std::bit_cast<float>(clamped) + std::bit_cast<float>(rounder);
  const int32_t code = std::bit_cast<int32_t>(sum) - rounder + (exponent >> 20);
  // NaN was clamped to 448 too, and its code is the next.
  return static_cast<uint8_t>((code - where(magnitude > kExponent)) | (bits >> 24 & 0x80));
}

template <class Bits, class Decode>
void convert_from(const void* source, Decode decode, void* destination, DType to, int64_t count) {
  const auto each = [&](auto encode) {
    using Result = decltype(encode(0.0F));
    // Runs of a fixed length, in arrays of their own, are vectorised even at -O2.
    const auto run = [&]<int kLength>(int64_t first) {
      Bits in[kLength];
      Result out[kLength];
      std::memcpy(in, static_cast<const std::byte*>(source) + first * sizeof(Bits), sizeof(in));
      for (int i = 0; i < kLength; ++i) out[i] = encode(decode(in[i]));
      std::memcpy(static_cast<std::byte*>(destination) + first * sizeof(Result), out, sizeof(out));
    };
    constexpr int kRun = 16;
    int64_t done = 0;
    for (; done + kRun <= count; done += kRun) run.template operator()<kRun>(done);
    for (; done < count; ++done) run.template operator()<1>(done);
  };
  if (to == DType::kF32) {
    each([](float value) { return value; });
  } else if (to == DType::kF16) {
    each(float_to_f16);
  } else if (to == DType::kF8E4M3) {
    each([](float value) { return float_to_f8e4m3(value); });
  } else if (to == DType::kU8) {
    each([](float value) { return static_cast<uint8_t>(value); });
  } else {
    LOCKSTEP_CHECK(to == DType::kBF16);
    each([](float value) { return float_to_bf16(value); });
  }
}

float finite_magnitude(int exponent, int mantissa, int mantissa_bits, int bias) {
  const bool subnormal = exponent == 0;
  const int significand = subnormal ? mantissa : mantissa + (1 << mantissa_bits);
  return std::ldexp(static_cast<float>(significand),
                    (subnormal ? 1 : exponent) - bias - mantissa_bits);
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array kNames = {"float32", "bfloat16", "float16", "fp8_e4m3", "int32", "uint8"};
  const auto index = static_cast<size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "unknown";
}

float f16_to_float(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int mantissa = bits & 1023;
  if (exponent == 31 && mantissa != 0) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude = exponent == 31 ? std::numeric_limits<float>::infinity()
                                         : finite_magnitude(exponent, mantissa, 10, 15);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

float f8e4m3_to_float(uint8_t bits) {
  if ((bits & 0x7f) == 0x7f) return std::numeric_limits<float>::quiet_NaN();
  const float magnitude = finite_magnitude((bits >> 3) & 15, bits & 7, 3, 7);
  return (bits & 0x80) != 0 ? -magnitude : magnitude;
}

void convert(const void* source, DType from, void* destination, DType to, int64_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(destination, source, count * size_of(from));
  } else if (from == DType::kF32) {
    convert_from<float>(source, [](float value) { return value; }, destination, to, count);
  } else if (from == DType::kBF16) {
    convert_from<uint16_t>(
        source, [](uint16_t bits) { return bf16_to_float(bits); }, destination, to, count);
  } else if (from == DType::kF16) {
    convert_from<uint16_t>(source, f16_to_float, destination, to, count);
  } else if (from == DType::kU8) {
    convert_from<uint8_t>(
        source, [](uint8_t byte) { return static_cast<float>(byte); }, destination, to, count);
  } else {
    LOCKSTEP_CHECK(from == DType::kF8E4M3);
    static const auto values = [] {
      std::array<float, 256> table{};
      for (size_t i = 0; i < table.size(); ++i) table[i] = f8e4m3_to_float(static_cast<uint8_t>(i));
      return table;
    }();
    convert_from<uint8_t>(
        source, [](uint8_t bits) { return values[bits]; }, destination, to, count);
  }
}

}  // namespace lockstep
