#pragma once

#include <cstdint>

#include "base/wire.h"
#include "plan/progress.h"

namespace lockstep {

// A reading of a rank's Progress, with what its supervisor knows of the process.
struct Position {
  int32_t pid = 0;
  bool suspended = false;  // By SIGSTOP or the like.
  int64_t step = 0;
  int32_t op = kNoOp;
  int64_t steps_done = 0;
  int64_t bytes_loaded = 0;
  int64_t bytes_to_load = 0;

  bool operator==(const Position&) const = default;
  LOCKSTEP_WIRE_FIELDS(pid, suspended, step, op, steps_done, bytes_loaded, bytes_to_load)
};

}  // namespace lockstep
