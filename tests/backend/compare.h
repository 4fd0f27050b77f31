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
};

// Over the first `rows` rows. A NaN must be matched by a NaN.
std::string compare_values(const Matrix& got, const Matrix& want, int64_t rows,
                           const Tolerance& tolerance);

// Exact, except in the rows that are close calls, which must be few.
std::string compare_ids(const Matrix& got, const Matrix& want, int64_t rows,
                        const std::vector<bool>& close_calls);

std::string compare_sample(const ScoredToken& got, const ExpectedSample& want,
                           const SampleRow& row);

}  // namespace lockstep::test
