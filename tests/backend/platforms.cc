#include <hwy/targets.h>

#include <algorithm>

#include "backend/bench.h"
#include "backend/cpu/kernels.h"
#include "support/gpu.h"

namespace lockstep::test {
namespace {

std::string instruction_set_without(int64_t disabled_targets) {
  hwy::DisableTargets(disabled_targets);
  std::string name = cpu::best_kernels().name;
  hwy::DisableTargets(0);
  return name;
}

std::vector<Platform> main_platforms() {
  std::vector<Platform> all = platforms();
  std::erase_if(all, [](const Platform& platform) {
    return platform.device == Device::kCpu && platform.name != "cpu_bf16";
  });
  return all;
}

}  // namespace

std::vector<Platform> platforms() {
  using enum DType;
  std::vector<Platform> all = {{.name = "cpu_f32", .page_size = 1},
                               {.name = "cpu_bf16", .weights = kBF16, .cache = kBF16, .threads = 3},
                               {.name = "cpu_f16", .weights = kF16, .threads = 2}};
  std::string last = instruction_set_without(0);
  for (const int64_t disabled : {HWY_AVX3, HWY_AVX3 | HWY_AVX2}) {
    const std::string name = instruction_set_without(disabled);
    if (std::exchange(last, name) == name) continue;
    all.push_back(
        {.name = "cpu_" + name, .weights = kBF16, .cache = kBF16, .disabled_targets = disabled});
  }
  for (const bool deterministic : {false, true}) {
    all.push_back(
        {deterministic ? "cuda_deterministic" : "cuda", Device::kCuda, kBF16, kBF16, kBF16, 64});
    all.back().deterministic = deterministic;
  }
  return all;
}

std::vector<Platform> platforms_on(Device device) {
  std::vector<Platform> all = platforms();
  std::erase_if(all, [&](const Platform& platform) { return platform.device != device; });
  return all;
}

void Ops::SetUp() {
  if (on_cpu()) return;
  if (!machine_has_gpu()) GTEST_SKIP() << kNoGpu;
  if (!built_with_cuda()) GTEST_SKIP() << "this build has no CUDA";
}

INSTANTIATE_TEST_SUITE_P(, Ops, ::testing::ValuesIn(platforms()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, LargeOps, ::testing::ValuesIn(main_platforms()),
                         ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Cuda, ::testing::ValuesIn(platforms_on(Device::kCuda)),
                         ::testing::PrintToStringParamName());

}  // namespace lockstep::test
