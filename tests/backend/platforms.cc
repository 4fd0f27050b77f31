#include "backend/bench.h"
#include "base/error.h"

namespace lockstep::test {
namespace {

// Empty if there is a GPU to run on.
std::string why_no_cuda() {
  alignas(4096) static Progress progress;
  try {
    make_cuda_backend({.progress = &progress});
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::vector<Platform> platforms() {
  using enum DType;
  return {{.name = "cpu_f32", .page_size = 1},
          {.name = "cpu_bf16", .weights = kBF16, .cache = kBF16, .threads = 3},
          {.name = "cpu_f16", .weights = kF16, .threads = 2},
          {"cuda", Device::kCuda, kBF16, kBF16, kBF16, 64}};
}

}  // namespace

void Ops::SetUp() {
  if (on_cpu()) return;
  static const std::string reason = why_no_cuda();
  if (!reason.empty()) GTEST_SKIP() << reason;
}

INSTANTIATE_TEST_SUITE_P(, Ops, ::testing::ValuesIn(platforms()),
                         ::testing::PrintToStringParamName());

}  // namespace lockstep::test
