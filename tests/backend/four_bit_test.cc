// Products with the four-bit formats that checkpoints are published in.
#include <fmt/core.h>

#include "backend/compare.h"
#include "backend/expert_cases.h"

namespace lockstep::test {
namespace {

void check_four_bit_linear(const Platform& platform, const WeightFormat& format, int64_t n,
                           int64_t k, const std::vector<int32_t>& row_counts) {
  Bench bench(platform, fmt::format("{}, n {}, k {}", describe(format), n, k),
              steps_of(row_counts));
  bench.add("linear",
            op::Linear{bench.input(k), fitted_matrix(bench, 1, n, k, format), bench.output(n)});
  bench.check_all();
}

TEST_P(Ops, FourBitLinear) {
  for (const WeightFormat& format : kFourBitFormats) {
    check_four_bit_linear(GetParam(), format, 72, 256, {1, 2, 8, 17, 100});
    check_four_bit_linear(GetParam(), format, 37, 160, {1, 9});
    check_four_bit_linear(GetParam(), format, 8, 32, {3});
  }
}

TEST_P(Ops, Int4KeepsScalesOfAnyTypeOnTheCpu) {
  for (const ScaleType type : {ScaleType::kFloat16, ScaleType::kFloat32}) {
    const ScaleType held = on_cpu() ? type : ScaleType::kBfloat16;
    check_four_bit_linear(GetParam(), {Element::kInt4, 1, 64, held, true}, 40, 192, {1, 7});
  }
}

// On CUDA these split k among one to sixteen warps. The last takes the tall kernel.
TEST_P(LargeOps, FourBitLinearOfManyShapes) {
  for (const WeightFormat& format : kFourBitFormats) {
    check_four_bit_linear(GetParam(), format, 40, 7168, {1, 5});
    check_four_bit_linear(GetParam(), format, 264, 1184, {2});
    check_four_bit_linear(GetParam(), format, 48, 14368, {3});
    if (on_cpu()) continue;
    check_four_bit_linear(GetParam(), format, 264, 512, {8, 64});
    check_four_bit_linear(GetParam(), format, 2056, 1184, {65, 130});
    check_four_bit_linear(GetParam(), format, 9008, 128, {530});
  }
}

struct FourBitMixture {
  int64_t hidden = 0;
  int64_t width = 0;
  int32_t experts = 0;  // The rank holds all but the first.
  WeightFormat routed;
  WeightFormat shared;
  int32_t top_k = 2;
};

void check_four_bit_experts(const Platform& platform, const FourBitMixture& m,
                            const std::vector<int32_t>& row_counts) {
  Bench bench(platform,
              fmt::format("{} experts of {} x {} in {}, shared in {}", m.experts, m.width, m.hidden,
                          describe(m.routed), describe(m.shared)),
              steps_of(row_counts));
  const auto mlp = [&](int64_t count, const WeightFormat& format) {
    return op::MlpWeights{fitted_matrix(bench, 2 * count, m.width, m.hidden, format),
                          fitted_matrix(bench, count, m.hidden, m.width, format)};
  };
  const Choices choices = random_choices(bench, m.top_k, {0, m.experts});
  bench.add("experts", op::Experts{bench.input(m.hidden), choices.experts, choices.weights,
                                   mlp(m.experts - 1, m.routed), mlp(1, m.shared),
                                   bench.output(m.hidden, 7), 1, m.experts - 1});
  bench.check_all();
}

TEST_P(Ops, FourBitExperts) {
  for (const WeightFormat& format : kFourBitFormats) {
    check_four_bit_experts(GetParam(), {128, 32, 4, format, format}, {1, 9, 40});
    check_four_bit_experts(GetParam(), {96, 160, 3, format, {}}, {2, 17});
  }
}

// On CUDA, a block of the tall kernel then takes several items, of both heights.
TEST_P(LargeOps, FourBitExpertsWithManyRows) {
  check_four_bit_experts(GetParam(), {256, 128, 3, kNvfp4, kMxfp4}, {210});
  if (on_cpu()) return;
  Platform small = GetParam();
  small.multiprocessors = 3;
  for (const WeightFormat& format : kFourBitFormats) {
    check_four_bit_experts(small, {544, 256, 9, format, format}, {16, 290, 620});
  }
  check_four_bit_experts(GetParam(), {7168, 256, 5, kKimiInt4, {}}, {1, 8, 70});
}

// One kernel does the second product and mixes, up to three rows here. With few multiprocessors
// each of its warps takes many steps.
TEST_P(Cuda, FourBitExpertsOfFewTokens) {
  Platform small = GetParam();
  small.multiprocessors = 60;
  for (const WeightFormat& format : kFourBitFormats) {
    check_four_bit_experts(GetParam(), {160, 288, 12, format, format, 9}, {1, 2, 3, 4});
  }
  check_four_bit_experts(small, {7168, 160, 5, kNvfp4, kNvfp4, 3}, {1, 4});
}

// As in V4.
TEST_P(Ops, FourBitExpertsBesideASharedOneInFp8) {
  Bench bench(GetParam(), "", steps_of({1, 4, 11}));
  const op::MlpWeights routed{fitted_matrix(bench, 6, 128, 384, kMxfp4W4A8),
                              fitted_matrix(bench, 3, 384, 128, kMxfp4W4A8)};
  const op::MlpWeights shared{bench.fp8_matrix(256, 384), bench.fp8_matrix(384, 128)};
  const Choices choices = random_choices(bench, 2, {0, 4});
  const BufferId out =
      bench.activation(Bench::Role::kOutput, "out", 384,
                       {.roundings = 7, .fp8_roundings = GetParam().deterministic ? 4 : 0});
  bench.add("experts", op::Experts{bench.input(384), choices.experts, choices.weights, routed,
                                   shared, out, 1, 3});
  bench.check_all();
}

// On Hopper, the shared expert's first product then has the router's launch, and its second runs
// beside other kernels.
TEST_P(Cuda, FourBitExpertsAfterTheirRouter) {
  constexpr int64_t kHidden = 1152;
  Platform platform = GetParam();
  platform.multiprocessors = 4;  // So that the routed experts take both of their kernels.
  for (const bool fp8 : {false, true}) {
    Bench bench(platform, fp8 ? "as V4" : "as Kimi", steps_of({1, 3, 7, 12, 30, 64, 65}));
    const BufferId in = bench.input(kHidden);
    const auto output = [&](const char* name, int64_t cols, const Bench::Spec& spec) {
      return bench.activation(Bench::Role::kOutput, name, cols, spec);
    };
    const BufferId ids = output("experts", 2, {.dtype = DType::kI32});
    const BufferId weights = output("weights", 2, {.dtype = DType::kF32});
    const WeightFormat format = fp8 ? kMxfp4W4A8 : kKimiInt4;
    const int64_t width = fp8 ? 128 : 64;
    const op::MlpWeights routed{fitted_matrix(bench, 12, width, kHidden, format),
                                fitted_matrix(bench, 6, kHidden, width, format)};
    const op::MlpWeights shared =
        fp8 ? op::MlpWeights{bench.fp8_matrix(256, kHidden), bench.fp8_matrix(kHidden, 128)}
            : bench.mlp(kHidden, 136);
    bench.add("route", op::Route{in, bench.matrix(12, kHidden), {}, ids, weights});
    bench.add(
        "experts",
        op::Experts{in, ids, weights, routed, shared,
                    output("out", kHidden, {.roundings = 7, .fp8_roundings = fp8 ? 4 : 0}), 3, 6});
    bench.check_all();
  }
}

// Where the CPU has bfloat16 products, it must not use them for the shared expert alone.
TEST_P(Ops, FourBitExpertsBesideBfloat16Products) {
  Platform platform = GetParam();
  platform.bf16_products = true;
  check_four_bit_experts(platform, {96, 32, 3, kKimiInt4, {}}, {5});
}

// As --load-format dummy does it, in pieces.
TEST_P(Ops, FourBitWeightsAreFilledWithTheSameCodesEverywhere) {
  constexpr int64_t kSize = 64;
  constexpr uint64_t kKey = 9;
  Bench bench(GetParam(), "", steps_of({kSize}));
  const BufferId identity = bench.input(kSize);
  for (int64_t i = 0; i < kSize * kSize; ++i) bench[identity].values[i] = i % (kSize + 1) == 0;
  const BufferId weight = bench.four_bit_matrix(kSize, kSize, kMxfp4);
  const BufferId out = bench.output(kSize);
  bench.add("linear", op::Linear{identity, weight, out});
  bench.load_with([&](WeightSink& sink) {
    for (const Range rows : {Range{24, 40}, Range{0, 24}}) {
      sink.fill_random({weight, rows.begin, rows.size(), 32}, {kKey, rows.begin * 96, 96});
      sink.fill_random({bench.buffer(weight).scales, rows.begin, rows.size(), 1},
                       {.mean = rows.begin == 0 ? 128.0F : 129.0F});
    }
  });
  Matrix want{kSize, std::vector<float>(kSize * kSize)};
  for (int64_t row = 0; row < 40; ++row) {
    for (int64_t col = 0; col < 32; ++col) {
      want[col][row] = (row < 24 ? 2.0F : 4.0F) *
                       kE2M1Values[random_codes(kKey, row * 12 + col / 8) >> col % 8 * 4 & 15];
    }
  }
  bench.prepare(bench.batches()[0]);
  bench.submit(bench.batches()[0]);
  bench.collect();
  EXPECT_EQ(compare_values(bench.read(out, kSize), want, kSize, {GetParam().activations}), "");
}

}  // namespace
}  // namespace lockstep::test
