#include <fmt/core.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels.h"
#include "backend/cpu/quantize.h"
#include "backend/expert_cases.h"

// Products that round: quantised weights, and pairs of bfloat16. Most cases use values that the
// rounding keeps, so that the plain reference applies with float32's tolerance.
namespace lockstep::test {
namespace {

using enum Bench::Role;
using enum Quantization;

// Makes each group whole multiples of a step of its own, from `least` to `least + steps` of them,
// with both ends present. The step is a power of two up to 8 times `unit`.
template <class Least>
void put_on_grid(Matrix& matrix, int64_t group, int steps, float unit, Least least_of) {
  for (int64_t r = 0; r < matrix.rows(); ++r) {
    for (int64_t c = 0; c < matrix.cols; ++c) {
      const uint64_t key = random_bits(mix_bits(matrix.values.size() + r), c / group);
      const int64_t place = c % group;
      const uint64_t code = place < 2 ? (place + r) % 2 * steps : random_bits(key, c) % (steps + 1);
      matrix[r][c] = std::ldexp(unit, key % 4) * (least_of(key >> 8) + static_cast<int>(code));
    }
  }
}

void put_on_int8_grid(Matrix& matrix, int64_t group, float unit) {
  put_on_grid(matrix, group, 254, unit, [](uint64_t /*key*/) { return -127; });
}

// Only the CPU rounds weights to integers.
class NarrowOps : public Ops {
 protected:
  // With kNone, the weights are left to the bfloat16 kernel if there is one.
  static void for_each_form(const std::vector<Work>& steps,
                            const std::function<void(Bench&, Quantization)>& build) {
    for (const Quantization quantization : {kNone, kInt8, kInt4}) {
      Platform platform = GetParam();
      platform.bf16_products = true;
      Bench bench(platform, fmt::format("quantization {}", static_cast<int>(quantization)), steps);
      build(bench, quantization);
      bench.check_all();
    }
  }

  static BufferId matrix(Bench& bench, int64_t rows, int64_t cols, Quantization quantization) {
    const BufferId id = bench.matrix(rows, cols, quantization);
    const float size = std::exp2(-std::round(std::log2(static_cast<float>(cols)) / 2));
    if (quantization == kInt4) {
      put_on_grid(bench[id], 32, 15, size / 32, [](uint64_t key) { return -5 - int(key % 6); });
    } else {
      put_on_int8_grid(bench[id], 64, size / 512);
    }
    return id;
  }

  static BufferId input(Bench& bench, int64_t cols) {
    const BufferId id = bench.input(cols);
    put_on_int8_grid(bench[id], 32, 1.0F / 256);
    // A kernel may take coarser steps where two neighbours add up to more than the largest value.
    for (int64_t r = 0; r < bench[id].rows(); ++r) {
      float* row = bench[id][r];
      for (int64_t c = 1; c < cols; c += 2) row[c] = std::copysign(row[c], -row[c - 1]);
    }
    return id;
  }

  static op::MlpWeights mlp(Bench& bench, int64_t hidden, int64_t width, int64_t count,
                            Quantization quantization) {
    return {matrix(bench, count * 2 * width, hidden, quantization),
            matrix(bench, count * hidden, width, quantization)};
  }

  // Where inputs are on no grid, as an MLP's gated values never are.
  static BufferId rounded_output(Bench& bench, int64_t cols) {
    return bench.activation(kOutput, "out", cols, {.int8_roundings = 1});
  }
};

INSTANTIATE_TEST_SUITE_P(, NarrowOps, ::testing::ValuesIn(platforms_on(Device::kCpu)),
                         ::testing::PrintToStringParamName());

TEST_P(NarrowOps, Linear) {
  for_each_form(steps_of({1, 2, 3, 4, 5, 6, 7, 100}), [](Bench& bench, Quantization quantization) {
    for (const auto& [n, k] : {std::pair(171, 131), std::pair(3, 7), std::pair(33, 1408)}) {
      bench.add(fmt::format("n {}, k {}", n, k),
                op::Linear{input(bench, k), matrix(bench, n, k, quantization), bench.output(n)});
    }
  });
}

TEST_P(NarrowOps, TheLargestCodesDoNotOverflow) {
  for_each_form(steps_of({2}), [](Bench& bench, Quantization quantization) {
    const op::Linear linear{bench.input(128), bench.matrix(40, 128, quantization),
                            rounded_output(bench, 40)};
    std::fill_n(bench[linear.in][0], 128, 127.0F);
    std::fill_n(bench[linear.in][1], 128, -127.0F);
    Matrix& weight = bench[linear.weight];
    for (int64_t r = 0; r < weight.rows(); ++r) {
      const float largest = quantization == kInt4 ? 15 : 127;
      for (int64_t c = 0; c < weight.cols; ++c) {
        weight[r][c] = c % 32 == r ? 0 : r % 2 == 0 ? largest : -largest;
      }
    }
    bench.add("linear", linear);
  });
}

TEST_P(NarrowOps, InputsMayBeAnythingAndNanSpoilsOnlyItsRow) {
  for_each_form(steps_of({9}), [](Bench& bench, Quantization quantization) {
    const BufferId in = bench.input(200);
    std::fill_n(bench[in][2], 64, 0.0F);
    bench[in][4][77] = NAN;
    bench.add("linear",
              op::Linear{in, matrix(bench, 70, 200, quantization), rounded_output(bench, 70)});
  });
}

TEST_P(NarrowOps, EmbedSharesItsTableWithTheHead) {
  for_each_form(steps_of({17}), [](Bench& bench, Quantization quantization) {
    const BufferId table = matrix(bench, 50, 100, quantization);
    bench.add("embed", op::Embed{table, bench.last_tokens(1), bench.output(100), 0, 12});
    bench.add("head", op::Linear{input(bench, 100), table, bench.output(50)});
    for (int t = 0; t < 17; ++t) bench.batches()[0].tokens[t] = 3 * t;
  });
}

TEST_P(NarrowOps, MlpAndExperts) {
  for_each_form(steps_of({1, 7, 110}), [](Bench& bench, Quantization quantization) {
    const BufferId in = input(bench, 72);
    const Choices choices = random_choices(bench, 3, {0, 9});
    bench.add("mlp", op::Mlp{in, mlp(bench, 72, 136, 1, quantization), rounded_output(bench, 72)});
    bench.add("experts",
              op::Experts{in, choices.experts, choices.weights, mlp(bench, 72, 88, 5, quantization),
                          mlp(bench, 72, 8, 1, quantization), rounded_output(bench, 72), 2, 5});
  });
}

TEST(Bf16Products, RoundInputsOnlyWhereAllowed) {
  hwy::DisableTargets(0);
  const bool able = cpu::best_kernels().bf16 != nullptr;  // It takes AVX-512 BF16.
  for (const bool allowed : {false, true}) {
    Bench bench({.weights = DType::kBF16, .bf16_products = allowed}, "", {decodes(1)});
    const op::Linear linear{bench.input(1), bench.matrix(1, 1), bench.output(1)};
    bench[linear.in].values = {1 + 0x3p-9F};
    bench[linear.weight].values = {1};
    bench.add("linear", linear);
    bench.prepare(bench.batches()[0]);
    bench.submit(bench.batches()[0]);
    bench.collect();
    EXPECT_EQ(bench.read(linear.out, 1)[0][0], allowed && able ? 1 + 0x1p-7F : 1 + 0x3p-9F);
  }
}

std::vector<float> round_trip(Quantization quantization, std::vector<float> group) {
  std::vector<uint32_t> words(group_bytes(quantization) / 4);
  cpu::quantize_group(quantization, group.data(), words.data());
  cpu::dequantize_group(quantization, words.data(), group.data());
  return group;
}

// Close to normal, as trained weights are.
std::vector<float> random_group(Quantization quantization, uint64_t key) {
  std::vector<float> group(group_cols(quantization));
  for (size_t i = 0; i < 4 * group.size(); ++i) group[i / 4] += 0.01F * random_weight(key, i);
  return group;
}

TEST(Quantize, Int8TakesTheNearestOfItsSteps) {
  for (uint64_t key = 0; key < 200; ++key) {
    const std::vector<float> group = random_group(kInt8, mix_bits(key));
    const std::vector<float> rounded = round_trip(kInt8, group);
    const double step = std::max(std::ranges::max(group), -std::ranges::min(group)) / 127.0;
    for (size_t i = 0; i < group.size(); ++i) {
      ASSERT_LE(std::abs(rounded[i] - group[i]), 0.5001 * step);
      ASSERT_NEAR(std::remainder(rounded[i], step), 0, 1e-4 * step);
    }
  }
}

TEST(Quantize, Int4BeatsEvenStepsBetweenTheExtremes) {
  double error = 0;
  double plain_error = 0;
  for (uint64_t key = 0; key < 500; ++key) {
    const std::vector<float> group = random_group(kInt4, mix_bits(key));
    const std::vector<float> rounded = round_trip(kInt4, group);
    const auto [low, high] = std::ranges::minmax(group);
    for (size_t i = 0; i < group.size(); ++i) {
      error += std::pow(rounded[i] - group[i], 2);
      plain_error += std::pow(std::remainder(group[i] - low, (high - low) / 15), 2);
    }
  }
  EXPECT_LT(error, 0.9 * plain_error);
}

TEST(Quantize, KeepsFlatGroupsAndDoesNotHideBadWeights) {
  for (const Quantization quantization : {kInt8, kInt4}) {
    for (const float value : {0.0F, -127.0F / 1024}) {
      const std::vector<float> flat(group_cols(quantization), value);
      EXPECT_EQ(round_trip(quantization, flat), flat);
    }
    for (const float bad : {NAN, INFINITY}) {
      std::vector<float> group = random_group(quantization, 1);
      group[9] = bad;
      EXPECT_FALSE(std::isfinite(round_trip(quantization, group)[9]));
    }
  }
}

}  // namespace
}  // namespace lockstep::test
