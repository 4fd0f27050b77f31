#include "backend/cpu/planes.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace lockstep::cpu {
namespace {

float scale_of(std::span<const float> values, ScaleFormat format) {
  float largest = 1e-4F;
  for (const float value : values) largest = std::max(largest, std::fabs(value));
  const float scale = largest * (1 / 448.0F);
  if (format == ScaleFormat::kFloat32) return scale;
  // Any bit of the mantissa carries into the exponent.
  return std::bit_cast<float>((std::bit_cast<uint32_t>(scale) + 0x7fffffU) & 0x7f800000U);
}

}  // namespace

float round_to_fp8(std::span<const float> values, ScaleFormat format, uint8_t* codes) {
  const float scale = scale_of(values, format);
  std::array<float, 128> scaled;
  for (size_t first = 0; first < values.size(); first += scaled.size()) {
    const size_t count = std::min(scaled.size(), values.size() - first);
    for (size_t i = 0; i < count; ++i) scaled[i] = values[first + i] / scale;
    convert(scaled.data(), DType::kF32, codes + first, DType::kF8E4M3, static_cast<int64_t>(count));
  }
  return scale;
}

const Sequence& sequence_of(const Context& context, int64_t token) {
  return std::ranges::upper_bound(context.batch->sequences, token, {}, &Sequence::first_row)[-1];
}

void store_in_cache(const Context& context, BufferId cache, int64_t token, const float* values) {
  const int64_t row = context.batch->cache_rows[token];
  if (row < 0) return;
  const Buffer& plane = context.program[cache];
  if (plane.dtype != DType::kF8E4M3) {
    return convert(values, DType::kF32, context.row(cache, row), plane.dtype, plane.cols);
  }
  for (int64_t i = 0; i < context.cols(plane.scales); ++i) {
    const Range block = piece(plane.cols, plane.format.block_cols, i);
    context.row(plane.scales, row)[i] =
        round_to_fp8({values + block.begin, values + block.end}, ScaleFormat::kPowerOfTwo,
                     context.row<uint8_t>(cache, row) + block.begin);
  }
}

void load_from_cache(const Context& context, BufferId cache, int64_t row, Range columns,
                     std::span<float> to) {
  const Buffer& plane = context.program[cache];
  const int64_t count = columns.size();
  if (plane.dtype == DType::kBF16) {
    context.kernels.widen_bf16(context.row<uint16_t>(cache, row) + columns.begin, to.data(), count);
  } else if (plane.dtype == DType::kF8E4M3) {
    const int8_t* codes = context.row<int8_t>(cache, row) + columns.begin;
    const float* scale = context.row(plane.scales, row) + columns.begin / plane.format.block_cols;
    for (int64_t first = 0; first < count; first += plane.format.block_cols, ++scale) {
      context.kernels.widen_fp8(codes + first, *scale, &to[first],
                                std::min<int64_t>(plane.format.block_cols, count - first));
    }
  } else {
    std::copy_n(context.row(cache, row) + columns.begin, count, to.data());
  }
  std::ranges::fill(to.subspan(count), 0.0F);
}

}  // namespace lockstep::cpu
