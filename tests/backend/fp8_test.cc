#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/attention_cases.h"
#include "backend/compare.h"
#include "backend/expert_cases.h"

// FP8 weights with block scales, and FP8 planes.
//
// CUDA may quantise the input of an FP8 product to E4M3, with a scale for each 128 values of a row,
// since that is what FP8 tensor cores take and how DeepSeek's models were trained. E4M3 has 4
// significant bits, so each time costs one rounding with u = 2^-4. The CPU gets no such allowance.
namespace lockstep::test {
namespace {

using enum Bench::Role;

// The input's rounding reaches the result through up and, magnified a little by silu, through the
// gate. Their product is then rounded for the second matrix.
constexpr int kMlpFp8Roundings = 4;

uint8_t to_fp8(float value) {
  uint8_t bits = 0;
  convert(&value, DType::kF32, &bits, DType::kF8E4M3, 1);
  return bits;
}

TEST(Fp8, RoundsToNearestEvenAndClamps) {
  EXPECT_EQ(f8e4m3_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(f8e4m3_to_float(0x7e), 448);
  for (uint8_t low = 0; low < 0x7e; ++low) {
    const float middle = (f8e4m3_to_float(low) + f8e4m3_to_float(low + 1)) / 2;
    EXPECT_EQ(to_fp8(std::nextafter(middle, 0.0F)), low);
    EXPECT_EQ(to_fp8(middle), low + low % 2);
    EXPECT_EQ(to_fp8(-std::nextafter(middle, 448.0F)), 0x80 + low + 1);
  }
  EXPECT_EQ(to_fp8(470), 0x7e);
  EXPECT_EQ(to_fp8(-INFINITY), 0xfe);
  EXPECT_EQ(to_fp8(NAN), 0x7f);
}

// Gives each group of 128 values a size of its own. With `exact`, quantising them changes nothing:
// they are E4M3 values, among them the largest, times a power of two.
BufferId grouped_input(Bench& bench, int64_t cols, bool exact) {
  const BufferId in = bench.input(cols);
  Matrix& values = bench[in];
  for (int64_t r = 0; r < values.rows(); ++r) {
    for (int64_t c = 0; c < cols; ++c) {
      float& value = values[r][c];
      if (exact) value = c % 128 == r % 8 ? 1.75F : f8e4m3_to_float(to_fp8(256 * value)) / 256;
      value = std::ldexp(value, static_cast<int>(random_bits(r, c / 128) % 3) - 1);
    }
  }
  return in;
}

void check_fp8_linear(const Platform& platform, int64_t n, int64_t k, const Blocks& blocks,
                      const std::vector<int32_t>& row_counts) {
  Bench bench(platform, fmt::format("n {}, k {}, blocks {} x {}", n, k, blocks.rows, blocks.cols),
              steps_of(row_counts));
  const BufferId weight = bench.fp8_matrix(n, k, blocks);
  bench.add("linear of exact inputs",
            op::Linear{grouped_input(bench, k, true), weight, bench.output(n, 1)});
  bench.add("linear",
            op::Linear{grouped_input(bench, k, false), weight,
                       bench.activation(kOutput, "out", n, {.roundings = 1, .fp8_roundings = 1})});
  bench.check_all();
}

TEST_P(Ops, Fp8Linear) {
  check_fp8_linear(GetParam(), 256, 256, {}, {1, 2, 3, 8, 16, 17, 64, 100, 256, 300, 1030, 5});
  check_fp8_linear(GetParam(), 128, 128, {.largest = 0x1p-6F}, {1, 70});  // Subnormal weights.
}

TEST_P(Ops, Fp8LinearWithPartialEdgeBlocks) {
  check_fp8_linear(GetParam(), 576, 256, {}, {1, 4, 17, 130});
  check_fp8_linear(GetParam(), 200, 320, {}, {1, 7, 33, 130});
  if (on_cpu()) check_fp8_linear(GetParam(), 171, 131, {}, {1, 2, 3, 4, 5, 67});
}

TEST_P(Ops, Fp8LinearWithSmallerBlocks) {
  check_fp8_linear(GetParam(), 192, 384, {64, 128}, {1, 17, 130});
  check_fp8_linear(GetParam(), 256, 192, {128, 64}, {1, 17, 130});
  if (!on_cpu()) return;
  check_fp8_linear(GetParam(), 137, 45, {4, 2}, {1, 9});
  check_fp8_linear(GetParam(), 5, 3, {1, 1}, {1, 9});
}

TEST_P(Ops, Fp8LinearWithAScaleForEachRow) {
  check_fp8_linear(GetParam(), 200, 272, {1, 128}, {1, 8, 17, 130});
  if (!on_cpu()) check_fp8_linear(GetParam(), 2056, 1024, {1, 128}, {3, 130});
}

// E4M3 values, of which the largest in each group is 1.25 times a power of two. A scale that is a
// power of two leaves them exact; one that brings the largest to 448 does not.
BufferId power_of_two_input(Bench& bench, int64_t cols) {
  const BufferId in = grouped_input(bench, cols, true);
  for (float& value : bench[in].values) {
    int exponent = 0;
    value = std::ldexp(std::clamp(std::frexp(value, &exponent), -0.625F, 0.625F), exponent);
  }
  return in;
}

TEST_P(Ops, Fp8LinearRoundsScalesToPowersOfTwo) {
  Bench bench(GetParam(), "", steps_of({1, 130, 4100}));
  const BufferId weight =
      bench.fp8_matrix(256, 256, {.input_scale_format = ScaleFormat::kPowerOfTwo});
  bench.add("linear", op::Linear{power_of_two_input(bench, 256), weight, bench.output(256, 1)});
  bench.check_all();
}

// Every gate is 32 and `up` is the identity, so the second product's input is exact as well.
TEST_P(LargeOps, Fp8ExpertsRoundScalesToPowersOfTwo) {
  constexpr int64_t kSize = 256;
  constexpr Blocks kBlocks{.input_scale_format = ScaleFormat::kPowerOfTwo};
  Bench bench(GetParam(), "", steps_of({40, on_cpu() ? 70 : 4100}));
  const BufferId in = power_of_two_input(bench, kSize);
  for (int64_t r = 0; r < bench[in].rows(); ++r) bench[in][r][9] = 1;
  const auto mlp = [&](int64_t experts) {
    const BufferId gate_up = bench.fp8_matrix(experts * 2 * kSize, kSize, kBlocks);
    std::ranges::fill(bench[bench.buffer(gate_up).scales].values, 1);
    std::ranges::fill(bench[gate_up].values, 0);
    for (int64_t r = 0; r < bench[gate_up].rows(); ++r) {
      const bool gate = r / kSize % 2 == 0;
      bench[gate_up][r][gate ? 9 : r % kSize] = gate ? 32 : 1;
    }
    return op::MlpWeights{gate_up, bench.fp8_matrix(experts * kSize, kSize, kBlocks)};
  };
  const Choices choices = random_choices(bench, 2, {0, 5});
  bench.add("experts", op::Experts{.in = in,
                                   .experts = choices.experts,
                                   .weights = choices.weights,
                                   .routed = mlp(5),
                                   .shared = mlp(1),
                                   .out = bench.output(kSize, 7),
                                   .count = 5});
  bench.check_all();
}

// On Hopper the norm rounds for all three, and the experts gather its codes.
TEST_P(LargeOps, Fp8ProductsShareTheRoundedOutputOfANorm) {
  for (const int64_t hidden : {256, 448}) {
    Bench bench(GetParam(), fmt::format("hidden {}", hidden),
                steps_of({1, 9, 40, 130, on_cpu() ? 5 : 2100, 17}));
    const BufferId normed = bench.output(hidden);
    bench.add("norm",
              op::Norm{grouped_input(bench, hidden, false), bench.vector(hidden), normed, 0.1F});
    const auto output = [&](int roundings, int fp8_roundings) {
      return bench.activation(kOutput, "out", hidden,
                              {.roundings = roundings, .fp8_roundings = fp8_roundings});
    };
    const auto mlp = [&](int64_t experts) {
      return op::MlpWeights{bench.fp8_matrix(experts * 2 * 256, hidden),
                            bench.fp8_matrix(experts * hidden, 256, {64, 128})};
    };
    bench.add("linear", op::Linear{normed, bench.fp8_matrix(hidden, hidden), output(1, 1)});
    bench.add("mlp", op::Mlp{normed, mlp(1), output(5, kMlpFp8Roundings)});
    const Choices choices = random_choices(bench, 2, {0, 7});
    bench.add("experts", op::Experts{normed, choices.experts, choices.weights, mlp(5), mlp(1),
                                     output(7, kMlpFp8Roundings), 1, 5});
    bench.check_all();
  }
}

TEST_P(Ops, Fp8LinearToFloat32) {
  Bench bench(GetParam(), "", steps_of({1, 17, 130}));
  const Bench::Spec spec{.dtype = DType::kF32, .roundings = 1};
  bench.add("linear", op::Linear{grouped_input(bench, 256, true), bench.fp8_matrix(192, 256),
                                 bench.activation(kOutput, "out", 192, spec)});
  bench.check_all();
}

// As --load-format dummy does it.
TEST_P(Ops, Fp8WeightsAreFilledInPiecesAndTheRestIsZero) {
  constexpr int64_t kSize = 128;
  constexpr uint64_t kKey = 9;
  Bench bench(GetParam(), "", steps_of({kSize}));
  const BufferId identity = bench.input(kSize);
  for (int64_t i = 0; i < kSize * kSize; ++i) bench[identity].values[i] = i % (kSize + 1) == 0;
  const BufferId weight = bench.fp8_matrix(2 * kSize, kSize);
  const BufferId scales = bench.buffer(weight).scales;
  const BufferId out = bench.output(2 * kSize);
  bench.add("linear", op::Linear{identity, weight, out});
  bench.load_with([&](WeightSink& sink) {
    for (const Range rows : {Range{128, 200}, Range{0, 128}}) {
      sink.fill_random({weight, rows.begin, rows.size(), 96}, {kKey, rows.begin * 96, 96, 0, 128});
      sink.fill_random({scales, rows.begin / 128, 1, 1}, {.mean = 0.25F});
    }
  });
  Matrix want{2 * kSize, std::vector<float>(2 * kSize * kSize)};
  for (int64_t i = 0; i < 200 * 96; ++i) {
    want[i % 96][i / 96] = 0.25F * f8e4m3_to_float(to_fp8(128 * random_weight(kKey, i)));
  }
  bench.prepare(bench.batches()[0]);
  bench.submit(bench.batches()[0]);
  bench.collect();
  EXPECT_EQ(compare_values(bench.read(out, kSize), want, kSize, {GetParam().activations}), "");
}

TEST_P(LargeOps, Fp8LinearAtV3Widths) {
  check_fp8_linear(GetParam(), 576, 7168, {}, {1, 8, 70});    // kv_a_proj_with_mqa
  check_fp8_linear(GetParam(), 768, 1536, {}, {1, 32, 260});  // q_b_proj on 32 ranks
  check_fp8_linear(GetParam(), 7168, 512, {}, {1, 3, 66});    // o_proj on 32 ranks,
  check_fp8_linear(GetParam(), 128, 16384, {}, {1, 16, 70});  // and some rows of it whole
}

struct Fp8Mixture {
  int64_t hidden = 0;
  int64_t width = 0;
  int64_t shared_width = 0;
  int64_t top_k = 0;
  Range chosen;  // Rows choose among these experts,
  Range held;    // and the rank holds these.
};

// Blocks are as large as they can be with every matrix beginning on one.
op::MlpWeights fp8_mlp(Bench& bench, int64_t hidden, int64_t width, int64_t experts = 1) {
  const auto dividing = [](int64_t rows) { return static_cast<int32_t>(std::gcd(rows, 128)); };
  return {bench.fp8_matrix(experts * 2 * width, hidden, {dividing(width)}),
          bench.fp8_matrix(experts * hidden, width, {experts > 1 ? dividing(hidden) : 128})};
}

void check_fp8_mlp(const Platform& platform, int64_t hidden, int64_t width,
                   const std::vector<int32_t>& row_counts) {
  Bench bench(platform, fmt::format("hidden {}, width {}", hidden, width), steps_of(row_counts));
  const Bench::Spec spec{.roundings = 5, .fp8_roundings = kMlpFp8Roundings};
  bench.add("mlp", op::Mlp{bench.input(hidden), fp8_mlp(bench, hidden, width),
                           bench.activation(kOutput, "out", hidden, spec)});
  bench.check_all();
}

void check_fp8_experts(const Platform& platform, const Fp8Mixture& m,
                       const std::vector<int32_t>& row_counts) {
  Bench bench(platform,
              fmt::format("hidden {}, width {}, shared {}, top {}, holding {}", m.hidden, m.width,
                          m.shared_width, m.top_k, m.held.size()),
              steps_of(row_counts));
  const Choices choices = random_choices(bench, m.top_k, m.chosen);
  const Bench::Spec spec{.roundings = 7, .fp8_roundings = kMlpFp8Roundings};
  bench.add("experts",
            op::Experts{.in = bench.input(m.hidden),
                        .experts = choices.experts,
                        .weights = choices.weights,
                        .routed = fp8_mlp(bench, m.hidden, m.width, m.held.size()),
                        .shared = m.shared_width > 0 ? fp8_mlp(bench, m.hidden, m.shared_width)
                                                     : op::MlpWeights{},
                        .out = bench.activation(kOutput, "out", m.hidden, spec),
                        .first_expert = static_cast<int32_t>(m.held.begin),
                        .count = static_cast<int32_t>(m.held.size())});
  bench.check_all();
}

TEST_P(Ops, Fp8Mlp) {
  check_fp8_mlp(GetParam(), 256, 128, {1, 2, 8, 17, 64, 100, 300, 5});
  check_fp8_mlp(GetParam(), 320, 384, {1, 17, 70});
  if (on_cpu()) check_fp8_mlp(GetParam(), 141, 136, {1, 7});
}

TEST_P(Ops, Fp8Experts) {
  check_fp8_experts(GetParam(), {256, 128, 256, 2, {0, 8}, {0, 8}}, {1, 2, 8, 17, 64, 300, 5});
  check_fp8_experts(GetParam(), {320, 256, 128, 2, {0, 3}, {0, 3}}, {1, 17, 70});
  if (on_cpu()) check_fp8_experts(GetParam(), {141, 24, 136, 3, {0, 5}, {0, 5}}, {1, 7});
}

TEST_P(Ops, Fp8ExpertsWithAScaleForEachRow) {
  Bench bench(GetParam(), "", steps_of({2, 40}));
  const Choices choices = random_choices(bench, 2, {0, 3});
  const op::MlpWeights routed{bench.fp8_matrix(768, 272, {1}), bench.fp8_matrix(816, 128, {1})};
  bench.add("experts", op::Experts{bench.input(272),
                                   choices.experts,
                                   choices.weights,
                                   routed,
                                   {},
                                   bench.output(272, 7),
                                   0,
                                   3});
  bench.check_all();
}

TEST_P(Ops, Fp8ExpertsOfOneRankAmongMany) {
  check_fp8_experts(GetParam(), {128, 128, 0, 8, {0, 256}, {96, 128}}, {1, 3, 64, 300});
  check_fp8_experts(GetParam(), {128, 128, 0, 1, {5, 6}, {0, 8}}, {1, 17, 1030});
  check_fp8_experts(GetParam(), {128, 128, 128, 2, {4, 8}, {0, 4}}, {1, 100});
  check_fp8_experts(GetParam(), {128, 128, 0, 2, {0, 4}, {4, 8}}, {1, 100});
}

// With so many items, CUDA rounds the second product's input as the first one ends.
TEST_P(LargeOps, Fp8ExpertsWithWidePanels) {
  check_fp8_experts(GetParam(), {128, 256, 384, 2, {0, 70}, {3, 69}}, {17, 300});
  if (!on_cpu()) check_fp8_experts(GetParam(), {128, 512, 0, 4, {0, 16}, {0, 16}}, {770, 1100});
}

TEST_P(LargeOps, Fp8MlpsAtV3Widths) {
  check_fp8_mlp(GetParam(), 7168, 640, {1, 20});  // Dense, on 32 ranks.
  check_fp8_experts(GetParam(), {7168, 128, 128, 2, {0, 4}, {0, 3}},
                    {1, 8, 70});  // Sliced over 16 ranks.
  check_fp8_experts(GetParam(), {512, 2048, 0, 2, {0, 4}, {1, 3}},
                    {1, 8, 130});  // Whole, but for hidden.
}

template <class Shape>
void check_plane(Platform platform, const Shape& shape, const std::vector<Work>& steps) {
  platform.cache = DType::kF8E4M3;
  Bench bench(platform, fmt::format("{} heads", shape.heads), steps);
  const BufferId in = bench.input(shape.in_cols());
  const BufferId out = bench.output(shape.out_cols(), kAttentionRoundings);
  bench.add("attention", attention(bench, shape, in, out));
  bench.check_all();
}

std::vector<Work> plane_steps() {
  return {decodes(1),
          {{62, 1}, {63, 1}, {64, 1}, {700, 1}, kPadding},
          {{70, 1}, {0, 17}, {61, 66}},
          {{300, 20}}};
}

TEST_P(Ops, GqaOverAnFp8Plane) {
  check_plane(GetParam(), GqaShape{9, 3, 64}, plane_steps());
  check_plane(GetParam(), GqaShape{8, 1, 128, /*norms=*/true}, plane_steps());
  if (on_cpu()) check_plane(GetParam(), GqaShape{6, 2, 10}, plane_steps());
}

TEST_P(Ops, MlaOverAnFp8Plane) {
  check_plane(GetParam(), MlaShape{3}, plane_steps());
  if (on_cpu()) check_plane(GetParam(), MlaShape{5, true, 21, 6, 11, 7}, plane_steps());
}

TEST_P(LargeOps, MlaWithManyHeadsOverAnFp8Plane) {
  check_plane(GetParam(), MlaShape{16}, {decodes(17, 1, 5), decodes(1, 4500), {{9, 1}, {40, 35}}});
  check_plane(GetParam(), MlaShape{128}, {{{130, 1}, {5, 1}, kPadding}, {{7, 1}, {62, 5}}});
}

// Scales some columns of a matrix.
void magnify(Matrix& matrix, Range columns, float factor) {
  for (int64_t r = 0; r < matrix.rows(); ++r) {
    for (int64_t c = columns.begin; c < columns.end; ++c) matrix[r][c] *= factor;
  }
}

// Columns of each cached vector that are `factor` times the usual size. Whatever multiplies them is
// as much smaller, so all columns count alike in the result.
struct Outliers {
  Range columns;
  float factor = 1;
};

void check_latent_outliers(Platform platform, int32_t heads, const Outliers& outliers) {
  platform.cache = DType::kF8E4M3;
  Bench bench(platform, fmt::format("{} heads, {} times", heads, outliers.factor),
              {{{63, 1}, {200, 1}, kPadding}, {{70, 1}, {61, 9}}});
  const MlaShape shape{heads};
  const BufferId in = bench.input(shape.in_cols());
  const op::MlaAttention op =
      attention(bench, shape, in, bench.output(shape.out_cols(), kAttentionRoundings));
  magnify(bench[op.kv_norm], outliers.columns, outliers.factor);
  magnify(bench[op.kv_up], outliers.columns, 1 / outliers.factor);
  bench.magnify_cached(op.cache, outliers.columns, outliers.factor);
  // So is the last rotated pair.
  magnify(bench[in], {shape.in_cols() - 2, shape.in_cols()}, outliers.factor);
  for (int64_t end = shape.q_cols(); end > 0; end -= shape.q_cols() / heads) {
    magnify(bench[in], {end - 2, end}, 1 / outliers.factor);
  }
  bench.magnify_cached(op.rope_cache, {shape.rope_dim - 2, shape.rope_dim}, outliers.factor);
  bench.add("attention", op);
  bench.check_all();
}

// The keys of the second cached head have the outliers, and so do the values of both.
void check_gqa_outliers(Platform platform, int32_t head_dim, const Outliers& outliers) {
  platform.cache = DType::kF8E4M3;
  Bench bench(platform, fmt::format("heads of {}, {} times", head_dim, outliers.factor),
              {{{63, 1}, {200, 1}, kPadding}, {{70, 1}, {61, 9}}});
  const GqaShape shape{2, 2, head_dim, /*norms=*/false, /*adjacent_pairs=*/true};
  const BufferId in = bench.input(shape.in_cols());
  const op::GqaAttention op =
      attention(bench, shape, in, bench.output(shape.out_cols(), kAttentionRoundings));
  const auto of_head = [&](int64_t head) {
    return Range{head * head_dim + outliers.columns.begin, head * head_dim + outliers.columns.end};
  };
  magnify(bench[in], of_head(1), 1 / outliers.factor);
  for (const int64_t cached : {1, 2, 3}) {
    magnify(bench[in], of_head(shape.heads + cached), outliers.factor);
    bench.magnify_cached(op.cache, of_head(cached), outliers.factor);
  }
  bench.add("attention", op);
  bench.check_all();
}

TEST_P(Ops, Fp8PlanesKeepOutliers) {
  for (const int32_t heads : {2, 17}) check_latent_outliers(GetParam(), heads, {{130, 132}, 1000});
  for (const int32_t dim : {64, 128}) check_gqa_outliers(GetParam(), dim, {{8, 32}, 1000});
}

TEST_P(Ops, Fp8PlanesKeepSmallValues) {
  for (const int32_t heads : {2, 17}) check_latent_outliers(GetParam(), heads, {{0, 512}, 1e-3F});
  for (const int32_t dim : {64, 128}) check_gqa_outliers(GetParam(), dim, {{0, dim}, 1e-3F});
}

}  // namespace
}  // namespace lockstep::test
