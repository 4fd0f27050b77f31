#pragma once

#include <numeric>
#include <utility>
#include <vector>

#include "backend/bench.h"
#include "base/random.h"

namespace lockstep::test {

// Inputs such as Route writes.
struct Choices {
  BufferId experts;
  BufferId weights;
};

// Each row chooses `top_k` of the experts `among`.
inline Choices random_choices(Bench& bench, int64_t top_k, Range among, Rows rows = Rows::kTokens) {
  const Choices choices{
      bench.activation(Bench::Role::kInput, "experts", top_k, {rows, DType::kI32}),
      bench.activation(Bench::Role::kInput, "weights", top_k, {rows, DType::kF32})};
  std::vector<int64_t> ids;
  for (int64_t e = among.begin; e < among.end; ++e) ids.push_back(e);
  for (int64_t r = 0; r < bench[choices.experts].rows(); ++r) {
    for (int64_t j = 0; j < top_k; ++j) {
      std::swap(ids[j], ids[j + random_bits(r, j) % (ids.size() - j)]);
      bench[choices.experts][r][j] = static_cast<float>(ids[j]);
      bench[choices.weights][r][j] = 0.2F + random_unit(r + 1, j);
    }
  }
  return choices;
}

inline constexpr WeightFormat kKimiInt4{Element::kInt4, 1, 32, ScaleType::kBfloat16};
inline constexpr WeightFormat kAwqInt4{Element::kInt4, 1, 128, ScaleType::kBfloat16, true};
inline constexpr std::array kFourBitFormats = {kKimiInt4, kAwqInt4, kMxfp4, kMxfp4W4A8, kNvfp4};

// Groups and tensors are as large as they can be, when a new matrix begins every `height` rows.
inline BufferId fitted_matrix(Bench& bench, int64_t count, int64_t height, int64_t cols,
                              WeightFormat format) {
  if (format.element == Element::kPlain) return bench.matrix(count * height, cols);
  format.block_cols = static_cast<int32_t>(std::gcd(format.block_cols, cols));
  if (format.tensor_scale_rows > 0) {
    format.tensor_scale_rows = static_cast<int32_t>(std::gcd(format.tensor_scale_rows, height));
  }
  return bench.four_bit_matrix(count * height, cols, format);
}

}  // namespace lockstep::test
