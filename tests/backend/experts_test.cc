#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "backend/expert_cases.h"

namespace lockstep::test {
namespace {

using enum Bench::Role;
using enum op::Scoring;

struct Router {
  const char* name = "";
  int64_t experts = 0;
  int64_t top_k = 0;
  bool bias = false;
  op::Route rule;
};

std::vector<Router> routers() {
  return {{"V2-Lite", 64, 6},
          {"V2", 160, 6, false, {.groups = 8, .groups_kept = 3, .scale = 16}},
          {"V3",
           256,
           8,
           true,
           {.scoring = kSigmoid,
            .groups = 8,
            .groups_kept = 4,
            .group_top = 2,
            .renormalise = true,
            .scale = 2.5F}},
          {"K2", 384, 8, true, {.scoring = kSigmoid, .renormalise = true}},
          {"V4", 256, 6, true, {.scoring = kSqrtSoftplus, .renormalise = true, .scale = 1.5F}},
          {"renormalised softmax", 40, 8, false, {.renormalise = true}},
          {"all of a few", 3, 3}};
}

op::Route add_route(Bench& bench, const Router& router, int64_t hidden, BufferId given = {}) {
  op::Route route = router.rule;
  route.given = given;
  route.in = bench.input(hidden);
  route.weight = bench.matrix(router.experts, hidden);
  // Low enough to make ranks negative, which must still beat the experts of a dropped group.
  if (router.bias) route.bias = bench.vector(router.experts, -2, 0.1F);
  route.experts = bench.activation(kOutput, "experts", router.top_k, {.dtype = DType::kI32});
  route.weights = bench.activation(kOutput, "weights", router.top_k, {.dtype = DType::kF32});
  bench.add("route", route);
  return route;
}

TEST_P(Ops, Route) {
  for (const Router& router : routers()) {
    Bench bench(GetParam(), router.name, steps_of({1, 2, 8, 17, 100, 1030}));
    add_route(bench, router, on_cpu() ? 37 : 88);
    bench.check_all();
    Bench wide(GetParam(), router.name, steps_of({1, 3, 33}));
    add_route(wide, router, 2048);
    wide.check_all();
  }
}

TEST_P(Ops, RouteWeighsTheExpertsThatItIsGiven) {
  const Router hashed{
      "", 384, 6, false, {.scoring = kSqrtSoftplus, .renormalise = true, .scale = 2.5F}};
  for (const int64_t hidden : {88, 2048}) {
    Bench bench(GetParam(), "", steps_of({1, 8, 17, hidden < 100 ? 300 : 33}));
    add_route(bench, hashed, hidden, random_choices(bench, 6, {0, 384}).experts);
    bench.check_all();
  }
}

// exp() overflows in float32 from 89 on, and 1 + exp() rounds to 1 below -17.
TEST_P(Ops, RouteKeepsSoftplusExactFarFromZero) {
  Bench bench(GetParam(), "", steps_of({2}));
  const Router all{"", 8, 8, false, {.scoring = kSqrtSoftplus, .renormalise = true}};
  const op::Route route = add_route(bench, all, 16);
  std::ranges::fill(bench[route.weight].values, 0.0F);
  for (int64_t e = 0; e < 8; ++e) {
    bench[route.weight][e][e] = 1;
    bench[route.in][0][e] = static_cast<float>(16 * (e + 1));
    bench[route.in][1][e] = static_cast<float>(-20 - e);
  }
  bench.check_all();
}

TEST_P(Ops, RouteBreaksTiesByIndex) {
  for (const Router& router : routers()) {
    Bench bench(GetParam(), router.name, steps_of({2, 70}));
    const op::Route route = add_route(bench, router, 16);
    // Five kinds of expert with exact logits; in row 0 they are all alike.
    Matrix& weight = bench[route.weight];
    std::ranges::fill(weight.values, 0.0F);
    for (int64_t e = 0; e < router.experts; ++e) weight[e][e % 5] = 1;
    std::fill_n(bench[route.in][0], 16, 0.0F);
    if (router.bias) std::ranges::fill(bench[route.bias].values, 0.25F);
    bench.check_all();
  }
}

TEST_P(Ops, RouteGivesValidExpertsForNanScores) {
  for (const Router& router : routers()) {
    Bench bench(GetParam(), router.name, steps_of({3}));
    const op::Route route = add_route(bench, router, 16);
    bench[route.in][0][3] = NAN;
    bench[route.in][1][3] = INFINITY;
    bench[route.weight][1][0] = NAN;
    bench.prepare(bench.batches()[0]);
    bench.submit(bench.batches()[0]);
    bench.collect();
    const Matrix experts = bench.read(route.experts, 3);
    for (int64_t r = 0; r < 3; ++r) {
      const std::set<float> ids(experts[r], experts[r] + router.top_k);
      EXPECT_TRUE(std::ssize(ids) == router.top_k && *ids.begin() >= 0 &&
                  *ids.rbegin() < router.experts)
          << router.name << ", row " << r << ": " << ::testing::PrintToString(ids);
    }
  }
}

struct Mixture {
  int64_t hidden = 0;
  int64_t width = 0;
  int64_t shared_width = 0;
  int64_t top_k = 0;
  Range chosen;  // Rows choose among these experts,
  Range held;    // and the rank holds these.
  Rows rows = Rows::kTokens;
  int32_t round_rows = op::Experts{}.round_rows;
};

op::Experts add_experts(Bench& bench, const Mixture& m) {
  const BufferId in = bench.input(m.hidden, m.rows);
  const Choices choices = random_choices(bench, m.top_k, m.chosen, m.rows);
  // As for an MLP, and each expert's output and its weighted form may be rounded too.
  const op::Experts op{
      .in = in,
      .experts = choices.experts,
      .weights = choices.weights,
      .routed = bench.mlp(m.hidden, m.width, m.held.size()),
      .shared = m.shared_width > 0 ? bench.mlp(m.hidden, m.shared_width) : op::MlpWeights{},
      .out = bench.output(m.hidden, 7, m.rows),
      .first_expert = static_cast<int32_t>(m.held.begin),
      .count = static_cast<int32_t>(m.held.size()),
      .round_rows = m.round_rows};
  bench.add("experts", op);
  return op;
}

void check_experts(const Platform& platform, const Mixture& m,
                   const std::vector<int32_t>& row_counts) {
  Bench bench(platform,
              fmt::format("hidden {}, width {}, shared {}, top {} of {}..{}, holding {}..{}",
                          m.hidden, m.width, m.shared_width, m.top_k, m.chosen.begin, m.chosen.end,
                          m.held.begin, m.held.end),
              steps_of(row_counts));
  add_experts(bench, m);
  bench.check_all();
}

TEST_P(Ops, Experts) {
  check_experts(GetParam(), {72, 88, 176, 2, {0, 8}, {0, 8}},
                {1, 2, 3, 8, 16, 17, 64, 100, 256, 300, 1030, 5});
  check_experts(GetParam(), {128, 64, 0, 6, {0, 64}, {0, 64}}, {1, 8, 64, 300});
  check_experts(GetParam(), {576, 688, 88, 2, {0, 3}, {0, 3}}, {1, 17});
  if (on_cpu()) check_experts(GetParam(), {13, 8, 24, 3, {0, 5}, {0, 5}}, {1, 7, 100});
}

TEST_P(Ops, ExpertsAtRealWidths) {
  check_experts(GetParam(), {2048, 1408, 704, 2, {0, 3}, {0, 2}}, {1, 12});
}

TEST_P(Ops, ExpertsWithEveryRowOnOne) {
  check_experts(GetParam(), {64, 88, 0, 1, {5, 6}, {0, 8}}, {1, 17, 300, 1030});
}

TEST_P(Ops, ExpertsTakeManyRowsInRoundsWhateverTheRouting) {
  for (const Range chosen : {Range{0, 8}, Range{2, 4}}) {
    check_experts(GetParam(), {64, 88, 40, 2, chosen, {2, 6}, Rows::kTokens, 128},
                  {128, 129, 256, 257, 1030, 3});
  }
}

TEST_P(Ops, ExpertsOfOtherRanksAreLeftOut) {
  check_experts(GetParam(), {64, 88, 0, 8, {0, 256}, {96, 128}}, {1, 3, 64, 300});
  check_experts(GetParam(), {64, 88, 40, 2, {0, 8}, {6, 8}}, {1, 17, 300});
  check_experts(GetParam(), {64, 88, 0, 2, {0, 4}, {4, 8}}, {1, 100});
  check_experts(GetParam(), {64, 88, 40, 2, {4, 8}, {0, 4}}, {1, 100});
}

// The op that writes every row is checked against the reference, and the other against that.
TEST_P(Ops, ExpertsMayLeaveOutOnlyRowsThatChoseNone) {
  for (const int64_t top_k : {2, 10}) {
    Bench bench(GetParam(), std::to_string(top_k), steps_of({1, 40, 300, 700}));
    const op::Experts all = add_experts(bench, {64, 88, 0, top_k, {0, 40}, {6, 9}});
    op::Experts chosen = all;
    chosen.out = bench.activation(Bench::Role::kScratch, "chosen", 64, {});
    chosen.only_chosen_rows = true;
    bench.add("chosen", chosen);
    for (const Batch& batch : bench.batches()) {
      bench.check(batch);
      const Matrix want = bench.read(all.out, batch.extents.tokens);
      const Matrix got = bench.read(chosen.out, batch.extents.tokens);
      for (int64_t i = 0; i < std::ssize(want.values); ++i) {
        if (want.values[i] == 0) continue;
        ASSERT_EQ(got.values[i], want.values[i]) << "row " << i / want.cols;
      }
    }
  }
}

TEST_P(Ops, ExpertsTakeTheRowsOfACountedExchange) {
  Bench bench(GetParam(), "", {decodes(40), {}, decodes(1)});
  bench.batches()[0].extents.received = 3;
  bench.batches()[1].extents.received = 40;
  bench.batches()[2].extents.received = 17;
  add_experts(bench, {64, 88, 0, 2, {0, 8}, {2, 6}, Rows::kReceived});
  bench.check_all();
}

TEST_P(Ops, ExpertsServeOtherLanesWhileThisOneIsIdle) {
  Bench bench(GetParam(), "", {decodes(40), {}, {}});
  bench.batches()[0].extents.stage_tokens = 120;
  bench.batches()[1].extents.stage_tokens = 70;
  bench.batches()[2].extents.stage_tokens = 1;
  add_experts(bench, {64, 88, 40, 2, {0, 8}, {2, 6}, Rows::kStageTokens});
  bench.add("zero", op::Zero{bench.output(64, 0, Rows::kStageTokens)});
  bench.check_all();
}

}  // namespace
}  // namespace lockstep::test
