#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>

#include "base/random.h"
#include "comm/gpu_ranks.h"
#include "comm/peer/wait_watch.h"

namespace lockstep::test {
namespace {

using Values = std::vector<uint16_t>;
constexpr auto kCounted = ExchangeForm::kCounted;

class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) GTEST_SKIP() << "this build or this machine has no GPU";
  }
};

// Every 128 values are E4M3 numbers, the largest among them, times a power of two.
Values exact_in_fp8(uint64_t key, int64_t count) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t group = random_bits(~key, i / 128);
    const auto code = static_cast<uint8_t>(random_bits(key, i));
    const bool largest = i % 128 == static_cast<int64_t>(group % 128) || (code & 0x7f) == 0x7f;
    const int power = static_cast<int>(group >> 32 & 7) - 12;
    values[i] = float_to_bf16(std::ldexp(largest ? 448 : f8e4m3_to_float(code), power));
  }
  return values;
}

Values arbitrary(uint64_t key, int64_t count) {
  Values values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = float_to_bf16(random_weight(key, i));
  return values;
}

// One step's inputs on one rank. The ranks of a lane have the same.
struct Step {
  struct Layer {
    int64_t first_row;  // In a pool of rows.
    std::vector<int32_t> experts;
    std::vector<float> weights;
  };

  StepShape shape;
  int32_t tokens = 0;
  std::vector<Layer> layers;
};

class Exchanges {
 public:
  static constexpr int64_t kSpareRows = 64;

  Exchanges(ForkedRanks& ranks, int rank, const MoeSizes& sizes, const GpuOptions& options)
      : layout_(ranks.layout),
        sizes_(sizes),
        lane_(layout_.place_of({rank}).lane),
        layers(exchange_layers(layout_, {rank}, sizes)),
        gpu(ranks, layers.program, options),
        pool_((sizes.weights ? arbitrary : exact_in_fp8)(
            lane_ + 1, (layout_.limits.max_step_tokens + kSpareRows) * sizes.hidden)) {}

  // In turn: a graph, ragged lanes, one token in all, one lane alone, and now and then nothing.
  StepShape shape_of(int seed) const {
    const int32_t most = layout_.limits.max_step_tokens;
    if (seed % 4 == 0) return gpu.graph_shape(most);
    std::mt19937 random(seed);
    StepShape shape{.lanes = std::vector<LaneRows>(layout_.lanes)};
    for (LaneRows& lane : shape.lanes) {
      if (seed % 4 == 1 && random() % 3 != 0) lane.tokens = 1 + static_cast<int>(random() % most);
    }
    LaneRows& chosen = shape.lanes[random() % layout_.lanes];
    if (seed % 4 > 1 && seed % 16 != 15) chosen.tokens = seed % 4 == 2 ? 1 : most;
    return shape;
  }

  // In its odd layers, all tokens choose among a few neighbouring experts: the first, in layer 1.
  Step step_of(int seed, StepShape shape) const {
    Step step{.shape = std::move(shape)};
    step.tokens = step.shape.lanes[lane_].tokens;
    std::mt19937 random(seed * 100 + lane_);
    for (int index = 0; index < sizes_.layers; ++index) {
      std::vector<int32_t> offered(index % 2 == 1 ? sizes_.top_k : sizes_.experts);
      const uint64_t room = sizes_.experts - offered.size() + 1;
      std::iota(offered.begin(), offered.end(), index == 1 ? 0 : random_bits(seed, index) % room);
      Step::Layer& layer = step.layers.emplace_back(
          Step::Layer{.first_row = static_cast<int64_t>(random() % kSpareRows)});
      for (int64_t choice = 0; choice < step.tokens * sizes_.top_k; ++choice) {
        const int64_t j = choice % sizes_.top_k;
        std::swap(offered[j], offered[j + random() % (offered.size() - j)]);
        layer.experts.push_back(offered[j]);
        layer.weights.push_back(random_unit(random(), 0));
      }
    }
    return step;
  }

  std::span<const uint16_t> input(const Step::Layer& layer, int64_t row) const {
    return std::span(pool_).subspan((layer.first_row + row) * sizes_.hidden, sizes_.hidden);
  }

  void load(const Step& step) {
    for (int index = 0; index < sizes_.layers; ++index) {
      const Layers::Buffers& own = layers.buffers[index];
      const Step::Layer& layer = step.layers[index];
      gpu.write(own.in, step.tokens, input(layer, 0).data());
      gpu.write(own.experts, step.tokens, layer.experts.data());
      if (sizes_.weights) gpu.write(own.weights, step.tokens, layer.weights.data());
    }
  }

  // Each layer's output.
  std::vector<Values> run(int32_t pass, const Step& step) {
    load(step);
    gpu.run(pass, step.shape);
    std::vector<Values> outputs;
    for (const Layers::Buffers& own : layers.buffers) {
      outputs.push_back(gpu.read(own.out, step.tokens));
    }
    return outputs;
  }

 private:
  const Layout& layout_;
  MoeSizes sizes_;
  int lane_;

 public:
  Layers layers;
  GpuRank gpu;

 private:
  Values pool_;
};

struct Scenario {
  int lanes = 2;
  int lane_width = 1;
  int32_t tokens = 9;
  bool fp8 = false;
  MoeSizes sizes;
  int distinct_steps = 32;
  int steps = 1000;  // Of sizes.layers rounds each.
  bool as_if_alone = false;
  ScaleFormat scale_format = ScaleFormat::kFloat32;
};

MoeSizes sizes_of(const Scenario& scenario) {
  MoeSizes sizes = scenario.sizes;
  if (scenario.fp8) sizes.fp8_dispatch = scenario.scale_format;
  return sizes;
}

// Lanes are at most two ranks wide, where NCCL's sum can only have the same bits.
void compare_with_counted_exchange(const Scenario& scenario) {
  ForkedRanks ranks(gpu_layout(scenario.lanes, scenario.lane_width, scenario.tokens, kCounted));
  ranks.run_unconnected([&](int rank) {
    Exchanges own(ranks, rank, sizes_of(scenario), {.as_if_alone = scenario.as_if_alone});
    std::vector<Step> steps;
    std::vector<std::vector<Values>> expected;
    for (int seed = 0; seed < scenario.distinct_steps; ++seed) {
      steps.push_back(own.step_of(seed, own.shape_of(seed)));
      expected.push_back(own.run(kOverNccl, steps.back()));
    }
    own.gpu.capture(kOverPeers, scenario.tokens);
    int wrong = 0;
    for (int i = 0; i < scenario.steps; ++i) {
      const size_t which = i < std::ssize(steps) ? i : random_bits(0, i) % steps.size();
      // Each rank is sometimes the late one.
      if (random_bits(rank + 1, i) % 64 == 0) std::this_thread::sleep_for(Milliseconds(2));
      if (own.run(kOverPeers, steps[which]) != expected[which] && wrong++ == 0) {
        ADD_FAILURE() << "rank " << rank << " first differs in step " << i << ", of seed " << which;
      }
    }
    EXPECT_EQ(wrong, 0);
    ranks.meet();
  });
}

class WithMps : public OnGpu {
 protected:
  static void SetUpTestSuite() {
    if (has_gpu()) daemon_.emplace();
  }
  static void TearDownTestSuite() { daemon_.reset(); }

 private:
  static inline std::optional<SharedGpu> daemon_;
};

constexpr MoeSizes kV3{.layers = 2, .hidden = 7168, .experts = 256, .top_k = 8};

TEST_F(WithMps, TwoRanksExchange) {
  compare_with_counted_exchange({.sizes = {.hidden = 40}});
}

TEST_F(WithMps, ThreeRanksExchangeInFp8) {
  compare_with_counted_exchange({.lanes = 3, .fp8 = true});
}

TEST_F(WithMps, FiveRanksExchangeWithThreeExperts) {
  compare_with_counted_exchange({.lanes = 5, .sizes = {.experts = 3, .top_k = 2}});
}

TEST_F(WithMps, ThreeLanesOfTwoExchange) {
  compare_with_counted_exchange({.lanes = 3, .lane_width = 2});
}

TEST_F(WithMps, EightRanksExchangeInFp8) {
  compare_with_counted_exchange({.lanes = 8, .fp8 = true});
}

TEST_F(WithMps, EightRanksExchangeAtV3sSizes) {
  compare_with_counted_exchange(
      {.lanes = 8, .tokens = 128, .fp8 = true, .sizes = kV3, .distinct_steps = 4, .steps = 20});
}

// The counted exchange sends bfloat16, and these inputs do not fit into FP8.
TEST_F(WithMps, Fp8DispatchChangesNoBitOfFp8Experts) {
  for (const ScaleFormat format : {ScaleFormat::kFloat32, ScaleFormat::kPowerOfTwo}) {
    compare_with_counted_exchange({.lanes = 4,
                                   .tokens = 256,
                                   .fp8 = true,
                                   .sizes = {.layers = 1, .weights = DType::kF8E4M3},
                                   .distinct_steps = 1,
                                   .steps = 3,
                                   .scale_format = format});
  }
}

TEST_F(WithMps, RowsGoOnlyToTheRanksOfTheirExperts) {
  const Scenario scenario{.lanes = 3, .sizes = {.layers = 2}};
  ForkedRanks ranks(gpu_layout(scenario.lanes, 1, scenario.tokens, kCounted));
  ranks.run_unconnected([&](int rank) {
    Exchanges own(ranks, rank, sizes_of(scenario), {});
    Step step = own.step_of(0, {.lanes = {{9}, {9}, {9}}});
    step.layers[0] = step.layers[1];
    own.run(kOverPeers, step);
    const Values received = own.gpu.read(own.layers.received, 27);
    EXPECT_EQ(received == Values(received.size()), rank != 0);
    ranks.meet();
  });
}

// Values repeat with a period that divides no size here, so one period of sums serves any message.
class Summands {
 public:
  Summands(int members, int rank) : sums_(kPeriod) {
    std::vector<float> totals(kPeriod);
    for (int member = 0; member < members; ++member) {
      Values terms = arbitrary(member, kPeriod);
      // These NaNs look like a word that has not arrived.
      if (member == 1) std::fill_n(terms.begin(), 16, 0xffff);
      for (int64_t i = 0; i < kPeriod; ++i) totals[i] += bf16_to_float(terms[i]);
      if (member == rank) terms_ = terms;
    }
    constexpr uint16_t kNanOfGpus = 0x7fff;
    for (int64_t i = 0; i < kPeriod; ++i) {
      sums_[i] = std::isnan(totals[i]) ? kNanOfGpus : float_to_bf16(totals[i]);
    }
  }

  Values terms(uint64_t start, int64_t count) const { return repeat(terms_, start, count); }
  Values sums(uint64_t start, int64_t count) const { return repeat(sums_, start, count); }

 private:
  static constexpr int64_t kPeriod = 10'007;

  static Values repeat(const Values& period, uint64_t start, int64_t count) {
    Values values(period.begin() + static_cast<int64_t>(start % kPeriod), period.end());
    while (std::ssize(values) < count) values.insert(values.end(), period.begin(), period.end());
    values.resize(count);
    return values;
  }

  Values terms_;
  Values sums_;
};

void compare_with_plain_sum(int members, int steps, bool as_if_alone = false) {
  constexpr int kLayers = 10;
  constexpr int64_t kHidden = 7168;
  constexpr int32_t kMostRows = kMostPeerSumBytes / (2 * kHidden);
  constexpr int32_t kGraphRows = 3;
  ForkedRanks ranks(gpu_layout(1, members, kMostRows, ExchangeForm::kGathered));
  ranks.run_unconnected([&](int rank) {
    const Layers layers = sum_layers(ranks.layout, {rank}, kLayers, kHidden);
    GpuRank gpu(ranks, layers.program, {.as_if_alone = as_if_alone, .nccl = false});
    const Summands summands(members, rank);
    gpu.capture(kOverPeers, kGraphRows);
    int wrong = 0;
    for (int step = 0; step < steps; ++step) {
      const uint64_t most = step % 100 == 1 ? kMostRows : 5;
      const auto rows = static_cast<int32_t>(step == 0 ? kMostRows : random_bits(1, step) % most);
      const auto start = [&](int layer) { return random_bits(step, layer); };
      for (int i = 0; i < kLayers; ++i) {
        gpu.write(layers.buffers[i].out, rows, summands.terms(start(i), rows * kHidden).data());
      }
      gpu.run(kOverPeers,
              rows == kGraphRows ? gpu.graph_shape(rows) : StepShape{.lanes = {{rows}}});
      for (int i = 0; i < kLayers; ++i) {
        wrong += gpu.read(layers.buffers[i].out, rows) != summands.sums(start(i), rows * kHidden);
      }
    }
    EXPECT_EQ(wrong, 0) << "rank " << rank;
    ranks.meet();
  });
}

TEST_F(WithMps, EveryRankGetsThePlainSum) {
  for (const int members : {2, 5, 8}) compare_with_plain_sum(members, 1000);
}

// Their kernels fill the GPU, so the ranks have to take turns.
TEST_F(OnGpu, KernelsLaunchedAsOnGpusOfTheirOwn) {
  compare_with_counted_exchange({.tokens = 64,
                                 .fp8 = true,
                                 .sizes = kV3,
                                 .distinct_steps = 3,
                                 .steps = 6,
                                 .as_if_alone = true});
}

// Allows for three roundings to bfloat16.
bool is_normed(std::span<const uint16_t> in, int factor, const uint16_t* out) {
  double squares = 0;
  for (const uint16_t value : in) squares += std::pow(bf16_to_float(value), 2);
  const double scale = factor / std::sqrt(squares / static_cast<double>(in.size()) + 1e-6);
  return std::ranges::all_of(in, [&](uint16_t value) {
    const double expected = scale * bf16_to_float(value);
    return std::abs(bf16_to_float(*out++) - expected) <= 3 * 0x1p-8 * std::abs(expected);
  });
}

// Rank r's norms multiply by 2^r, so a row's sum shows which ranks have added to it.
void compare_with_host(const Scenario& scenario) {
  const MoeSizes& sizes = scenario.sizes;
  ForkedRanks ranks(gpu_layout(scenario.lanes, 1, scenario.tokens, kCounted));
  ranks.run_unconnected([&](int rank) {
    Exchanges own(ranks, rank, sizes_of(scenario), {.nccl = false});
    own.gpu.write(own.layers.norm, 1, std::vector(sizes.hidden, std::ldexp(1.0F, rank)).data());
    own.gpu.capture(kOverPeers, scenario.tokens);
    int wrong = 0;
    for (int seed = 0; seed < scenario.steps; ++seed) {
      const Step step = own.step_of(seed, own.shape_of(seed));
      const std::vector<Values> outputs = own.run(kOverPeers, step);
      for (int64_t i = 0; i < int64_t{sizes.layers} * step.tokens; ++i) {
        const int64_t row = i % step.tokens;
        const Step::Layer& layer = step.layers[i / step.tokens];
        int holders = 0;
        for (int member = 0; member < scenario.lanes; ++member) {
          const Range held = split(sizes.experts, scenario.lanes, member);
          for (const int32_t expert :
               std::span(layer.experts).subspan(row * sizes.top_k, sizes.top_k)) {
            if (held.contains(expert)) holders |= 1 << member;
          }
        }
        const uint16_t* out = &outputs[i / step.tokens][row * sizes.hidden];
        wrong += !is_normed(own.input(layer, row), holders + (1 << rank), out);
      }
    }
    EXPECT_EQ(wrong, 0) << "rank " << rank;
    ranks.meet();
  });
}

// These two reach every kernel in a few steps and need no NCCL, which suits compute-sanitizer.
TEST_F(OnGpu, WithoutNcclTheExchangeMatchesTheHost) {
  for (const bool fp8 : {false, true}) {
    compare_with_host({.lanes = 3, .tokens = 40, .fp8 = fp8, .sizes = {.layers = 2}, .steps = 4});
  }
}

TEST_F(OnGpu, WithoutNcclTheSumMatchesTheHost) {
  compare_with_plain_sum(3, 4, /*as_if_alone=*/true);
}

// Rank 3 sends nothing to rank 2 in that op.
void expect_report(const std::string& op, const std::string& group) {
  const Scenario scenario{.lanes = 2, .lane_width = 2, .sizes = {.layers = 3}};
  ForkedRanks ranks(gpu_layout(2, 2, scenario.tokens, kCounted));
  ranks.run_unconnected([&](int rank) {
    Exchanges own(ranks, rank, sizes_of(scenario),
                  {.deadline = Milliseconds(rank == 2 ? 2000 : 600'000),
                   .injection = "drop,rank=3,peer=2,op=" + op});
    const Step step = own.step_of(0, {.lanes = {{9}, {9}}});
    own.load(step);
    ranks.meet();
    if (rank == 2) {
      EXPECT_THROW(own.gpu.run(kOverPeers, step.shape), Error);
      EXPECT_EQ(own.gpu.peers->overdue_wait().value_or("nothing"),
                fmt::format("{}: {} waited 2 s on the GPU for rank 3", group, op));
    } else {
      // The others come to wait for rank 2, until they are released.
      own.gpu.launch(kOverPeers, step.shape);
      const RankCounters::Messages& messages = own.gpu.page.counters.peers[2];
      while (messages.expected == messages.received) ASSERT_FALSE(own.gpu.poll());
    }
    ranks.meet();
    own.gpu.peers.reset();
    EXPECT_THROW(while (!own.gpu.poll()) continue, Error);
    ranks.meet();
  });
}

TEST_F(OnGpu, AMissingPeerIsReportedWithLayerAndPhase) {
  expect_report("layers.1.moe.dispatch", "expert exchange of stage 0 (ranks 0-3)");
  expect_report("layers.1.moe.combine", "expert exchange of stage 0 (ranks 0-3)");
  expect_report("layers.0.moe.reduce", "tensor parallelism of lane 1, stage 0 (ranks 2-3)");
}

TEST(WaitWatch, ShowsTheMissingPeerUntilItArrives) {
  Layout layout = gpu_layout(1, 3, 1, ExchangeForm::kGathered, /*peer_memory=*/false);
  layout.groups = make_groups(layout);
  const Program program = sum_layers(layout, {0}, 4, 8).program;
  const auto page = std::make_unique<RankPage>();
  comm::WaitBoard board{};
  comm::WaitWatch watch(program, page->progress, page->counters);
  watch.add(layout.groups[0], board);
  const auto counts = [&](int peer) {
    watch.show();
    const RankCounters::Messages& messages = page->counters.peers[peer];
    return std::array<uint32_t, 3>{messages.sent, messages.expected, messages.received};
  };

  page->progress.step = 10;
  page->progress.op = 4;  // The third Start of four.
  board.missing[2] = 1;
  board.missing_sum[1] = 1;
  EXPECT_EQ(counts(1), (std::array{43U, 43U, 43U}));
  EXPECT_EQ(counts(2), (std::array{43U, 43U, 42U}));
  EXPECT_EQ(page->counters.transfers, 1);
  EXPECT_FALSE(watch.overdue(Milliseconds(500)));

  board.overdue = 1;
  const std::string wait =
      "tensor parallelism of lane 0, stage 0 (ranks 0-2): layers.2.moe.reduce waited 0.5 s on the "
      "GPU for rank ";
  EXPECT_EQ(watch.overdue(Milliseconds(500)), wait + "2");
  board.missing[2] = 0;
  EXPECT_EQ(watch.overdue(Milliseconds(500)), wait + "1");
  EXPECT_EQ(counts(2), (std::array{43U, 43U, 43U}));
}

}  // namespace
}  // namespace lockstep::test
