#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace lockstep {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// As in "29.3 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace lockstep
