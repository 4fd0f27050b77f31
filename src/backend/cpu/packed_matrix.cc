#include "backend/cpu/packed_matrix.h"

#include <array>
#include <cstring>
#include <vector>

#include "backend/cpu/quantize.h"

namespace lockstep::cpu {
namespace {

// This many columns of a panel stay in the first cache while its rows are filled in.
constexpr int64_t kRun = 128;
constexpr int64_t kMostGroupWords = group_bytes(Quantization::kInt8) / 4;

// Strides count elements.
void copy_strided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                  int64_t count, DType dtype) {
  const auto copy = [&](auto element) {
    constexpr int64_t kSize = sizeof(element);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
    }
  };
  if (size_of(dtype) == 1) return copy(uint8_t{});
  size_of(dtype) == 4 ? copy(uint32_t{}) : copy(uint16_t{});
}

// The elements that a row of so many weights has in its panel.
int64_t depth_of(const Packing& packing, int64_t cols) {
  if (const NarrowKernel* kernel = packing.narrow) {
    return ceil_div(cols, kernel->group_cols) * kernel->group_words;
  }
  return packing.format.is_four_bit() ? cols / kCodesPerWord : cols;
}

}  // namespace

PackedMatrix::PackedMatrix(const Kernels& kernels, const Packing& packing, int64_t count,
                           int64_t rows, int64_t cols)
    : kernels_(kernels),
      packing_(packing),
      rows_(rows),
      cols_(cols),
      panel_(narrow() ? narrow()->panel : kernels.panel),
      element_(narrow() ? DType::kI32 : packing.dtype),
      depth_(depth_of(packing, cols)),
      memory_(count * round_up(rows, panel_) * depth_ * size_of(element_), Pages::Use::kDense) {}

std::byte* PackedMatrix::first_of(int64_t row) const {
  const int64_t padded = row / rows_ * round_up(rows_, panel_) + row % rows_;
  const int64_t lane = padded % panel_;
  const int64_t half = panel_ / 2;
  const int64_t place = element_ == DType::kBF16 ? lane % half * 2 + lane / half : lane;
  return memory_.data() + ((padded - lane) * depth_ + place) * size_of(element_);
}

void PackedMatrix::set_groups(int64_t row, int64_t cols, const std::byte* values) {
  const NarrowKernel& kernel = *narrow();
  const int64_t size = size_of(packing_.dtype);
  auto* to = reinterpret_cast<uint32_t*>(first_of(row));
  for (int64_t c = 0; c < cols; c += kernel.group_cols) {
    const int64_t count = std::min(kernel.group_cols, cols - c);
    uint32_t words[kMostGroupWords] = {};
    if (!packing_.format.inline_scales) {
      std::memcpy(words, values + c * size, count * size);
    } else {
      float group[kWidestGroup];
      if (packing_.dtype == DType::kBF16) {
        kernels_.widen_bf16(reinterpret_cast<const uint16_t*>(values) + c, group, count);
      } else {
        convert(values + c * size, packing_.dtype, group, DType::kF32, count);
      }
      std::fill(group + count, group + kernel.group_cols, 0.0F);
      quantize_group(rounding_of(packing_.format), group, words);
    }
    for (int64_t i = 0; i < kernel.group_words; ++i, to += panel_) *to = words[i];
  }
}

void PackedMatrix::widen_groups(int64_t row, float* out) const {
  const NarrowKernel& kernel = *narrow();
  const auto* from = reinterpret_cast<const uint32_t*>(first_of(row));
  for (int64_t c = 0; c < cols_; c += kernel.group_cols) {
    uint32_t words[kMostGroupWords];
    for (int64_t i = 0; i < kernel.group_words; ++i, from += panel_) words[i] = *from;
    float group[kWidestGroup];
    if (!packing_.format.inline_scales) {
      convert(words, packing_.dtype, group, DType::kF32, kernel.group_cols);
    } else {
      dequantize_group(rounding_of(packing_.format), words, group);
    }
    std::copy_n(group, std::min(kernel.group_cols, cols_ - c), out + c);
  }
}

void PackedMatrix::set(Range rows, int64_t cols, const std::byte* values, int64_t row_stride,
                       int64_t col_stride) {
  const int64_t size = size_of(packing_.dtype);
  if (narrow()) {
    for (int64_t r = 0; r < rows.size(); ++r) {
      set_groups(rows.begin + r, cols, values + r * row_stride * size);
    }
    return;
  }
  cols = depth_of(packing_, cols);
  row_stride = depth_of(packing_, row_stride);
  for (int64_t first = rows.begin; first < rows.end; first += panel_) {
    for (int64_t c = 0; c < cols; c += kRun) {
      for (int64_t r = first; r < std::min(first + panel_, rows.end); ++r) {
        copy_strided(values + ((r - rows.begin) * row_stride + c * col_stride) * size, col_stride,
                     first_of(r) + c * panel_ * size, panel_, std::min(kRun, cols - c), element_);
      }
    }
  }
}

void PackedMatrix::widen_row(int64_t row, float* out) const {
  if (narrow()) return widen_groups(row, out);
  std::byte run[kRun * sizeof(float)];
  for (int64_t c = 0; c < cols_; c += kRun) {
    const int64_t count = std::min(kRun, cols_ - c);
    copy_strided(first_of(row) + c * panel_ * size_of(element_), panel_, run, 1, count, element_);
    convert(run, element_, out + c, DType::kF32, count);
  }
}

// A narrow kernel's last words may be padding, which stays zero.
void PackedMatrix::export_rows(Range rows, std::span<std::byte> bytes) const {
  const int64_t size = std::ssize(bytes) / rows.size();
  std::vector<std::byte> row(depth_ * size_of(element_));
  for (int64_t r = 0; r < rows.size(); ++r) {
    copy_strided(first_of(rows.begin + r), panel_, row.data(), 1, depth_, element_);
    std::memcpy(&bytes[r * size], row.data(), size);
  }
}

void PackedMatrix::import_rows(Range rows, std::span<const std::byte> bytes) {
  const int64_t size = std::ssize(bytes) / rows.size();
  std::vector<std::byte> row(depth_ * size_of(element_));
  for (int64_t r = 0; r < rows.size(); ++r) {
    std::memcpy(row.data(), &bytes[r * size], size);
    copy_strided(row.data(), 1, first_of(rows.begin + r), panel_, depth_, element_);
  }
}

Panels PackedMatrix::panels_of(int64_t matrix, Range rows) const {
  BlockScales scales = scales_;
  scales.first_row = matrix * rows_ + rows.begin;
  return {.data = first_of(scales.first_row),
          .dtype = element_,
          .outputs = rows.size(),
          .depth = narrow() ? depth_ / narrow()->group_words : depth_,
          .depth_stride = panel_,
          .panel_stride = panel_ * depth_,
          .scales = scales};
}

void PackedMatrix::multiply_four_bit(const InRows& in, int64_t matrix, Range rows,
                                     const OutRows& out) const {
  std::array<float, kMostTaskOutputs> tensor_scales;
  tensor_scales.fill(1);
  for (int64_t o = 0; scales_.data != nullptr && o < rows.size(); ++o) {
    tensor_scales[o] =
        scales_.data[(matrix * rows_ + rows.begin + o) / scales_.block_rows * scales_.stride];
  }
  kernels_.multiply_four_bit(
      in,
      {packing_.format, panels_of(matrix, rows), group_scales_->panels_of(matrix, rows),
       zero_points_ != nullptr ? zero_points_->panels_of(matrix, rows) : Panels{},
       tensor_scales.data()},
      out);
}

void PackedMatrix::multiply(const InRows& in, int64_t matrix, Range rows,
                            const OutRows& out) const {
  if (packing_.format.is_four_bit()) return multiply_four_bit(in, matrix, rows, out);
  if (narrow()) return narrow()->multiply(in, panels_of(matrix, rows), out);
  kernels_.multiply(in, panels_of(matrix, rows), out, /*add=*/false);
}

}  // namespace lockstep::cpu
