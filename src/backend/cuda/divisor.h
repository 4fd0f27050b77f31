#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace lockstep::cuda {

// A number that the host knows and a kernel divides by. A GPU has no instruction for that, and `/`
// takes it about 150 cycles, which count where a decode step waits for them. This takes a tenth.
class Divisor {
 public:
  // 0 counts as 1.
  constexpr explicit Divisor(int64_t value = 1)
      : value_(static_cast<int>(std::max<int64_t>(value, 1))),
        shift_(std::bit_width<uint32_t>(value_ - 1)),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << (31 + shift_)) - 1) / value_ + 1)) {}

  constexpr int value() const { return value_; }

  // Both are exact for any `number` that is not negative.
  friend constexpr int operator/(int number, const Divisor& by) {
    const auto high = static_cast<uint32_t>(uint64_t{2U * number} * by.multiplier_ >> 32);
    return static_cast<int>(high >> by.shift_);
  }
  friend constexpr int operator%(int number, const Divisor& by) {
    return number - number / by * by.value_;
  }

 private:
  int value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

}  // namespace lockstep::cuda
