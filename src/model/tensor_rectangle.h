#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/range.h"
#include "model/safetensors.h"

namespace lockstep {

// A tensor, and the open file that holds it.
struct OpenTensor {
  const WeightFile* file = nullptr;
  const StoredTensor* tensor = nullptr;
};

// Some rows and columns of a tensor, counted in its own elements.
struct TensorRectangle : OpenTensor {
  Range rows;  // Counting through every dimension but the last.
  Range cols;
  Range node_cols = cols;  // Those that any rank of this node needs.

  DType dtype() const { return *tensor->dtype; }
  int64_t size() const { return rows.size() * cols.size(); }
  int64_t row_bytes() const { return cols.size() * size_of(dtype()); }
  // Bytes from one row to the next, and where in the file the first value lies.
  int64_t stride() const {
    return (tensor->shape.empty() ? 1 : tensor->shape.back()) * size_of(dtype());
  }
  int64_t offset() const {
    return tensor->offset + rows.begin * stride() + cols.begin * size_of(dtype());
  }

  // Starts to read this node's part of the rows into the page cache.
  void prefetch() const;
  // Writes size() values of the type `wanted`. `scratch` grows as needed.
  void read(DType wanted, void* values, std::vector<std::byte>& scratch) const;
};

// The start of `memory`, once it has so many bytes.
std::byte* reserve(std::vector<std::byte>& memory, int64_t bytes);

}  // namespace lockstep
