#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/units.h"

namespace lockstep {

// How much of the time since the last look counts towards a deadline. Every loop that watches looks
// several times a second, so after a longer gap the watcher itself has not been running, and that
// is no evidence against anyone.
inline double waking(double seconds) {
  return std::min(seconds, 0.5);
}

inline double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

class Stopwatch {
 public:
  // Seconds since the last call.
  double lap() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - before).count();
  }

 private:
  Clock::time_point last_ = Clock::now();
};

}  // namespace lockstep
