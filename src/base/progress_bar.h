#pragma once

#include <cstdint>
#include <string>

#include "base/units.h"

namespace lockstep {

// Shows how much is done on standard error: a bar on a terminal, a log line every few seconds
// elsewhere.
class ProgressBar {
 public:
  enum class Unit : uint8_t { kBytes, kItems };

  explicit ProgressBar(std::string label, Unit unit = Unit::kBytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // Cheap enough to call for every block.
  void update(int64_t done, int64_t total);

 private:
  std::string label_;
  Unit unit_;
  bool terminal_;
  bool line_open_ = false;
  Clock::time_point last_shown_ = Clock::now();
};

}  // namespace lockstep
