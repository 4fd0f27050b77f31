#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/units.h"
#include "comm/peer/wait_board.h"
#include "plan/layout.h"
#include "plan/progress.h"
#include "program/position.h"
#include "program/program.h"

namespace lockstep::comm {

// Passes on what a rank's waiting kernels report, in the terms that diagnosis uses.
class WaitWatch {
 public:
  // Every reference here outlives it. A waiting kernel keeps its op stamped in `progress`.
  WaitWatch(const Program& program, const Progress& progress, RankCounters& counters);

  void add(const Group& group, const WaitBoard& board);

  // Each op that begins communication counts as one message to and from every peer. The ranks of a
  // stage have the same ones, so a peer that has begun the awaited op has sent what is missing.
  void show();
  std::optional<std::string> overdue(Milliseconds deadline) const;

 private:
  struct Watched {
    const Group* group;
    const WaitBoard* board;
  };

  const Program& program_;
  const Progress& progress_;
  RankCounters& counters_;
  std::vector<uint32_t> starts_before_;  // By op, and then in all.
  std::vector<Watched> watched_;

  uint32_t shown_starts_ = 0;
  std::vector<int> shown_missing_;
};

}  // namespace lockstep::comm
