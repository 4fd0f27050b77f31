// The mixing of residual streams, and the norms and products that take a row in groups.
#include <fmt/core.h>

#include <cmath>
#include <set>

#include "backend/bench.h"

namespace lockstep::test {
namespace {

using enum Bench::Role;
using enum op::StreamEntry;

op::MixStreams add_mixing(Bench& bench, int64_t n, int64_t hidden, op::StreamEntry entry,
                          bool before_head, int32_t iterations, bool with_mean = false) {
  const int64_t logits = before_head ? n : 2 * n + n * n;
  const bool reads_gates = entry == kMix || before_head;
  const op::MixStreams op{
      .in = bench.input(hidden),
      .streams = bench.activation(entry == kCopy ? kOutput : kUpdated, "streams", n * hidden, {}),
      .gates = bench.activation(reads_gates ? kUpdated : kOutput, "gates", n + n * n,
                                {.dtype = DType::kF32}),
      .projection = bench.table(logits, n * hidden, 1 / std::sqrt(static_cast<float>(n * hidden))),
      .base = bench.vector(logits, 0, 1),
      .scale = bench.vector(before_head ? 1 : 3, 1, 0.4F),
      .weight = bench.vector(hidden),
      .out = bench.output(hidden, 1),
      .entry = entry,
      .iterations = iterations,
      // Epsilons this large show when one is left out.
      .epsilon = 0.1F,
      .gate_epsilon = 0.01F,
      .mean = with_mean ? bench.activation(kUpdated, "mean", 3 * hidden, {}) : BufferId{},
      .mean_column = static_cast<int32_t>(hidden)};
  bench.add(fmt::format("entry {}{}", static_cast<int>(entry), before_head ? ", head" : ""), op);
  return op;
}

void check_mixing(const Platform& platform, int64_t n, int64_t hidden,
                  const std::vector<int32_t>& row_counts, bool replay = false) {
  Bench bench(platform, fmt::format("{} streams of {}", n, hidden), steps_of(row_counts));
  add_mixing(bench, n, hidden, kCopy, false, 1);
  add_mixing(bench, n, hidden, kAdd, false, 3);
  add_mixing(bench, n, hidden, kMix, false, 20);
  add_mixing(bench, n, hidden, kMix, true, 20);
  add_mixing(bench, n, hidden, kMix, false, 2, /*with_mean=*/true);
  bench.check_all(replay);
}

TEST_P(Ops, MixStreams) {
  check_mixing(GetParam(), 4, 256, {1, 2, 17, 100});
  check_mixing(GetParam(), 4, 256, {8, 8}, /*replay=*/true);
  if (on_cpu()) check_mixing(GetParam(), 3, 37, {1, 70});
}

TEST_P(LargeOps, MixStreamsAtRealWidths) {
  if (on_cpu()) return check_mixing(GetParam(), 4, 4096, {3});
  check_mixing(GetParam(), 4, 4096, {1, 3, 8, 16, 17, 64, 130, 1030, 5});
  check_mixing(GetParam(), 4, 7168, {1, 33, 300});
}

// So many rows take one pass. Some of a cluster's blocks have no columns.
TEST_P(Cuda, MixStreamsOfManyRows) {
  check_mixing(GetParam(), 4, 256, {385, 392, 700});
}

// At the second width, a block has only half of its columns.
TEST_P(Cuda, MixStreamsAtOtherWidths) {
  for (const int64_t hidden : {2304, 7424, 8192}) {
    Bench bench(GetParam(), fmt::format("{} columns", hidden), steps_of({3, 387}));
    add_mixing(bench, 4, hidden, kMix, false, 20);
    bench.check_all();
  }
}

TEST_P(Cuda, DeterministicMixStreamsDoNotDependOnTheBatch) {
  Platform platform = GetParam();
  platform.deterministic = true;
  Bench bench(platform, "", steps_of({1, 12, 400}));
  const op::MixStreams op = add_mixing(bench, 4, 1024, kCopy, false, 20);
  std::set<std::vector<float>> first_gates;
  for (const Batch& batch : bench.batches()) {
    bench.check(batch);
    first_gates.insert(bench.read(op.gates, 1).values);
  }
  EXPECT_EQ(first_gates.size(), 1);
}

TEST_P(Ops, NormOfEachGroup) {
  for (const int64_t cols : {on_cpu() ? 7 : 256, 4096}) {
    Bench bench(GetParam(), fmt::format("4 x {}", cols), steps_of({1, cols < 300 ? 70 : 5}));
    bench.add("norm",
              op::Norm{bench.input(4 * cols), bench.vector(cols), bench.output(4 * cols), 0.1F});
    bench.check_all();
  }
}

struct GroupedProduct {
  int64_t groups = 0;
  int64_t n = 0;  // Of each group, as is k.
  int64_t k = 0;
  bool shares_weight = false;
};

void check_grouped(const Platform& platform, const GroupedProduct& p,
                   const std::vector<int32_t>& row_counts) {
  for (const bool fp8 : {false, true}) {
    Bench bench(platform,
                fmt::format("{} x [{}, {}]{}{}", p.groups, p.n, p.k,
                            p.shares_weight ? ", shared" : "", fp8 ? ", FP8" : ""),
                steps_of(row_counts));
    const int64_t rows = p.shares_weight ? p.n : p.groups * p.n;
    const Blocks blocks{.input_scale_format = ScaleFormat::kPowerOfTwo};
    const Bench::Spec out{.roundings = 1, .fp8_roundings = fp8 ? 1 : 0};
    bench.add("linear",
              op::Linear{bench.input(p.groups * p.k),
                         fp8 ? bench.fp8_matrix(rows, p.k, blocks) : bench.matrix(rows, p.k),
                         bench.activation(kOutput, "out", p.groups * p.n, out)});
    bench.check_all();
  }
}

TEST_P(Ops, GroupedLinear) {
  for (const bool shares_weight : {false, true}) {
    check_grouped(GetParam(), {2, 128, 256, shares_weight}, {1, 9, 70});
    if (on_cpu()) check_grouped(GetParam(), {3, 50, 37, shares_weight}, {1, 100});
  }
}

TEST(AccumulatingLinear, AddsToItsOutputOnTheCpu) {
  Bench bench(platforms_on(Device::kCpu).front(), "", steps_of({1, 70}));
  bench.add("linear", op::Linear{bench.input(37), bench.matrix(150, 37),
                                 bench.activation(kUpdated, "out", 150, {}), /*accumulate=*/true});
  bench.check_all();
}

TEST_P(Cuda, GroupedLinearAtV4Size) {
  check_grouped(GetParam(), {8, 1024, 4096}, {1, 4, 17, 130});
  check_grouped(GetParam(), {4, 4096, 4096, true}, {1, 5, 33});
}

}  // namespace
}  // namespace lockstep::test
