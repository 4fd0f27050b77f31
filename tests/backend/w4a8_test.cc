// DeepSeek's experts in MXFP4, whose input Hopper rounds to FP8.
#include <fmt/core.h>

#include <cmath>
#include <set>

#include "backend/expert_cases.h"

namespace lockstep::test {
namespace {

struct W4A8Shape {
  int64_t hidden = 1024;
  int64_t width = 384;
  int32_t multiprocessors = 1;  // Few make the weights count as many.
};

// Rows choose two of five experts, and the rank holds all but the first. The input is exact in
// E4M3, so that only the second product rounds, and the size of its rows varies.
struct W4A8Case {
  Bench bench;
  op::Experts op;

  W4A8Case(Platform platform, const W4A8Shape& shape, const std::vector<int32_t>& rows)
      : bench((platform.multiprocessors = shape.multiprocessors, platform),
              fmt::format("{} x {} on {}", shape.width, shape.hidden, shape.multiprocessors),
              steps_of(rows)) {
    const Choices choices = random_choices(bench, 2, {0, 5});
    op = {bench.input(shape.hidden),
          choices.experts,
          choices.weights,
          {fitted_matrix(bench, 8, shape.width, shape.hidden, kMxfp4W4A8),
           fitted_matrix(bench, 4, shape.hidden, shape.width, kMxfp4W4A8)},
          {},
          bench.activation(Bench::Role::kOutput, "out", shape.hidden,
                           {.roundings = 7, .fp8_roundings = 1}),
          1,
          4};
    for (int64_t i = 0; float& value : bench[op.in].values) {
      value = std::ldexp(std::round(value * 4), -static_cast<int>(i++ / shape.hidden % 3) - 2);
    }
  }

  // Multiplies the first product's scales of each 32 columns by 2^shift(row, group).
  template <class Shift>
  void shift_scales(Shift shift) {
    Matrix& scales = bench[bench.buffer(op.routed.gate_up).scales];
    for (int64_t i = 0; float& scale : scales.values) {
      scale += static_cast<float>(shift(i / scales.cols, i % scales.cols));
      ++i;
    }
  }

  void check() {
    bench.add("experts", op);
    bench.check_all();
  }
};

// Between them, the experts get tiles of every height, whole and cut along k.
TEST_P(Cuda, W4A8Experts) {
  W4A8Case(GetParam(), {640, 128}, {3, 16, 34, 52, 70, 90, 105, 140, 230, 300, 700}).check();
  W4A8Case(GetParam(), {2176, 640, 7}, {3, 30, 120}).check();
  W4A8Case(GetParam(), {4096, 128, 3}, {16, 200}).check();
}

// The kernel holds each row's weights relative to its largest scale.
TEST_P(Cuda, W4A8ScalesMayRiseAndFallAlongARow) {
  W4A8Case test(GetParam(), {2048, 128, 3}, {20, 300});
  test.shift_scales([](int64_t row, int64_t group) {
    if (row % 4 == 0) return group - 63;
    if (row % 4 == 1) return -group;
    return row % 4 == 2 && group != row % 64 ? -100 : group / 8 - 7;
  });
  test.check();
}

// Columns with small weights and large inputs count as much as the others.
TEST_P(Cuda, W4A8KeepsSmallWeights) {
  constexpr int kShift = 12;
  W4A8Case test(GetParam(), {}, {20, 300});
  test.shift_scales([](int64_t /*row*/, int64_t group) { return group % 3 == 0 ? -kShift : 0; });
  for (int64_t i = 0; float& value : test.bench[test.op.in].values) {
    if (i++ % 1024 / 32 % 3 == 0) value = std::ldexp(value, kShift);
  }
  test.check();
}

// An expert that moves to the rank is written over another.
TEST_P(Cuda, W4A8FollowsScalesThatAreWrittenAgain) {
  W4A8Case test(GetParam(), {}, {20});
  const BufferId id = test.bench.buffer(test.op.routed.gate_up).scales;
  const std::vector<uint8_t> scales(test.bench[id].values.begin(), test.bench[id].values.end());
  const Block all{id, 0, test.bench[id].rows(), test.bench[id].cols};
  test.bench.add("experts", test.op);
  Backend& backend = test.bench.backend();
  backend.write(all, std::vector<uint8_t>(scales.size()).data());
  backend.finish_loading();
  backend.write(all, scales.data());
  test.bench.check_all();
}

// A rank that starts again finds its weights in place, and writes none.
TEST_P(Cuda, W4A8FollowsScalesThatWereKept) {
  W4A8Case test(GetParam(), {}, {20});
  const BufferId id = test.bench.buffer(test.op.routed.gate_up).scales;
  const Block all{id, 0, test.bench[id].rows(), test.bench[id].cols};
  const int64_t bytes = all.rows * all.cols;
  const BufferId spare = test.bench.matrix(all.rows, all.cols);
  test.bench.add("experts", test.op);
  Backend& backend = test.bench.backend();
  backend.copy(backend.address(spare), backend.address(id), bytes, /*chained=*/false);
  backend.finish_loading();
  backend.write(all, std::vector<uint8_t>(bytes).data());
  backend.copy(backend.address(id), backend.address(spare), bytes, /*chained=*/false);
  backend.finish_loading();
  test.bench.check_all();
}

TEST_P(Cuda, DeterministicW4A8RowsDoNotDependOnTheBatch) {
  Platform platform = GetParam();
  platform.deterministic = true;
  W4A8Case test(platform, {}, {1, 40, 120, 200, 400});
  test.bench.add("experts", test.op);
  std::set<std::vector<float>> first_rows;
  for (const Batch& batch : test.bench.batches()) {
    test.bench.check(batch);
    first_rows.insert(test.bench.read(test.op.out, 1).values);
  }
  EXPECT_EQ(first_rows.size(), 1);
}

}  // namespace
}  // namespace lockstep::test
