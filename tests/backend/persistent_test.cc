#include <fmt/core.h>

#include <set>

#include "backend/expert_cases.h"

// The persistent products of few rows. They are chosen for many weights for each multiprocessor, so
// the cases pretend that there are few of those. Each number cuts the items in other places.
namespace lockstep::test {
namespace {

using enum Bench::Role;

constexpr std::array kMultiprocessors = {3, 7};

Platform with_multiprocessors(Platform platform, int32_t count) {
  platform.multiprocessors = count;
  return platform;
}

// These kernels leave the input in bfloat16, but deterministic mode takes one that rounds it.
BufferId fp8_output(Bench& bench, const Platform& platform, int64_t cols, Bench::Spec spec) {
  if (!platform.deterministic) spec.fp8_roundings = 0;
  return bench.activation(kOutput, "out", cols, spec);
}

TEST_P(Cuda, PersistentFp8Linear) {
  for (const int32_t count : kMultiprocessors) {
    Bench bench(with_multiprocessors(GetParam(), count), std::to_string(count),
                steps_of({1, 8, 3}));
    const BufferId in = bench.input(2944);
    const auto output = [&](int64_t cols, DType dtype = DType::kBF16) {
      return fp8_output(bench, GetParam(), cols,
                        {.dtype = dtype, .roundings = dtype == DType::kBF16, .fp8_roundings = 1});
    };
    for (const int32_t block_rows : {8, 128}) {
      const BufferId weight = bench.fp8_matrix(1096, 2944, {.rows = block_rows});
      bench.add("linear", op::Linear{in, weight, output(1096)});
      bench.add("to float32", op::Linear{in, weight, output(1096, DType::kF32)});
    }
    bench.add("grouped",
              op::Linear{bench.input(4 * 2944), bench.fp8_matrix(1024, 2944), output(1024)});
    bench.check_all();
  }
}

// With up to 64 rows, the shared expert has several tiles, and so have a few of the others. In one
// case it is wider than they.
TEST_P(Cuda, PersistentFp8Experts) {
  for (const int32_t count : kMultiprocessors) {
    Bench bench(with_multiprocessors(GetParam(), count), std::to_string(count),
                steps_of({3, 8, 17, 48}));
    const auto mlp = [&](int64_t experts, int64_t width) {
      return op::MlpWeights{bench.fp8_matrix(experts * 2 * width, 2048),
                            bench.fp8_matrix(experts * 2048, width)};
    };
    const Choices choices = random_choices(bench, 2, {0, 25});
    bench.add("experts",
              op::Experts{bench.input(2048), choices.experts, choices.weights, mlp(24, 128),
                          mlp(1, count == kMultiprocessors[0] ? 128 : 256),
                          fp8_output(bench, GetParam(), 2048, {.roundings = 7, .fp8_roundings = 4}),
                          1, 24});
    bench.check_all();
  }
}

TEST_P(Cuda, PersistentFourBitLinear) {
  for (const WeightFormat& format : kFourBitFormats) {
    for (const int32_t count : kMultiprocessors) {
      Bench bench(with_multiprocessors(GetParam(), count),
                  fmt::format("{} on {}", describe(format), count),
                  count == kMultiprocessors.back() ? steps_of({1, 12, 20, 30, 40, 50, 90, 250})
                                                   : steps_of({1, 30, 70}));
      const int64_t k = format.block_cols > kFourBitColumnUnit ? 2688 : 2720;
      bench.add("linear", op::Linear{bench.input(k), fitted_matrix(bench, 1, 1040, k, format),
                                     bench.output(1040)});
      bench.check_all();
    }
  }
}

// Each height of tile has instructions of its own.
TEST_P(Cuda, DeterministicFourBitRowsDoNotDependOnTheBatch) {
  Platform platform = GetParam();
  platform.deterministic = true;
  Bench bench(platform, "", steps_of({1, 12, 20, 30, 40, 50, 90, 250}));
  const BufferId out = bench.output(272);
  bench.add("linear",
            op::Linear{bench.input(2048), fitted_matrix(bench, 1, 272, 2048, kKimiInt4), out});
  std::set<std::vector<float>> first_rows;
  for (const Batch& batch : bench.batches()) {
    bench.check(batch);
    first_rows.insert(bench.read(out, 1).values);
  }
  EXPECT_EQ(first_rows.size(), 1);
}

// The shared expert is in the same launch, in another format, or wider.
TEST_P(Cuda, PersistentFourBitExperts) {
  constexpr int64_t kHidden = 2048;
  for (const WeightFormat& format : kFourBitFormats) {
    Bench bench(with_multiprocessors(GetParam(), 7), describe(format), steps_of({1, 9, 70, 200}));
    const auto mlp = [&](int64_t count, int64_t width, const WeightFormat& own) {
      return op::MlpWeights{fitted_matrix(bench, 2 * count, width, kHidden, own),
                            fitted_matrix(bench, count, kHidden, width, own)};
    };
    const BufferId in = bench.input(kHidden);
    const Choices choices = random_choices(bench, 2, {0, 6});
    const op::MlpWeights routed = mlp(5, 160, format);
    for (const op::MlpWeights& shared :
         {mlp(1, 160, format), mlp(1, 64, {}), mlp(1, 256, format)}) {
      bench.add("experts", op::Experts{in, choices.experts, choices.weights, routed, shared,
                                       bench.output(kHidden, 7), 1, 5});
    }
    bench.check_all();
  }
}

// Blocks get shares of equal cost, which grows with a tile's rows. One block has more shares than a
// warp looks up at once, and many blocks cut an item into many parts.
TEST_P(Cuda, PersistentFourBitExpertsOfUnevenHeights) {
  constexpr int64_t kHidden = 2048;
  constexpr int64_t kExperts = 6;
  for (const int32_t count : {1, 5, 40}) {
    Bench bench(with_multiprocessors(GetParam(), count), fmt::format("on {}", count),
                steps_of({96, 120}));
    const auto mlp = [&](int64_t experts) {
      return op::MlpWeights{fitted_matrix(bench, 2 * experts, 512, kHidden, kNvfp4),
                            fitted_matrix(bench, experts, kHidden, 512, kNvfp4)};
    };
    const Choices choices = random_choices(bench, 2, {2, kExperts});
    Matrix& chosen = bench[choices.experts];
    for (int64_t row = 0; row < chosen.rows(); ++row) chosen[row][0] = row % 20 == 0 ? 1 : 0;
    bench.add("experts", op::Experts{bench.input(kHidden), choices.experts, choices.weights,
                                     mlp(kExperts), mlp(1), bench.output(kHidden, 7), 0, kExperts});
    bench.check_all();
  }
}

}  // namespace
}  // namespace lockstep::test
