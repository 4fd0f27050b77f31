#include <algorithm>
#include <cmath>

#include "backend/reference.h"
#include "base/random.h"

namespace lockstep::test {
namespace {

// How far float32 sums and logarithms over a vocabulary may move a threshold or a noisy logit.
constexpr double kSlack = 5e-5;

// The smallest logit that the filters keep, of `sorted` (largest first). `slack` loosens them.
double cutoff(std::vector<double> sorted, const SampleRow& row, double slack) {
  if (row.top_k > 0 && row.top_k < std::ssize(sorted)) {
    const double last = sorted[row.top_k - 1];
    while (sorted.back() < last) sorted.pop_back();
  }
  const double best = sorted.front();
  double total = 0;
  for (const double logit : sorted) total += std::exp(logit - best);
  double last = best;
  double mass = 0;
  for (const double logit : sorted) {
    last = logit;
    mass += std::exp(logit - best) / total;
    if (row.top_p < 1 && mass >= row.top_p + slack) break;
  }
  return std::min(best, std::max(last, best + std::log(double{row.min_p}) - slack));
}

Token draw(const std::vector<double>& logits, double least, uint64_t key, bool& close) {
  Token winner = 0;
  double best = -HUGE_VAL;
  double second = -HUGE_VAL;
  for (Token t = 0; t < std::ssize(logits); ++t) {
    if (logits[t] < least) continue;
    const double noisy = logits[t] - std::log(-std::log(double{random_unit(key, t)}));
    second = std::max(second, std::min(best, noisy));
    if (noisy > best) winner = t;
    best = std::max(best, noisy);
  }
  close |= best - second < kSlack;
  return winner;
}

}  // namespace

ExpectedSample expected_sample(std::vector<double> logits, const SampleRow& row,
                               std::span<const LogitEdit> edits) {
  ExpectedSample expected;
  if (!std::ranges::all_of(logits, [](double logit) { return logit < HUGE_VAL; })) return expected;
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit - largest);
  const double normaliser = largest + std::log(total);
  for (const double logit : logits) expected.logprobs.push_back(logit - normaliser);

  for (const LogitEdit& edit : edits) {
    double& logit = logits[edit.token];
    logit = (logit > 0 ? logit / edit.penalty : logit * edit.penalty) + edit.bias;
  }
  if (row.given != kNoToken) {
    expected.token = row.given;
  } else if (row.temperature == 0) {
    expected.token = static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
  } else {
    for (double& logit : logits) logit /= row.temperature;
    std::vector<double> sorted = logits;
    std::ranges::sort(sorted, std::greater());
    const auto draw_with = [&](double slack) {
      return draw(logits, cutoff(sorted, row, slack), row.noise_key, expected.close_call);
    };
    expected.token = draw_with(-kSlack);
    if (draw_with(kSlack) != expected.token) expected.close_call = true;
  }
  return expected;
}

}  // namespace lockstep::test
