#include <algorithm>
#include <cmath>

#include "backend/bench.h"
#include "backend/expert_cases.h"
#include "support/errors.h"

// Cases at the sizes where the CUDA backend changes kernels, and its own promises.
namespace lockstep::test {
namespace {

using enum Bench::Role;

TEST_P(Cuda, ProductsTooLargeToStream) {
  Bench bench(GetParam(), "", steps_of({130, 200}));
  const BufferId in = bench.input(1032);
  const BufferId weight = bench.matrix(1048, 1032);
  bench.add("linear", op::Linear{in, weight, bench.output(1048, 1)});
  bench.add("linear to float32",
            op::Linear{in, weight, bench.activation(kOutput, "out", 1048, {.dtype = DType::kF32})});
  bench.add("mlp", op::Mlp{in, bench.mlp(1032, 1048), bench.output(1032, 5)});
  bench.check_all();
}

// Kernels and their shapes are chosen by the work for each multiprocessor.
Platform tiny_gpu(Platform platform) {
  platform.multiprocessors = 2;
  return platform;
}

TEST_P(Cuda, LogitsOfALargeVocabulary) {
  Bench bench(tiny_gpu(GetParam()), "", steps_of({9, 17, 64}));
  bench.add("logits", op::Linear{bench.input(1032), bench.matrix(8500, 1032),
                                 bench.activation(kOutput, "out", 8500, {.dtype = DType::kF32})});
  bench.check_all();
}

// Its items outnumber the blocks that fit on the GPU.
TEST_P(Cuda, MlpOfManyItems) {
  Bench bench(GetParam(), "", steps_of({1, 600}));
  bench.add("mlp", op::Mlp{bench.input(72), bench.mlp(72, 4400), bench.output(72, 5)});
  bench.check_all();
}

// Powers of two times E4M3's largest value, which quantising leaves as they are.
BufferId exact_input(Bench& bench, int64_t cols) {
  const BufferId in = bench.input(cols);
  for (float& value : bench[in].values)
    value = std::copysign(std::ldexp(1.75F, std::ilogb(0.05F + std::abs(value))), value);
  return in;
}

// A panel of weights is no taller than a block, and here there are enough for it to be no shorter.
TEST_P(Cuda, Fp8PanelsOfEveryHeight) {
  for (const int32_t block_rows : {8, 16, 32, 64, 128}) {
    Bench bench(GetParam(), std::to_string(block_rows), steps_of({70, 1130}));
    const BufferId in = exact_input(bench, 272);
    const BufferId weight = bench.fp8_matrix(3336, 272, {.rows = block_rows});
    bench.add("linear", op::Linear{in, weight, bench.output(3336, 1)});
    if (block_rows == 128) {
      const Bench::Spec spec{.dtype = DType::kF32, .roundings = 1};
      bench.add("linear to float32",
                op::Linear{in, weight, bench.activation(kOutput, "out", 3336, spec)});
    }
    bench.check_all();
  }
}

// Its steps outnumber the stages, and its tiles fill more than one band.
TEST_P(Cuda, Fp8ProductsThatAreDeepOrTall) {
  Bench deep(GetParam(), "deep", steps_of({30, 128}));
  deep.add("linear",
           op::Linear{exact_input(deep, 4240), deep.fp8_matrix(1048, 4240), deep.output(1048, 1)});
  deep.check_all();
  Bench tall(GetParam(), "tall", steps_of({2400}));
  tall.add("linear",
           op::Linear{exact_input(tall, 48), tall.fp8_matrix(4232, 48), tall.output(4232, 1)});
  tall.check_all();
}

// Too few columns for every block, so two share each item's odd number of steps.
TEST_P(Cuda, Fp8ProductsInHalves) {
  constexpr int64_t kHidden = 4208;
  Bench bench(GetParam(), "", steps_of({70}));
  const BufferId in = exact_input(bench, kHidden);
  bench.add("linear", op::Linear{in, bench.fp8_matrix(2104, kHidden), bench.output(2104, 1)});
  const op::MlpWeights mlp{bench.fp8_matrix(2 * int64_t{640}, kHidden),
                           bench.fp8_matrix(kHidden, 640)};
  bench.add("mlp", op::Mlp{in, mlp,
                           bench.activation(kOutput, "out", kHidden,
                                            {.roundings = 5, .fp8_roundings = 4})});
  bench.check_all();
}

// Blocks work in pairs. Some pairs of tiles have one expert and some two, and both products end
// on a lone tile.
TEST_P(Cuda, Fp8ExpertsWithManyRows) {
  Bench bench(GetParam(), "", steps_of({1850}));
  const Choices choices = random_choices(bench, 2, {0, 6});
  const auto mlp = [&](int64_t count, int64_t width) -> op::MlpWeights {
    return {bench.fp8_matrix(count * 2 * width, 640), bench.fp8_matrix(count * 640, width)};
  };
  const BufferId out = bench.activation(kOutput, "out", 640, {.roundings = 7, .fp8_roundings = 4});
  bench.add("experts", op::Experts{bench.input(640), choices.experts, choices.weights, mlp(5, 640),
                                   mlp(1, 384), out, 0, 5});
  bench.check_all();
}

TEST_P(Cuda, Fp8BlocksOfAnySize) {
  for (const Blocks blocks : {Blocks{1, 1}, Blocks{4, 128}, Blocks{128, 2}}) {
    Bench bench(GetParam(), "", steps_of({1, 19}));
    bench.add("linear",
              op::Linear{bench.input(136), bench.fp8_matrix(141, 136, blocks), bench.output(141)});
    bench.check_all();
  }
}

// Each width stands for a format: regular FP8, irregular FP8 and bfloat16.
TEST_P(Cuda, ExpertsMixFormats) {
  constexpr int64_t kHidden = 384;
  constexpr int32_t kExperts = 40;
  for (const auto& [width, shared_width] :
       {std::pair{256, 128}, {256, 72}, {256, 88}, {72, 256}, {88, 256}}) {
    Bench bench(GetParam(), std::to_string(width) + ", " + std::to_string(shared_width),
                steps_of({3, 700}));
    const auto mlp = [&](int32_t cols, int64_t count) -> op::MlpWeights {
      if (cols == 88) return bench.mlp(kHidden, cols, count);
      return {bench.fp8_matrix(count * 2 * cols, kHidden), bench.fp8_matrix(count * kHidden, cols)};
    };
    const Choices choices = random_choices(bench, 3, {0, kExperts});
    const BufferId out =
        bench.activation(kOutput, "out", kHidden, {.roundings = 7, .fp8_roundings = 4});
    bench.add("experts", op::Experts{bench.input(kHidden), choices.experts, choices.weights,
                                     mlp(width, kExperts), mlp(shared_width, 1), out, 0, kExperts});
    bench.check_all();
  }
}

TEST_P(Cuda, NormWiderThanABlock) {
  constexpr int64_t kHidden = 8200;
  Bench bench(GetParam(), "", steps_of({1, 3}));
  const BufferId residual = bench.activation(kUpdated, "residual", kHidden, {.dtype = DType::kF32});
  bench.add("add_norm", op::AddNorm{bench.input(kHidden), residual, bench.vector(kHidden),
                                    bench.output(kHidden), 1e-6F});
  bench.check_all();
}

// Route, Experts and AddNorm, which share kernels. Returns the last one's output.
BufferId add_moe(Bench& bench, int64_t experts, int64_t top_k, int64_t hidden = 264) {
  const BufferId in = bench.input(hidden);
  const BufferId ids = bench.activation(kOutput, "experts", top_k, {.dtype = DType::kI32});
  const BufferId weights = bench.activation(kOutput, "weights", top_k, {.dtype = DType::kF32});
  const BufferId mixed = bench.output(hidden, 7);
  const BufferId residual = bench.activation(kUpdated, "residual", hidden, {.dtype = DType::kF32});
  const BufferId out = bench.output(hidden);
  bench.add("route", op::Route{in, bench.matrix(experts, hidden), {}, ids, weights});
  bench.add("experts",
            op::Experts{in, ids, weights, bench.mlp(hidden, 136, experts), bench.mlp(hidden, 144),
                        mixed, 0, static_cast<int32_t>(experts)});
  bench.add("add_norm", op::AddNorm{mixed, residual, bench.vector(hidden), out, 1e-6F});
  return out;
}

TEST_P(Cuda, FusedExpertLayer) {
  Bench bench(GetParam(), "", steps_of({1, 4, 5, 9, 16, 17, 32, 33, 64, 65, 400}));
  add_moe(bench, 160, 7);
  bench.check_all();
  Bench wide(GetParam(), "a cluster for each row", steps_of({1, 5}));
  add_moe(wide, 10, 9, 4360);
  wide.check_all();
}

// Its logits come in four uneven parts, and with more rows in three and two.
TEST_P(Cuda, RouterOfManyColumns) {
  constexpr int64_t kHidden = 6216;
  Bench bench(tiny_gpu(GetParam()), "", steps_of({1, 33, 90, 112}));
  bench.add("route", op::Route{bench.input(kHidden),
                               bench.matrix(160, kHidden),
                               {},
                               bench.activation(kOutput, "experts", 6, {.dtype = DType::kI32}),
                               bench.activation(kOutput, "weights", 6, {.dtype = DType::kF32})});
  bench.check_all();
  Bench fused(GetParam(), "fused", steps_of({3}));
  add_moe(fused, 4, 2, 2056);
  fused.check_all();
}

// As in a wide exchange, where each warp that rounds the input looks at several tokens.
TEST_P(Cuda, Fp8ExpertsThatFewRowsChoose) {
  Bench bench(tiny_gpu(GetParam()), "", steps_of({130, 1000, 5000}));
  const Choices choices = random_choices(bench, 3, {0, 60});
  const op::MlpWeights weights{bench.fp8_matrix(3 * 256, 128), bench.fp8_matrix(3 * 128, 128)};
  bench.add("experts",
            op::Experts{bench.input(128),
                        choices.experts,
                        choices.weights,
                        weights,
                        {},
                        bench.activation(kOutput, "out", 128, {.roundings = 7, .fp8_roundings = 4}),
                        9,
                        3});
  bench.check_all();
}

TEST_P(Cuda, TilesOfEveryHeight) {
  std::vector<int32_t> rows = {193};
  for (int32_t height = 31; height < 192; height += 16) rows.push_back(height);
  Bench bench(GetParam(), "", steps_of(rows));
  add_moe(bench, 1, 1);
  bench.check_all();
}

TEST_P(Cuda, ExpertsRepeatTheirBits) {
  Bench bench(GetParam(), "", steps_of({12, 2000}));
  const BufferId out = add_moe(bench, 16, 4);
  for (const Batch& batch : bench.batches()) {
    const auto run = [&] {
      bench.prepare(batch);
      bench.submit(batch);
      bench.collect();
      return bench.read(out, batch.extents.tokens).values;
    };
    const std::vector<float> first = run();
    for (int i = 0; i < 5; ++i) EXPECT_TRUE(run() == first) << batch.extents.tokens << " rows";
  }
}

TEST_P(Cuda, ProfilesEveryOpOfAGraph) {
  Bench bench(GetParam(), "", {decodes(2)});
  add_moe(bench, 8, 2);
  const Batch& batch = bench.batches()[0];
  EXPECT_TRUE(bench.check(batch, /*replay=*/true).op_microseconds.empty());
  bench.backend().set_profiling(true);
  const std::vector<float> times = bench.check(batch, /*replay=*/true).op_microseconds;
  EXPECT_EQ(std::ranges::count_if(times, [](float time) { return time > 0; }), 3);
  EXPECT_EQ(bench.progress().op, 2);
}

TEST_P(Cuda, RefusesShapesByName) {
  Bench odd(GetParam(), "", {decodes(1)});
  odd.add("projection", op::Linear{odd.input(12), odd.matrix(8, 12), odd.output(8)});
  EXPECT_TRUE(fails_with([&] { odd.backend(); }, {"projection on CUDA: in has 12 columns"}));
  Bench many(GetParam(), "", {decodes(1)});
  add_moe(many, 513, 1);
  EXPECT_TRUE(fails_with([&] { many.backend(); }, {"route on CUDA: it has 513 experts"}));
}

TEST_P(Cuda, NamesWhatDoesNotFit) {
  Bench bench(GetParam(), "", {decodes(1)});
  bench.plane(576, 0);
  EXPECT_TRUE(fails_with([&] { bench.backend().allocate_pages(int64_t{1} << 26); },
                         {"out of GPU memory: cache needs"}));
}

}  // namespace
}  // namespace lockstep::test
