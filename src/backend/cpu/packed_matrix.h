#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/kernels.h"
#include "backend/cpu/narrow/narrow.h"
#include "backend/cpu/pages.h"
#include "base/range.h"

namespace lockstep::cpu {

// The form in which weights are kept.
struct Packing {
  DType dtype = DType::kF32;  // As they are written, and as they stay unless quantised.
  WeightFormat format;
  const NarrowKernel* narrow = nullptr;  // Null for Kernels::multiply.
};

// Weights in the order that their kernel reads them (see Panels and narrow.h). It holds `count`
// matrices of `rows` x `cols`, such as a layer's experts; rows are numbered through all.
class PackedMatrix {
 public:
  PackedMatrix(const Kernels& kernels, const Packing& packing, int64_t count, int64_t rows,
               int64_t cols);

  int64_t rows() const { return rows_; }
  int64_t cols() const { return cols_; }
  int64_t panel() const { return panel_; }
  const NarrowKernel* narrow() const { return packing_.narrow; }
  Pages& memory() { return memory_; }

  // Sets the first `cols` weights of some rows. Weight (r, c) of them is element r * row_stride +
  // c * col_stride of `values`; col_stride must be 1 for a narrow kernel. Threads may set different
  // rows at once.
  void set(Range rows, int64_t cols, const std::byte* values, int64_t row_stride,
           int64_t col_stride = 1);
  void widen_row(int64_t row, float* out) const;  // Not for a format with companions.
  // Rows as Buffer::bytes() counts them, which is the same for every kernel.
  void export_rows(Range rows, std::span<std::byte> bytes) const;
  void import_rows(Range rows, std::span<const std::byte> bytes);
  // FP8's scales, or the tensor scales of a four-bit format.
  void scale_by(const BlockScales& scales) { scales_ = scales; }
  // Those of four-bit groups, packed as matrices of as many rows. `zero_points` may be null.
  void scale_groups_by(const PackedMatrix* scales, const PackedMatrix* zero_points) {
    group_scales_ = scales;
    zero_points_ = zero_points;
  }

  // `in` times some rows of one matrix, from a multiple of the panel width on. If there is a narrow
  // kernel, it must have rounded `in`.
  void multiply(const InRows& in, int64_t matrix, Range rows, const OutRows& out) const;

 private:
  std::byte* first_of(int64_t row) const;
  Panels panels_of(int64_t matrix, Range rows) const;
  void multiply_four_bit(const InRows& in, int64_t matrix, Range rows, const OutRows& out) const;
  void set_groups(int64_t row, int64_t cols, const std::byte* values);
  void widen_groups(int64_t row, float* out) const;

  const Kernels& kernels_;
  Packing packing_;
  int64_t rows_;
  int64_t cols_;
  int64_t panel_;
  DType element_;  // What panels interleave: weights, or words of them,
  int64_t depth_;  // and how many of them a row has.
  Pages memory_;
  BlockScales scales_;
  const PackedMatrix* group_scales_ = nullptr;
  const PackedMatrix* zero_points_ = nullptr;
};

}  // namespace lockstep::cpu
