#pragma once

#include <cstdint>

#include "backend/cpu/kernels.h"
#include "backend/cpu/pages.h"
#include "base/range.h"

namespace lockstep::cpu {

// Weights in their stored type and in the order that the kernels read them (see Panels). It holds
// `count` matrices of `rows` x `cols`, such as a layer's experts; rows are numbered through all.
class PackedMatrix {
 public:
  PackedMatrix(DType dtype, int64_t count, int64_t rows, int64_t cols, int64_t panel);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }

  // Sets the first `cols` weights of some rows. Weight (r, c) of them is element r * row_stride +
  // c * col_stride of `values`. Threads may set different rows at once.
  void set(Range rows, int64_t cols, const std::byte* values, int64_t row_stride,
           int64_t col_stride = 1);
  void widen_row(int64_t row, float* out) const;  // Not for FP8.
  void scale_by(const BlockScales& scales) { scales_ = scales; }

  // Some rows of one matrix, from a multiple of the panel width on.
  Panels panels(int64_t matrix, Range rows) const;

 private:
  std::byte* first_of(int64_t row) const;

  DType dtype_;
  int64_t rows_;
  int64_t cols_;
  int64_t panel_;
  Pages memory_;
  BlockScales scales_;
};

}  // namespace lockstep::cpu
