#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "base/dtype.h"
#include "plan/layout.h"

// How a matrix is quantised. The loader, the account of memory and both backends read this one
// description, for a checkpoint's tensors and for the buffers that hold them alike.
namespace lockstep {

enum class Element : uint8_t {
  kPlain,  // Not quantised.
  kE4M3,
  kE2M1,  // FP4: see kE2M1Values.
  kInt4,  // Unsigned codes, as are the next.
  kInt8,
};

enum class ScaleType : uint8_t {
  kFloat32,
  kBfloat16,
  kFloat16,
  kE4M3,
  kE8M0,  // A byte b stands for 2^(b - 127).
};

// A group of activations is rounded to E4M3 after a division by max(largest magnitude, 1e-4) / 448.
enum class ScaleFormat : uint8_t {
  kFloat32,
  kPowerOfTwo,  // That scale is first rounded up to a power of two: DeepSeek's "ue8m0".
};

// A weight is (its element - its block's zero point) * its block's scale * its tensor's scale.
struct WeightFormat {
  Element element = Element::kPlain;
  // Edge blocks may be partial. A block of one row is also called a group.
  int32_t block_rows = 0;
  int32_t block_cols = 0;
  ScaleType scale_type = ScaleType::kFloat32;
  // If false, the zero point is kInt4Middle for Element::kInt4, and 0 for floating elements.
  bool has_zero_points = false;
  // Consecutive rows that come from one tensor, and so share its scale. 0 if there is none.
  int32_t tensor_scale_rows = 0;
  // Only for what the CPU rounds as it loads: each group is four bytes that say what its codes
  // stand for, and then the codes. Otherwise scales and zero points are matrices of their own.
  bool inline_scales = false;
  // How the activations are scaled, where they are rounded to E4M3 to meet the weights.
  ScaleFormat input_scale_format = ScaleFormat::kFloat32;
  // Only for four bits: what the checkpoint's makers round the activations to. A kernel may round
  // them likewise, and no further.
  Element input_element = Element::kPlain;

  // Whether a row is 32-bit words of eight codes, the first in the lowest four bits.
  constexpr bool is_four_bit() const {
    return !inline_scales && (element == Element::kE2M1 || element == Element::kInt4);
  }

  // Only NVFP4 may have them. Each tensor scale is then followed by that of the tensor's input.
  constexpr bool has_fp4_inputs() const { return input_element == Element::kE2M1; }
  constexpr int32_t tensor_scale_cols() const { return has_fp4_inputs() ? 2 : 1; }

  bool operator==(const WeightFormat&) const = default;
};

inline constexpr int32_t kCodesPerWord = 8;
inline constexpr int32_t kInt4Middle = 8;
inline constexpr std::array<float, 16> kE2M1Values = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
// The rows of a four-bit buffer are a multiple of this long: the 16 bytes that a GPU loads at once.
inline constexpr int32_t kFourBitColumnUnit = 32;

inline constexpr int32_t kScaleBlock = 128;  // The rows and columns of DeepSeek's FP8 blocks.

inline constexpr WeightFormat kBlockFp8{Element::kE4M3, kScaleBlock, kScaleBlock};
inline constexpr WeightFormat kMxfp4{Element::kE2M1, 1, 32, ScaleType::kE8M0};
// DeepSeek's experts, which were trained with FP8 activations.
inline constexpr WeightFormat kMxfp4W4A8{.element = Element::kE2M1,
                                         .block_rows = 1,
                                         .block_cols = 32,
                                         .scale_type = ScaleType::kE8M0,
                                         .input_scale_format = ScaleFormat::kPowerOfTwo,
                                         .input_element = Element::kE4M3};
inline constexpr WeightFormat kNvfp4{.element = Element::kE2M1,
                                     .block_rows = 1,
                                     .block_cols = 16,
                                     .scale_type = ScaleType::kE4M3,
                                     .tensor_scale_rows = kScaleBlock};

// The groups of --quantization int8 and int4.
constexpr int32_t group_cols(Quantization quantization) {
  return quantization == Quantization::kInt4 ? 32 : 64;
}

constexpr int64_t group_bytes(Quantization quantization) {
  return 4 + group_cols(quantization) / (quantization == Quantization::kInt4 ? 2 : 1);
}

constexpr WeightFormat rounded_format(Quantization quantization) {
  if (quantization == Quantization::kNone) return {};
  return {.element = quantization == Quantization::kInt4 ? Element::kInt4 : Element::kInt8,
          .block_rows = 1,
          .block_cols = group_cols(quantization),
          .inline_scales = true};
}

// The inverse of rounded_format(); kNone for any other format.
constexpr Quantization rounding_of(const WeightFormat& format) {
  if (!format.inline_scales) return Quantization::kNone;
  return format.element == Element::kInt4 ? Quantization::kInt4 : Quantization::kInt8;
}

// The type of a matrix of such scales.
constexpr DType dtype_of(ScaleType type) {
  constexpr std::array kTypes = {DType::kF32, DType::kBF16, DType::kF16, DType::kF8E4M3,
                                 DType::kU8};
  return kTypes[static_cast<size_t>(type)];
}

// The number that a scale stands for, given its value in dtype_of(type).
float scale_value(ScaleType type, float stored);

// As in "NVFP4" or "INT4 in groups of 32".
std::string describe(const WeightFormat& format);

}  // namespace lockstep
