#include <fmt/core.h>

#include "backend/bench.h"
#include "backend/cuda/utility.h"

// The small products of a decode step, whose blocks split k, and of which two share a launch.
namespace lockstep::test {
namespace {

using enum Bench::Role;

// Both ends of every height of tile, and two tiles.
std::vector<Work> every_tile() {
  return steps_of({1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 5});
}

// This kernel leaves the input in bfloat16, but deterministic mode takes one that rounds it.
BufferId result(Bench& bench, const Platform& platform, int64_t cols, int roundings,
                int fp8_roundings) {
  return bench.activation(kOutput, "out", cols,
                          {.dtype = roundings == 0 ? DType::kF32 : DType::kBF16,
                           .roundings = roundings,
                           .fp8_roundings = platform.deterministic ? fp8_roundings : 0});
}

// One step, uneven parts that end within a step, and more steps than a block has stages.
TEST_P(Cuda, SmallProductsOfEveryDepth) {
  for (const int64_t k : {48, 400, 2640, 16'400}) {
    // Other GPUs give it to cuBLASLt, whose sums of so many terms are coarser than float32's.
    if (k == 16'400 && cuda::kernel_generation() != cuda::kHopper) continue;
    Bench bench(GetParam(), fmt::format("k {}", k), every_tile());
    bench.add("bfloat16", op::Linear{bench.input(k), bench.matrix(138, k),
                                     result(bench, GetParam(), 138, 0, 0)});
    bench.add("FP8", op::Linear{bench.input(k), bench.fp8_matrix(104, k, {.rows = 16}),
                                result(bench, GetParam(), 104, 1, 1)});
    bench.check_all();
  }
}

// Nothing splits k, and the blocks take several rounds.
TEST_P(Cuda, SmallProductsOfManyItems) {
  Bench bench(GetParam(), "", steps_of({12, 20, 40}));
  bench.add("linear", op::Linear{bench.input(144), bench.fp8_matrix(17'096, 144),
                                 result(bench, GetParam(), 17'096, 1, 1)});
  bench.check_all();
}

TEST_P(Cuda, SmallProductsThatGateOrHaveGroups) {
  constexpr int64_t kHidden = 1168;
  Bench bench(GetParam(), "", every_tile());
  const op::MlpWeights fp8{bench.fp8_matrix(2 * int64_t{208}, kHidden, {.rows = 16}),
                           bench.fp8_matrix(kHidden, 208)};
  bench.add("FP8 mlp",
            op::Mlp{bench.input(kHidden), fp8, result(bench, GetParam(), kHidden, 5, 4)});
  bench.add("mlp", op::Mlp{bench.input(kHidden), bench.mlp(kHidden, 88),
                           result(bench, GetParam(), kHidden, 5, 0)});
  bench.add("groups", op::Linear{bench.input(3 * int64_t{384}), bench.fp8_matrix(768, 384),
                                 result(bench, GetParam(), 768, 1, 1)});
  bench.check_all();
}

// As in V4: two formats and two types of output in one launch. The third product is left over, and
// the last one needs the result of that before it.
TEST_P(Cuda, ProductsOfOneInputShareALaunch) {
  constexpr int64_t kHidden = 1040;
  for (const bool replay : {false, true}) {
    Bench bench(GetParam(), "", replay ? std::vector{decodes(3), decodes(3)} : every_tile());
    const BufferId normed = bench.output(kHidden);
    const BufferId third = result(bench, GetParam(), 136, 1, 0);
    bench.add("norm", op::Norm{bench.input(kHidden), bench.vector(kHidden), normed, 0.1F});
    bench.add("first", op::Linear{normed, bench.fp8_matrix(328, kHidden),
                                  result(bench, GetParam(), 328, 1, 1)});
    bench.add("second",
              op::Linear{normed, bench.matrix(72, kHidden), result(bench, GetParam(), 72, 0, 0)});
    bench.add("third", op::Linear{normed, bench.matrix(136, kHidden), third});
    bench.add("last", op::Linear{third, bench.matrix(64, 136), bench.output(64, 1)});
    bench.check_all(replay);
    if (!replay || GetParam().deterministic) continue;
    bench.backend().set_profiling(true);
    const std::vector<float> times = bench.check(bench.batches()[0], replay).op_microseconds;
    for (const int op : {0, 1, 3, 4}) EXPECT_GT(times.at(op), 0) << op;
  }
}

}  // namespace
}  // namespace lockstep::test
