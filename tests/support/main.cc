// The entry point of every unit-test program. Where CI is set, only a missing GPU may skip a test.
#include <gtest/gtest.h>

#include <cstdio>
#include <string>

#include "base/file.h"
#include "support/gpu.h"

namespace lockstep::test {
namespace {

class SkipsFail : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& test) override {
    const ::testing::TestResult& result = *test.result();
    if (!result.Skipped()) return;
    const std::string reason = result.GetTestPartResult(result.total_part_count() - 1).message();
    if (machine_has_gpu() || reason.find(kNoGpu) == std::string::npos) {
      ADD_FAILURE() << "in CI only a missing GPU may skip a test: " << reason;
    }
  }
};

}  // namespace
}  // namespace lockstep::test

int main(int argc, char** argv) {
  ::testing::InitGoogleTest(&argc, argv);
  if (lockstep::environment("CI").empty()) return RUN_ALL_TESTS();
  ::testing::UnitTest& tests = *::testing::UnitTest::GetInstance();
  tests.listeners().Append(new lockstep::test::SkipsFail);
  const int status = RUN_ALL_TESTS();
  if (tests.disabled_test_count() == 0) return status;
  std::fputs("in CI no test may be disabled\n", stderr);
  return 1;
}
