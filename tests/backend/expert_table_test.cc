#include <algorithm>

#include "backend/expert_cases.h"

// Mapping logical experts to physical ones, and moving those.
namespace lockstep::test {
namespace {

TEST_P(Ops, ChoicesTakeTheReplicasInTurnAndAreCounted) {
  Bench bench(GetParam(), "4 experts in 7 places on 3 ranks", steps_of({1, 300, 7}));
  const BufferId table = bench.state("table", 2, 12);
  std::ranges::copy(std::vector<float>{0, 1, 4, 6, 7, /**/ 5, 0, 3, 6, 1, 4, 2}, bench[table][1]);
  const BufferId experts =
      bench.activation(Bench::Role::kUpdated, "experts", 2, {.dtype = DType::kI32});
  for (int64_t i = 0; i < std::ssize(bench[experts].values); ++i) {
    bench[experts].values[i] = static_cast<float>(random_bits(0, i) % 4);
  }
  bench.add("map", op::MapExperts{experts, table, bench.state("loads", 2, 4 + 3), 1, 4, 3, 5});
  bench.check_all();
}

// Expert 12 takes the place of expert 10, and then all compute.
template <class MakeMatrix>
void check_move(const Platform& platform, const char* label, int64_t hidden, int64_t width,
                int fp8_roundings, MakeMatrix matrix) {
  constexpr int32_t kCount = 3;
  Bench bench(platform, label, steps_of({9}));
  const op::MlpWeights weights{matrix(bench, kCount * 2 * width, hidden),
                               matrix(bench, kCount * hidden, width)};
  const op::HeldExperts held{{{}, weights}, 4, 10, kCount};
  const BufferId staged =
      bench.activation(Bench::Role::kScratch, "staged", 3 * width * hidden + 64,
                       {.rows = Rows::kFixed, .dtype = DType::kI32, .capacity = 1});
  bench.add("export", op::ExportExpert{held, staged});
  bench.add("import", op::ImportExpert{held, staged, bench.state("table", 2, 3 + 1 + 5), 3});
  const Choices choices = random_choices(bench, 2, {10, 13});
  const BufferId out = bench.activation(Bench::Role::kOutput, "out", hidden,
                                        {.roundings = 8, .fp8_roundings = fp8_roundings});
  bench.add(
      "experts",
      op::Experts{
          bench.input(hidden), choices.experts, choices.weights, weights, {}, out, 10, kCount});
  bench.batches()[0].move = ExpertMove{5, {{12, 10}}, {2, 0, 2, 1, 0}};
  bench.check_all();
}

TEST_P(Ops, AMovedExpertComputesAsItsSource) {
  check_move(GetParam(), "plain", 72, 24, 0,
             [](Bench& bench, int64_t rows, int64_t cols) { return bench.matrix(rows, cols); });
  check_move(GetParam(), "FP8", 256, 128, 3,
             [](Bench& bench, int64_t rows, int64_t cols) { return bench.fp8_matrix(rows, cols); });
  for (const WeightFormat& format :
       {kNvfp4, WeightFormat{Element::kInt4, 1, 64, ScaleType::kBfloat16, true}}) {
    check_move(GetParam(), "four bits", 128, 64, 0, [&](Bench& bench, int64_t rows, int64_t cols) {
      return bench.four_bit_matrix(rows, cols, format);
    });
  }
}

}  // namespace
}  // namespace lockstep::test
