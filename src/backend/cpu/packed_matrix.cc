#include "backend/cpu/packed_matrix.h"

#include <cstring>

namespace lockstep::cpu {
namespace {

// This many columns of a panel stay in the first cache while its rows are filled in.
constexpr int64_t kRun = 128;

// Strides count elements.
void copy_strided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                  int64_t count, DType dtype) {
  const auto copy = [&](auto element) {
    constexpr int64_t kSize = sizeof(element);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
    }
  };
  if (dtype == DType::kF8E4M3) return copy(uint8_t{});
  dtype == DType::kF32 ? copy(float{}) : copy(uint16_t{});
}

}  // namespace

PackedMatrix::PackedMatrix(DType dtype, int64_t count, int64_t rows, int64_t cols, int64_t panel)
    : dtype_(dtype),
      rows_(rows),
      cols_(cols),
      panel_(panel),
      memory_(count * round_up(rows, panel) * cols * size_of(dtype), Pages::Use::kDense) {}

std::byte* PackedMatrix::first_of(int64_t row) const {
  const int64_t padded = row / rows_ * round_up(rows_, panel_) + row % rows_;
  const int64_t lane = padded % panel_;
  const int64_t half = panel_ / 2;
  const int64_t place = dtype_ == DType::kBF16 ? lane % half * 2 + lane / half : lane;
  return memory_.data() + ((padded - lane) * cols_ + place) * size_of(dtype_);
}

void PackedMatrix::set(Range rows, int64_t cols, const std::byte* values, int64_t row_stride,
                       int64_t col_stride) {
  const int64_t size = size_of(dtype_);
  for (int64_t first = rows.begin; first < rows.end; first += panel_) {
    for (int64_t c = 0; c < cols; c += kRun) {
      for (int64_t r = first; r < std::min(first + panel_, rows.end); ++r) {
        copy_strided(values + ((r - rows.begin) * row_stride + c * col_stride) * size, col_stride,
                     first_of(r) + c * panel_ * size, panel_, std::min(kRun, cols - c), dtype_);
      }
    }
  }
}

void PackedMatrix::widen_row(int64_t row, float* out) const {
  std::byte run[kRun * sizeof(float)];
  for (int64_t c = 0; c < cols_; c += kRun) {
    const int64_t count = std::min(kRun, cols_ - c);
    copy_strided(first_of(row) + c * panel_ * size_of(dtype_), panel_, run, 1, count, dtype_);
    convert(run, dtype_, out + c, DType::kF32, count);
  }
}

Panels PackedMatrix::panels(int64_t matrix, Range rows) const {
  BlockScales scales = scales_;
  scales.first_row = matrix * rows_ + rows.begin;
  return {.data = first_of(scales.first_row),
          .dtype = dtype_,
          .outputs = rows.size(),
          .depth = cols_,
          .depth_stride = panel_,
          .panel_stride = panel_ * cols_,
          .scales = scales};
}

}  // namespace lockstep::cpu
