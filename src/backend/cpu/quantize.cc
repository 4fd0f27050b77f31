#include "backend/cpu/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

// Rounds one group of weights to int8 or int4, four values at a time. It runs only while loading,
// where it is bound by arithmetic.
namespace lockstep::cpu {
namespace {

constexpr int kInt8Cols = group_cols(Quantization::kInt8);
constexpr int kInt4Cols = group_cols(Quantization::kInt4);

// The last bit of a sum with this is worth 1, so adding it rounds and leaves the integer in view.
constexpr float kRounder = 0x1.8p23F;
// A group that spans less counts as flat; its inverse could overflow.
constexpr float kLeastSpan = 1e-30F;

using Quad [[gnu::vector_size(16)]] = float;
using QuadBits [[gnu::vector_size(16)]] = uint32_t;
using Int4Group = std::array<Quad, kInt4Cols / 4>;

Quad lesser(Quad a, Quad b) {
  return a < b ? a : b;
}

Quad greater(Quad a, Quad b) {
  return a > b ? a : b;
}

float sum_of(Quad quad) {
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

void quantize_int8(const float* values, uint32_t* words) {
  Quad tops{};
  Quad nans{};
  for (int i = 0; i < kInt8Cols; i += 4) {
    Quad quad;
    std::memcpy(&quad, values + i, sizeof(quad));
    tops = greater(tops, greater(quad, -quad));
    nans += quad * 0;  // A weight that is not finite must spoil the results, as it would unrounded.
  }
  const float largest = std::max({tops[0], tops[1], tops[2], tops[3]}) + sum_of(nans);
  const float inverse = largest > kLeastSpan ? 127 / largest : 0;
  uint8_t codes[kInt8Cols];
  for (int i = 0; i < kInt8Cols; ++i) {
    codes[i] =
        static_cast<uint8_t>(std::bit_cast<uint32_t>(values[i] * inverse + (kRounder + 128)));
  }
  words[0] = std::bit_cast<uint32_t>(largest / 127);
  std::memcpy(words + 1, codes, sizeof(codes));
}

// The nearest code, plus kRounder.
Quad rounded_code(Quad place) {
  return lesser(greater(place, Quad{}), Quad{} + 15) + kRounder;
}

// The line through (code, weight) with the least squared error.
struct Fit {
  float scale = 0;
  float mean_code = 0;
  float gain = 0;  // How much less error it leaves than the mean does.
};

// For the codes nearest to centred * inverse + shift, where `centred` has a mean of zero.
Fit fit_line(const Int4Group& centred, float inverse, float shift) {
  Quad codes{};
  Quad squares{};
  Quad products{};
  for (const Quad quad : centred) {
    const Quad code = rounded_code(quad * inverse + shift) - kRounder;
    codes += code;
    squares += code * code;
    products += code * quad;
  }
  const float mean_code = sum_of(codes) / kInt4Cols;
  const float scale = sum_of(products) / (sum_of(squares) - mean_code * sum_of(codes));
  return {scale, mean_code, scale * sum_of(products)};
}

// Clipping the extremes a little makes the steps finer for all the rest. So this tries several
// ways to spread a group over the codes, and keeps the one whose line fits best.
Fit best_fit(Int4Group group, float mean) {
  for (Quad& quad : group) quad -= mean;
  Quad lows = group[0];
  Quad highs = group[0];
  for (const Quad quad : group) {
    lows = lesser(lows, quad);
    highs = greater(highs, quad);
  }
  const float low = std::min({lows[0], lows[1], lows[2], lows[3]});
  const float high = std::max({highs[0], highs[1], highs[2], highs[3]});
  Fit best;
  if (!(high - low > kLeastSpan)) return best;
  const float unit = 1 / (high - low);
  for (const float steps : {15.0F, 14.5F, 15.5F, 16.0F, 16.5F}) {
    const Fit fit = fit_line(group, steps * unit, 7.5F - steps * unit * (low + high) / 2);
    if (fit.gain > best.gain) best = fit;
  }
  return best;
}

void quantize_int4(const float* values, uint32_t* words) {
  Int4Group group;
  std::memcpy(group.data(), values, sizeof(group));
  Quad sums{};
  for (const Quad quad : group) sums += quad;
  const float mean = sum_of(sums) / kInt4Cols;
  const Fit fit = best_fit(group, mean);

  const uint16_t scale_bits = float_to_bf16(fit.scale);
  const float scale = bf16_to_float(scale_bits);
  const uint16_t offset_bits = float_to_bf16(mean - scale * fit.mean_code);
  const float offset = bf16_to_float(offset_bits);
  const float inverse = scale > 0 ? 1 / scale : 0;
  const auto codes = [&](Quad quad) {
    return reinterpret_cast<QuadBits>(rounded_code((quad - offset) * inverse)) & 15;
  };
  words[0] = uint32_t{offset_bits} << 16 | scale_bits;
  for (size_t i = 0; i < group.size(); i += 2) {
    const QuadBits bytes = codes(group[i]) | codes(group[i + 1]) << 4;
    words[1 + i / 2] = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
  }
}

}  // namespace

void quantize_group(Quantization quantization, const float* values, uint32_t* words) {
  (quantization == Quantization::kInt4 ? quantize_int4 : quantize_int8)(values, words);
}

void dequantize_group(Quantization quantization, const uint32_t* words, float* values) {
  if (quantization == Quantization::kInt8) {
    const auto* codes = reinterpret_cast<const uint8_t*>(words + 1);
    for (int i = 0; i < kInt8Cols; ++i)
      values[i] = std::bit_cast<float>(words[0]) * (codes[i] - 128);
    return;
  }
  const float scale = bf16_to_float(words[0] & 0xffff);
  const float offset = bf16_to_float(words[0] >> 16);
  for (int i = 0; i < kInt4Cols; ++i) {
    values[i] = scale * (words[1 + i / 8] >> (i % 4 * 8 + i / 4 % 2 * 4) & 15) + offset;
  }
}

}  // namespace lockstep::cpu
