// Tests that skip, for tests/e2e/test_ci.py to see what main.cc makes of them.
#include <gtest/gtest.h>

#include "support/gpu.h"

namespace lockstep::test {
namespace {

TEST(Skips, ForAFile) {
  GTEST_SKIP() << "a file is missing";
}

TEST(Skips, ForAGpu) {
  if (!machine_has_gpu()) GTEST_SKIP() << kNoGpu;
}

}  // namespace
}  // namespace lockstep::test
