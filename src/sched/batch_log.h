#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "sched/scheduler.h"

namespace lockstep {

// Each lane's "Prefill batch" and "Decode batch" lines, with the fields that SGLang logs.
class BatchLog {
 public:
  // A lane gets a line for each step with prompt tokens, and for every `interval` that decode.
  BatchLog(int lanes, int interval) : lanes_(lanes), interval_(interval) {}

  // Call it with every plan, as soon as `scheduler` has made it. `seconds` is any steady clock's.
  std::vector<std::string> lines_for(const StepPlan& plan, const Scheduler& scheduler,
                                     double seconds);

 private:
  // Since the lane's last line on decoding.
  struct Tally {
    int steps = 0;
    int64_t tokens = 0;
    double since = 0;
    int64_t verifications = 0;  // The lane's totals at that time.
    int64_t accepted_drafts = 0;
  };

  static Tally begin_tally(const LoadStatus& load, double seconds) {
    return {0, 0, seconds, load.verifications, load.accepted_drafts};
  }

  std::vector<Tally> lanes_;
  int interval_;
};

}  // namespace lockstep
