#pragma once

#include <cstdint>

#include "base/units.h"
#include "base/wire.h"

namespace lockstep {

// Serving for this long ends a row of restarts.
inline constexpr double kSecondsToForgive = 600;

// How long a cell waits and how often it tries. Times are in seconds.
struct FailurePolicy {
  double stall = 3;          // With no progress and no work being done, until the verdict.
  double grace = 35;         // From that verdict until the restart.
  double watchdog = 300;     // With no progress at all, however busy the ranks look.
  double rejoin = 300;       // For a lost node.
  double transfer = 10;      // With no sign of life from the other cell of a KV transfer.
  int32_t max_restarts = 8;  // In a row.
  int32_t max_replays = 8;   // Of one request.
  int32_t min_nodes = 1;     // On which it serves on.

  LOCKSTEP_WIRE_FIELDS(stall, grace, watchdog, rejoin, transfer, max_restarts, max_replays,
                       min_nodes)
};

inline Milliseconds from_seconds(double seconds) {
  return Milliseconds(static_cast<int64_t>(seconds * 1000));
}

}  // namespace lockstep
