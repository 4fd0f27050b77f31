#pragma once

#include <string>
#include <vector>

#include "backend/reference.h"

// Each function returns nothing if the two agree, and otherwise all that helps to find the cause.
namespace lockstep::test {

// The errors that rounding explains.
struct Tolerance {
  DType stored = DType::kF32;  // The result is rounded to this type once,
  DType inner = DType::kF32;   // and on the way there to this one,
  int roundings = 0;           // as often as this. One that is magnified m times counts m * m.
  int fp8_roundings = 0;   // Likewise to E4M3, of values that were scaled into its normal range.
  int int8_roundings = 0;  // Likewise to 127 steps of the largest magnitude in a block.
};

// Over the first `rows` rows. A NaN must be matched by a NaN.
std::string compare_values(const Matrix& got, const Matrix& want, int64_t rows,
                           const Tolerance& tolerance);

// Of the blocks of an FP8 plane that should hold `values`, in those of `rows` that are not
// negative.
std::string compare_scales(const Matrix& got, const Matrix& values, int64_t block_cols,
                           const std::vector<int64_t>& rows);

// Exact, except in the rows that are close calls, which must be few.
std::string compare_ids(const Matrix& got, const Matrix& want, int64_t rows,
                        const std::vector<bool>& close_calls);

// `scores` are the reference's. Each of their rows must select the best of its positions, as far
// as rounding can tell; of equal scores the earliest, and where one is not finite, any.
std::string compare_selection(const Matrix& got, const std::vector<std::vector<double>>& scores,
                              const Tolerance& tolerance);

std::string compare_sample(const ScoredToken& got, const ExpectedSample& want,
                           const SampleRow& row);

}  // namespace lockstep::test
