#include "backend/cuda/divisor.h"

#include <gtest/gtest.h>

#include <limits>

#include "base/random.h"

namespace lockstep::cuda {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();

// An inexact multiplier shows first beside the last multiple of the divisor.
void check_divisor(int by) {
  const Divisor divisor(by);
  const int last = kLargest / by * by;
  const auto any = static_cast<int>(random_bits(1, by) % kLargest);
  for (const int number : {0, 1, by - 1, by, any, last - 1, last, kLargest}) {
    ASSERT_EQ(number / divisor, number / by) << number << " by " << by;
    ASSERT_EQ(number % divisor, number % by) << number << " by " << by;
  }
}

TEST(Divisor, AgreesWithTheLanguage) {
  for (int by = 1; by <= 5000; ++by) check_divisor(by);
  for (int shift = 12; shift < 31; ++shift) {
    for (const int offset : {-1, 0, 1}) check_divisor((1 << shift) + offset);
  }
  check_divisor(kLargest);
}

// A product that is absent has no items.
TEST(Divisor, TakesZeroAsOne) {
  EXPECT_EQ(7 / Divisor(0), 7);
}

}  // namespace
}  // namespace lockstep::cuda
