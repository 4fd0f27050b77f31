#include "backend/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

namespace lockstep::test {
namespace {

// The largest relative error of one rounding, u. Its root mean square is about 0.42 u.
double unit_roundoff(DType dtype) {
  if (dtype == DType::kF8E4M3) return 0x1p-4;
  return dtype == DType::kBF16 ? 0x1p-8 : dtype == DType::kF16 ? 0x1p-11 : 0x1p-24;
}

// Half the step between E4M3's subnormals, in scales. No case gets near another type's.
constexpr double kFp8Underflow = 0x1p-10;

// Such a rounding strays by 1/440 of a block's largest magnitude, which among 32 values is at most
// 5.7 times their root mean square. Gated values come near that. This is the error as a u.
constexpr double kInt8Roundoff = 5.7 / 440 / 0.42;

// What the inner roundings amount to, as one u.
double inner_roundoff(const Tolerance& tolerance) {
  return std::hypot(unit_roundoff(tolerance.inner) * std::sqrt(tolerance.roundings),
                    unit_roundoff(DType::kF8E4M3) * std::sqrt(tolerance.fp8_roundings),
                    kInt8Roundoff * std::sqrt(tolerance.int8_roundings));
}

// A float32 sum of k terms strays by about sqrt(k) * 2^-24 of its typical size: 2^-17 at k = 2^14.
constexpr double kSummationError = 0x1p-17;
// Rows narrower than this say too little about the size of the terms behind them.
constexpr int64_t kWideRow = 32;

double root_mean_square(const float* values, int64_t count) {
  double sum = 0;
  int64_t numbers = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (std::isnan(values[i])) continue;
    sum += double{values[i]} * values[i];
    ++numbers;
  }
  return numbers == 0 ? 0 : std::sqrt(sum / numbers);
}

std::string describe(const std::set<int64_t>& indices) {
  if (indices.size() <= 12) return fmt::format("{{{}}}", fmt::join(indices, " "));
  return fmt::format("{} from {} to {}", indices.size(), *indices.begin(), *indices.rbegin());
}

struct Differences {
  std::set<int64_t> rows;
  std::set<int64_t> cols;
  int64_t count = 0;
  int64_t nans = 0;
  int64_t overwritten_nans = 0;
  double worst_excess = 0;
  std::string worst = "none";

  void add(int64_t row, int64_t col, float got, float want, double allowed) {
    ++count;
    rows.insert(row);
    cols.insert(col);
    nans += std::isnan(got) ? 1 : 0;
    overwritten_nans += std::isnan(want) ? 1 : 0;
    const double excess = std::abs(got - want) / allowed;
    if (count > 1 && !(excess > worst_excess)) return;
    worst_excess = std::isnan(excess) ? 0 : excess;
    worst = fmt::format("[{}, {}] is {} for {} +- {:.2g}", row, col, got, want, allowed);
  }
};

// `noise` is in proportion to the scores' root mean square.
std::string check_selected(const float* got, int64_t top_k, const std::vector<double>& scores,
                           double noise) {
  const int64_t visible = std::ssize(scores);
  std::vector<bool> chosen(visible);
  for (int64_t j = 0; j < top_k; ++j) {
    const float least = j == 0 ? 0 : got[j - 1] + 1;
    if (j < visible ? got[j] < least || got[j] >= static_cast<float>(visible) : got[j] != -1) {
      return fmt::format("entry {} is {}, after {}", j, got[j], least - 1);
    }
    if (j < visible) chosen[static_cast<size_t>(got[j])] = true;
  }
  const double squares = std::inner_product(scores.begin(), scores.end(), scores.begin(), 0.0);
  if (visible <= top_k || !std::isfinite(squares)) return "";

  const double allowed = noise * std::sqrt(squares / static_cast<double>(visible));
  std::map<double, int64_t> passed_over;  // The first position with each score.
  int64_t worst = -1;
  for (int64_t i = 0; i < visible; ++i) {
    if (!chosen[i]) {
      passed_over.emplace(scores[i], i);
    } else if (passed_over.contains(scores[i])) {
      return fmt::format("{} wins a tie against {}", i, passed_over[scores[i]]);
    } else if (worst < 0 || scores[i] < scores[worst]) {
      worst = i;
    }
  }
  const auto [best_score, best] = *passed_over.rbegin();
  if (best_score <= scores[worst] + allowed) return "";
  return fmt::format("{} is chosen at {:.6g}, but not {} at {:.6g}; allowed {:.2g}", worst,
                     scores[worst], best, best_score, allowed);
}

}  // namespace

std::string compare_values(const Matrix& got, const Matrix& want, int64_t rows,
                           const Tolerance& tolerance) {
  // Inner roundings add up like noise, in proportion to the row and not to the element. The norm
  // may be off by 1.4 times what they give on average, and an element by ten times, which is six
  // deviations in a part of the row (one head, say) that is larger than the rest.
  const double last = unit_roundoff(tolerance.stored);
  const double inner = inner_roundoff(tolerance);
  const double allowed_norm = last + 0.6 * inner + kSummationError;
  const double noise = 4 * (inner + kSummationError);
  const double least_size = want.cols < kWideRow ? root_mean_square(want[0], rows * want.cols) : 0;

  Differences differences;
  double squared_error = 0;
  double squared_norm = 0;
  for (int64_t r = 0; r < rows; ++r) {
    const double size = std::max(least_size, root_mean_square(want[r], want.cols));
    const double underflow = tolerance.stored == DType::kF8E4M3
                                 ? kFp8Underflow * cache_scale({want[r], want[r + 1]})
                                 : 0;
    for (int64_t c = 0; c < want.cols; ++c) {
      if (std::isnan(want[r][c]) && std::isnan(got[r][c])) continue;
      const double error = std::abs(double{got[r][c]} - want[r][c]);
      const double allowed = std::max(last * std::abs(want[r][c]), underflow) + noise * size;
      if (!(error <= allowed)) differences.add(r, c, got[r][c], want[r][c], allowed);
      if (std::isnan(error)) continue;
      squared_error += error * error;
      squared_norm += double{want[r][c]} * want[r][c];
    }
  }
  const double norm_error = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
  if (differences.count == 0 && norm_error <= allowed_norm) return "";
  return fmt::format(
      "{} of {} x {} wrong ({} NaN, {} written that should not be), in rows {} and columns {}; "
      "worst: {}; relative norm error {:.3g}, allowed {:.3g}",
      differences.count, rows, want.cols, differences.nans, differences.overwritten_nans,
      describe(differences.rows), describe(differences.cols), differences.worst, norm_error,
      allowed_norm);
}

std::string compare_scales(const Matrix& got, const Matrix& values, int64_t block_cols,
                           const std::vector<int64_t>& rows) {
  for (const int64_t r : rows) {
    for (int64_t i = 0; r >= 0 && i < got.cols; ++i) {
      const std::span block(values[r] + i * block_cols,
                            values[r] + std::min(values.cols, (i + 1) * block_cols));
      // Rounding on the way may take the largest value across a step.
      const float low = cache_scale(block, 0.9999);
      const float high = cache_scale(block, 1.0001);
      if (got[r][i] != low && got[r][i] != high) {
        return fmt::format("[{}, {}] is {} for {}", r, i, got[r][i], high);
      }
    }
  }
  return "";
}

std::string compare_ids(const Matrix& got, const Matrix& want, int64_t rows,
                        const std::vector<bool>& close_calls) {
  const int64_t excused = std::ranges::count(close_calls, true);
  if (excused > 1 + rows / 20) return fmt::format("the case has {} close calls", excused);
  std::set<int64_t> wrong;
  for (int64_t r = 0; r < rows; ++r) {
    if (r < std::ssize(close_calls) && close_calls[r]) continue;
    if (!std::equal(want[r], want[r] + want.cols, got[r])) wrong.insert(r);
  }
  if (wrong.empty()) return "";
  const int64_t r = *wrong.begin();
  return fmt::format("wrong in rows {} of {}; row {} is [{}] for [{}]", describe(wrong), rows, r,
                     fmt::join(got[r], got[r] + got.cols, " "),
                     fmt::join(want[r], want[r] + want.cols, " "));
}

std::string compare_selection(const Matrix& got, const std::vector<std::vector<double>>& scores,
                              const Tolerance& tolerance) {
  std::set<int64_t> wrong;
  std::string first;
  for (int64_t r = 0; r < std::ssize(scores); ++r) {
    const std::string problem = check_selected(got[r], got.cols, scores[r],
                                               4 * (inner_roundoff(tolerance) + kSummationError));
    if (problem.empty()) continue;
    if (wrong.empty()) first = fmt::format("row {} sees {}, and {}", r, scores[r].size(), problem);
    wrong.insert(r);
  }
  if (wrong.empty()) return "";
  return fmt::format("wrong in rows {} of {}; {}", describe(wrong), scores.size(), first);
}

std::string compare_sample(const ScoredToken& got, const ExpectedSample& want,
                           const SampleRow& row) {
  const auto vocabulary = std::ssize(want.logprobs);
  const auto known = [&](Token token) { return token >= 0 && token < vocabulary; };
  const auto near = [](double a, double b) {
    return a == b || std::abs(a - b) <= 4 * kSummationError * (1 + std::abs(a));
  };
  if (got.token != want.token && !(want.close_call && known(got.token))) {
    return fmt::format("token {} for {}", got.token, want.token);
  }
  if (want.token == kNoToken) return "";
  if (row.top_logprobs >= 0 && !near(got.logprob, want.logprobs[got.token])) {
    return fmt::format("logprob {} for {}", got.logprob, want.logprobs[got.token]);
  }
  std::vector<double> top(std::clamp<int64_t>(row.top_logprobs, 0, vocabulary));
  if (got.top.size() != top.size()) {
    return fmt::format("{} alternatives for {}", got.top.size(), top.size());
  }
  std::ranges::partial_sort_copy(want.logprobs, top, std::greater());
  std::set<Token> seen;
  for (size_t i = 0; i < top.size(); ++i) {
    const auto [token, logprob] = got.top[i];
    if (!known(token) || !seen.insert(token).second || !near(logprob, top[i]) ||
        !near(logprob, want.logprobs[token])) {
      return fmt::format("alternative {} is token {} at {}, for one at {}", i, token, logprob,
                         top[i]);
    }
  }
  return "";
}

}  // namespace lockstep::test
