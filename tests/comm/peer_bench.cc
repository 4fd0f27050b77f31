// Times peer memory against NCCL at DeepSeek-V3's sizes, between ranks that share one GPU.
// Usage: peer_bench [RANKS]

#include <algorithm>
#include <array>

#include "base/random.h"
#include "comm/gpu_ranks.h"

namespace lockstep::test {
namespace {

constexpr std::array kTokens = {1, 16, 128};
constexpr MoeSizes kSizes{.hidden = 7168, .experts = 256, .top_k = 8};
constexpr int kLayersOverNccl = 8;
constexpr int kLayersOverPeers = 200;

// Each token takes two experts from each of four groups, the most groups that V3 allows.
void route(GpuRank& gpu, const Layers& layers) {
  std::vector<int32_t> choices;
  for (int64_t i = 0; i < kTokens.back() * kSizes.top_k; ++i) {
    constexpr int kGroupExperts = 32;
    const int64_t first_group = random_bits(layers.program.rank.value, i / kSizes.top_k) % 8;
    const int64_t group = (first_group + i % kSizes.top_k / 2) % 8;
    choices.push_back(static_cast<int32_t>(group * kGroupExperts + i % kGroupExperts));
  }
  for (const Layers::Buffers& own : layers.buffers) {
    gpu.write(own.experts, kTokens.back(), choices.data());
  }
}

// The median over some steps.
double microseconds_a_step(GpuRank& gpu, const Layout& layout, int32_t tokens) {
  const int32_t pass = layout.peer_paths.any() ? kOverPeers : kOverNccl;
  if (layout.passes()[pass].exchange != ExchangeForm::kCounted) gpu.capture(pass, tokens);
  std::array<double, 7> times{};
  for (double& time : times) {
    const Clock::time_point start = Clock::now();
    gpu.run(pass, gpu.graph_shape(tokens));
    time = seconds_since(start) * 1e6;
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void measure(const char* name, Layout layout, std::optional<ScaleFormat> fp8 = {}) {
  ForkedRanks ranks(std::move(layout));
  ranks.run_unconnected([&](int rank) {
    MoeSizes sizes = kSizes;
    sizes.fp8_dispatch = fp8;
    sizes.layers = ranks.layout.peer_paths.any() ? kLayersOverPeers : kLayersOverNccl;
    const Layers layers = ranks.layout.lanes > 1
                              ? exchange_layers(ranks.layout, {rank}, sizes)
                              : sum_layers(ranks.layout, {rank}, sizes.layers, sizes.hidden);
    GpuRank gpu(ranks, layers.program, {});
    route(gpu, layers);
    std::string line = fmt::format("{:<36}", name);
    for (const int32_t tokens : kTokens) {
      line +=
          fmt::format("{:>10.1f}", microseconds_a_step(gpu, ranks.layout, tokens) / sizes.layers);
    }
    if (rank == 0) fmt::print("{}\n", line);
    ranks.meet();
  });
}

void measure_all(int members) {
  using enum ExchangeForm;
  const SharedGpu daemon;
  const int32_t most = kTokens.back();
  fmt::print("{} ranks on one GPU: microseconds a layer, with {}, {} and {} tokens a lane\n",
             members, kTokens[0], kTokens[1], kTokens[2]);
  measure("all-reduce, peer memory", gpu_layout(1, members, most, kGathered));
  measure("all-reduce, NCCL", gpu_layout(1, members, most, kGathered, false));
  const Layout lanes = gpu_layout(members, 1, most, kCounted);
  measure("exchange, peer memory, FP8", lanes, ScaleFormat::kFloat32);
  measure("exchange, peer memory, bfloat16", lanes);
  measure("exchange, NCCL, counted", gpu_layout(members, 1, most, kCounted, false));
  measure("exchange, NCCL, all-gather", gpu_layout(members, 1, most, kGathered, false));
}

}  // namespace
}  // namespace lockstep::test

int main(int count, char** words) {
  const long members = count > 1 ? std::strtol(words[1], nullptr, 10) : lockstep::kMostPeers;
  if (members < 2 || members > lockstep::kMostPeers || !lockstep::test::has_gpu()) {
    fmt::print(stderr, "peer_bench needs a GPU, and takes a number of ranks from 2 to {}\n",
               lockstep::kMostPeers);
    return 2;
  }
  lockstep::test::measure_all(static_cast<int>(members));
  return ::testing::Test::HasFailure() ? 1 : 0;
}
