#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "backend/attention_cases.h"
#include "backend/cpu/cores.h"
#include "backend/cpu/machine.h"
#include "support/errors.h"

// What the CPU backend promises beyond the op suite.
namespace lockstep::test {
namespace {

using enum Bench::Role;

std::vector<Platform> cpu_platforms() {
  std::vector<Platform> all = platforms();
  std::erase_if(all, [](const Platform& platform) { return platform.device != Device::kCpu; });
  return all;
}

TEST(Cpu, EveryInstructionSetReadsEveryTypeOfWeight) {
  for (Platform platform : cpu_platforms()) {
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
      platform.weights = dtype;
      Bench bench(platform, platform.name, steps_of({1, 2, 3, 4, 5, 13}));
      bench.add(std::string(name_of(dtype)),
                op::Linear{bench.input(19), bench.matrix(171, 19), bench.output(171)});
      bench.check_all();
    }
  }
}

// Runs a prompt through a layer in chunks of `lengths`, and returns every token's output.
template <class Shape>
std::vector<float> run_in_chunks(const Platform& platform, const Shape& shape,
                                 const std::vector<int32_t>& lengths) {
  constexpr int32_t kTokens = 210;
  const int64_t hidden = shape.out_cols();
  Bench bench(platform, "", {{{0, kTokens}}});
  const BufferId last_tokens = bench.last_tokens(1);
  const BufferId embedded = bench.output(1100);
  const BufferId qkv = bench.output(shape.in_cols());
  const BufferId mixed = bench.output(hidden);
  const BufferId experts = bench.activation(kOutput, "experts", 3, {.dtype = DType::kI32});
  const BufferId weights = bench.activation(kOutput, "weights", 3, {.dtype = DType::kF32});
  const BufferId out = bench.output(hidden);
  const BufferId combined = bench.output(hidden);
  bench.add("embed", op::Embed{bench.matrix(kTokens, 1100), last_tokens, embedded, 0, 30});
  bench.add("qkv", op::Linear{embedded, bench.fp8_matrix(shape.in_cols(), 1100), qkv});
  bench.add("attention", attention(bench, shape, qkv, mixed));
  bench.add("route", op::Route{mixed, bench.matrix(5, hidden), {}, experts, weights});
  bench.add("experts", op::Experts{mixed, experts, weights, bench.mlp(hidden, 88, 5),
                                   bench.mlp(hidden, 24), combined, 0, 5});
  bench.add("quantised", op::Mlp{combined,
                                 {bench.matrix(2 * 72, hidden, Quantization::kInt4),
                                  bench.matrix(hidden, 72, Quantization::kInt8)},
                                 out});

  const Work whole = {{0, kTokens}};
  std::vector<float> outputs;
  int32_t done = 0;
  for (const int32_t length : lengths) {
    // The same step number deals the same pages.
    Batch batch =
        make_batch({{done, length}}, 1, platform.page_size, pages_of(whole, platform.page_size));
    for (Token& token : batch.tokens) token = done++;
    bench.submit(batch);
    bench.collect();
    const Matrix results[] = {bench.read(combined, length), bench.read(out, length)};
    for (int32_t t = 0; t < length; ++t) {
      for (const Matrix& rows : results) outputs.insert(outputs.end(), rows[t], rows[t + 1]);
    }
  }
  return outputs;
}

TEST(Cpu, ResultsDependOnNeitherBatchNorThreads) {
  const auto check = [](Platform platform, const auto& shape) {
    platform.threads = 1;
    const std::vector<float> whole = run_in_chunks(platform, shape, {210});
    EXPECT_EQ(std::ranges::count(whole, 0.0F), 0);
    platform.threads = 4;
    EXPECT_TRUE(whole == run_in_chunks(platform, shape, {1, 2, 3, 57, 1, 1, 5, 135, 4, 1}))
        << platform;
  };
  for (const Platform& platform : cpu_platforms()) {
    check(platform, GqaShape{6, 2, 18, /*norms=*/true});
    check(platform, MlaShape{5, true, 37, 6, 11, 9});
  }
}

TEST(Cpu, PagesCostNothingUntilUsed) {
  constexpr int64_t kPages = 4096;
  Bench bench({}, "", {decodes(1)});
  const BufferId plane = bench.plane(1024, 0);
  bench.backend().allocate_pages(kPages);
  const float value = 1;
  bench.backend().write({plane, 5000, 1, 1}, &value);

  const size_t bytes = kPages * Platform().page_size * 1024 * sizeof(float);
  std::vector<unsigned char> resident(bytes / getpagesize());
  ASSERT_EQ(mincore(bench.backend().address(plane), bytes, resident.data()), 0);
  EXPECT_EQ(std::ranges::count_if(resident, [](unsigned char flags) { return flags & 1; }), 1);
}

TEST(Cpu, NamesWhatItCannotRun) {
  Bench fp8({.weights = DType::kF8E4M3}, "", {decodes(1)});
  fp8.add("lm_head", op::Linear{fp8.input(8), fp8.matrix(8, 8), fp8.output(8)});
  EXPECT_TRUE(fails_with([&] { fp8.backend(); }, {"lm_head", "fp8_e4m3"}));

  Bench few({}, "", {decodes(1)});
  few.add("router", op::Route{.in = few.input(8),
                              .weight = few.matrix(8, 8),
                              .experts = few.activation(kOutput, "", 3, {.dtype = DType::kI32}),
                              .weights = few.output(3),
                              .groups = 4});
  EXPECT_TRUE(fails_with([&] { few.backend(); }, {"router", "cannot supply 3"}));
}

TEST(Cpu, ProfilesOnlyWhenAsked) {
  Bench bench({}, "", {decodes(64)});
  bench.add("linear", op::Linear{bench.input(64), bench.matrix(64, 64), bench.output(64)});
  EXPECT_TRUE(bench.check(bench.batches()[0]).op_microseconds.empty());
  bench.backend().set_profiling(true);
  const std::vector<float> times = bench.check(bench.batches()[0]).op_microseconds;
  ASSERT_EQ(times.size(), 1);
  EXPECT_GT(times[0], 0);
}

TEST(Cpu, PoolRunsEveryTaskOnceAndNoThreadTwiceAtATime) {
  for (const int threads : {1, 2, 5}) {
    cpu::ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    std::atomic<int> clashes = 0;
    for (int round = 0; round < 300; ++round) {
      // Now and then the workers get time to fall asleep.
      if (round % 50 == 0) std::this_thread::sleep_for(Milliseconds(5));
      std::vector<int> runs(round % 40);
      pool.run(std::ssize(runs), [&](int64_t task, int thread) {
        clashes += busy.at(thread)++;
        if (round % 30 == 0) std::this_thread::yield();
        ++runs[task];
        --busy[thread];
      });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
    }
    EXPECT_EQ(clashes, 0);
  }
}

TEST(Cpu, MemoryIsThatOfTheTightestControlGroup) {
  const DeviceInfo nested = cpu::describe_machine("tests/backend/machines/cgroup_v2");
  EXPECT_EQ(nested.name, "Example 9000");
  EXPECT_EQ(nested.total_bytes, 800'000);
  EXPECT_EQ(nested.free_bytes, 800'000 - (500'000 - 100'000 - 50'000));

  // Here the machine has less to spare than the group.
  const DeviceInfo busy = cpu::describe_machine("tests/backend/machines/cgroup_v1");
  EXPECT_EQ(busy.total_bytes, 3'500'000);
  EXPECT_EQ(busy.free_bytes, 3000 * 1024);
}

std::vector<int> processors_below(int count) {
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

TEST(Cpu, RanksGetPhysicalCoresAndStayOnTheirNodes) {
  // Two nodes of three cores; processors i and i + 6 share one.
  const auto share = [](int ranks, int index,
                        const std::vector<int>& allowed = processors_below(12)) {
    const cpu::CoreShare got =
        cpu::share_cores(allowed, ranks, index, "tests/backend/machines/two_sockets");
    return std::tuple(got.threads, got.nodes, got.processors);
  };
  using List = std::vector<int>;
  const List first{0, 1, 2, 6, 7, 8};
  const List second{3, 4, 5, 9, 10, 11};
  EXPECT_EQ(share(1, 0), std::tuple(6, List{0, 1}, processors_below(12)));
  EXPECT_EQ(share(2, 0), std::tuple(3, List{0}, first));
  EXPECT_EQ(share(2, 1), std::tuple(3, List{1}, second));
  EXPECT_EQ(share(3, 1), std::tuple(2, List{0, 1}, processors_below(12)));
  EXPECT_EQ(share(4, 1), std::tuple(1, List{0}, first));
  EXPECT_EQ(share(4, 2), std::tuple(1, List{1}, second));
  EXPECT_EQ(share(16, 15), std::tuple(1, List{1}, second));
  EXPECT_EQ(share(2, 1, {0, 6, 4}), std::tuple(1, List{1}, List{4}));
  EXPECT_EQ(share(1, 0, {0, 1, 6}), std::tuple(2, List{}, List{}));
}

TEST(Cpu, ThreadsKeepToTheQuotaOfAControlGroup) {
  const std::string root = "tests/backend/machines/cgroup_v2";  // It grants 3.5 cores.
  EXPECT_EQ(cpu::share_cores(processors_below(64), 2, 0, root).threads, 2);
  EXPECT_EQ(cpu::share_cores(processors_below(3), 1, 0, root).threads, 3);
}

TEST(Cpu, AThreadMovesToItsShare) {
  const std::vector<int> last{cpu::allowed_processors().back()};
  const std::jthread mover([&] {
    cpu::move_to({.nodes = {0}, .processors = last});
    EXPECT_EQ(cpu::allowed_processors(), last);
  });
}

}  // namespace
}  // namespace lockstep::test
