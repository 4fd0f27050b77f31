#include "backend/cpu/packed_matrix.h"

#include <cstring>

namespace lockstep::cpu {
namespace {

// Strides count elements.
void copy_strided(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
                  int64_t count, DType dtype) {
  const auto copy = [&](auto element) {
    constexpr int64_t kSize = sizeof(element);
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(to + i * to_stride * kSize, from + i * from_stride * kSize, kSize);
    }
  };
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

void PackedMatrix::set_row(int64_t row, const std::byte* values, int64_t cols, int64_t stride) {
  copy_strided(values, stride, first_of(row), panel_, cols, dtype_);
}

void PackedMatrix::widen_row(int64_t row, float* out) const {
  constexpr int64_t kRun = 256;
  std::byte run[kRun * sizeof(float)];
  for (int64_t c = 0; c < cols_; c += kRun) {
    const int64_t count = std::min(kRun, cols_ - c);
    copy_strided(first_of(row) + c * panel_ * size_of(dtype_), panel_, run, 1, count, dtype_);
    convert(run, dtype_, out + c, DType::kF32, count);
  }
}

Panels PackedMatrix::panels(int64_t matrix, Range rows) const {
  return {.data = first_of(matrix * rows_ + rows.begin),
          .dtype = dtype_,
          .outputs = rows.size(),
          .depth = cols_,
          .depth_stride = panel_,
          .panel_stride = panel_ * cols_};
}

}  // namespace lockstep::cpu
