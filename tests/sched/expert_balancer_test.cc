#include "sched/expert_balancer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "base/error.h"

namespace lockstep {
namespace {

int rank_holding(const LayerPlacement& placement, int ranks, int physical) {
  int rank = 0;
  while (!split(std::ssize(placement), ranks, rank).contains(physical)) ++rank;
  return rank;
}

double imbalance_of(const LayerPlacement& placement, const std::vector<int64_t>& tokens,
                    int ranks) {
  std::vector<double> loads(ranks);
  for (int i = 0; i < std::ssize(placement); ++i) {
    loads[rank_holding(placement, ranks, i)] +=
        static_cast<double>(tokens[placement[i]]) /
        static_cast<double>(std::ranges::count(placement, placement[i]));
  }
  return std::ranges::max(loads) * ranks / std::accumulate(loads.begin(), loads.end(), 0.0);
}

// Carries out the copies as ranks would, and checks all that a step relies on.
void expect_a_valid_step(const LayerPlacement& before, const std::vector<ExpertCopy>& copies,
                         const LayerPlacement& after, int ranks) {
  LayerPlacement weights = before;
  std::set<int> senders;
  std::set<int> receivers;
  for (const auto [from, to] : copies) {
    weights[to] = before[from];
    EXPECT_TRUE(senders.insert(rank_holding(before, ranks, from)).second);
    EXPECT_TRUE(receivers.insert(rank_holding(before, ranks, to)).second);
    EXPECT_NE(rank_holding(before, ranks, from), rank_holding(before, ranks, to));
  }
  EXPECT_EQ(weights, after);
  EXPECT_EQ(std::set(after.begin(), after.end()), std::set(before.begin(), before.end()));
}

struct Shape {
  int experts;
  int physical;
  int ranks;
};

TEST(ExpertSearch, EvensOutSkewedLoadsInStepsThatCanAllServe) {
  for (const auto [experts, physical, ranks] :
       {Shape{256, 288, 32}, Shape{256, 288, 72}, Shape{64, 83, 16}}) {
    for (int seed = 0; seed < 2; ++seed) {
      SCOPED_TRACE(testing::Message() << ranks << " ranks, seed " << seed);
      // Zipf's law, with the experts in any order.
      std::vector<int64_t> tokens;
      for (int i = 1; i <= experts; ++i) tokens.push_back(std::llround(1e6 / std::pow(i, 0.8)));
      std::ranges::shuffle(tokens, std::mt19937(seed));
      LayerPlacement placement = default_placement(experts, physical, ranks);
      EXPECT_GT(imbalance_of(placement, tokens, ranks), 2);
      for (int step = 0;; ++step) {
        ASSERT_LT(step, kMostImprovements);
        const LayerPlacement before = placement;
        const std::vector<ExpertCopy> copies = improve_placement(placement, tokens, {ranks, 8});
        expect_a_valid_step(before, copies, placement, ranks);
        if (copies.empty()) break;
      }
      EXPECT_LT(imbalance_of(placement, tokens, ranks), 1.2);
    }
  }
}

TEST(ExpertSearch, GivesNoRankTwoOfAFewBusyExperts) {
  std::vector<int64_t> tokens(16);
  std::fill_n(tokens.begin() + 4, 4, 2500);
  LayerPlacement placement = default_placement(16, 32, 16);
  for (int step = 0; step < kMostImprovements; ++step)
    improve_placement(placement, tokens, {16, 8});
  EXPECT_DOUBLE_EQ(imbalance_of(placement, tokens, 16), 1);
}

TEST(ExpertSearch, LeavesNoiseAlone) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector<int64_t> tokens(256);
  for (int64_t& count : tokens) count = std::poisson_distribution(4000)(random);
  LayerPlacement placement = default_placement(256, 256, 32);
  EXPECT_TRUE(improve_placement(placement, tokens, {32, 8}).empty());
}

TEST(ExpertSearch, PrefersARankOfTheSameNode) {
  LayerPlacement placement = default_placement(8, 8, 4);
  const std::vector<ExpertCopy> copies = improve_placement(
      placement, std::vector<int64_t>{900, 900, 150, 150, 100, 100, 500, 500}, {4, 2});
  ASSERT_FALSE(copies.empty());
  EXPECT_EQ(copies[0].to / 2, 1);
}

// One layer, with four experts on two ranks.
class Balancer : public ::testing::Test {
 protected:
  // Steps until it asks, and then has rank 0 report these counts so far.
  int report(std::vector<uint32_t> counts) {
    int steps = 1;
    while (!balancer_.on_step()) ++steps;
    balancer_.on_loads({0}, {std::move(counts)});
    balancer_.on_loads({1}, {});
    return steps;
  }

  ExpertBalancer balancer_{{.lanes = 2, .balancing = {4, 150, 1}, .stage_layers = {{0, 1}}},
                           {{0, 1, 2, 3}}};
};

TEST_F(Balancer, ShowsLoadsAndMovesOnlyAfterItsInterval) {
  EXPECT_EQ(report({300, 300, 100, 100, /**/ 600, 200}), 100);
  EXPECT_EQ(balancer_.status().rank_loads, (std::vector{1.5, 0.5}));
  EXPECT_EQ(balancer_.status().imbalance, 1.5);
  EXPECT_FALSE(balancer_.next_move(true));

  EXPECT_EQ(report({600, 600, 200, 200, /**/ 1200, 400}), 50);
  const std::optional<ExpertMove> move = balancer_.next_move(false);
  ASSERT_TRUE(move);
  EXPECT_EQ(move->placement, (LayerPlacement{2, 1, 0, 3}));
  EXPECT_EQ(balancer_.placement()[0], move->placement);
  EXPECT_EQ(balancer_.status().moved_experts, 2);
  EXPECT_FALSE(balancer_.next_move(true));
}

TEST_F(Balancer, CountsAcrossAWrapAndARestart) {
  report({0, 0, 0, 0, /**/ UINT32_MAX - 9, 0});
  report({0, 0, 0, 0, /**/ 20, 10});
  EXPECT_EQ(balancer_.status().rank_loads, (std::vector{1.5, 0.5}));
  balancer_.begin_epoch();
  report({0, 0, 0, 0, /**/ 5, 15});
  EXPECT_EQ(balancer_.status().rank_loads, (std::vector{0.5, 1.5}));
}

TEST_F(Balancer, RefusesLoadsThatNobodyAskedFor) {
  EXPECT_THROW(balancer_.on_loads({0}, {}), Error);
  EXPECT_THROW(report({1, 2, 3}), Error);
}

}  // namespace
}  // namespace lockstep
