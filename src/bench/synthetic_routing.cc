#include "bench/synthetic_routing.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace lockstep {
namespace {

constexpr int64_t kTokens = 4096;
constexpr int64_t kTokensWhileSearching = 1024;

// As op::Route chooses, from one token's logits.
std::vector<int32_t> choose(const op::Route& route, std::vector<float> logits, int64_t top_k) {
  const int64_t size = std::ssize(logits) / route.groups;
  const auto score = [&](float logit) {
    return route.scoring == op::Scoring::kSigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit);
  };
  std::vector<std::pair<float, int64_t>> groups;
  for (int64_t first = 0; first < std::ssize(logits); first += size) {
    std::vector<float> best(route.group_top);
    std::partial_sort_copy(logits.begin() + first, logits.begin() + first + size, best.begin(),
                           best.end(), std::greater());
    groups.emplace_back(std::transform_reduce(best.begin(), best.end(), 0.0F, std::plus(), score),
                        first);
  }
  std::ranges::sort(groups, std::greater());
  std::vector<int32_t> experts(route.groups_kept * size);
  for (int64_t kept = 0; kept < route.groups_kept; ++kept) {
    std::iota(experts.begin() + kept * size, experts.begin() + (kept + 1) * size,
              groups[kept].second);
  }
  std::partial_sort(experts.begin(), experts.begin() + top_k, experts.end(),
                    [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  experts.resize(top_k);
  return experts;
}

SyntheticRouting route_tokens(const Program& program, const op::Route& route, Range own, float gain,
                              int64_t tokens) {
  const int64_t top_k = program[route.experts].cols;
  std::vector<float> logits(program[route.weight].capacity);
  std::mt19937 random(tokens);
  std::normal_distribution<float> normal;
  SyntheticRouting routing{.gain = gain};
  int64_t own_count = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t expert = 0; expert < std::ssize(logits); ++expert) {
      logits[expert] = normal(random) * (own.contains(expert) ? gain : 1);
    }
    const std::vector<int32_t> row = choose(route, logits, top_k);
    const int64_t hits = std::ranges::count_if(row, [&](int32_t id) { return own.contains(id); });
    own_count += hits;
    routing.choices.insert(routing.choices.end(), row.begin(), row.end());
    if (hits > 0) routing.own_choices.insert(routing.own_choices.end(), row.begin(), row.end());
  }
  const auto choices = static_cast<double>(routing.choices.size());
  routing.hit_rate = static_cast<double>(routing.own_choices.size()) / choices;
  routing.skew = static_cast<double>(own_count * std::ssize(logits)) /
                 (choices * static_cast<double>(std::max<int64_t>(own.size(), 1)));
  return routing;
}

}  // namespace

SyntheticRouting make_routing(const Program& program, const op::Route& route, Range own_experts,
                              double skew) {
  constexpr int kHalvings = 10;
  float low = -4;  // Both are the gain's logarithm.
  float high = 4;
  for (int i = 0; i < kHalvings && skew != 1; ++i) {
    const float middle = (low + high) / 2;
    const SyntheticRouting trial =
        route_tokens(program, route, own_experts, std::exp2(middle), kTokensWhileSearching);
    (trial.skew < skew ? low : high) = middle;
  }
  return route_tokens(program, route, own_experts, std::exp2((low + high) / 2), kTokens);
}

}  // namespace lockstep
