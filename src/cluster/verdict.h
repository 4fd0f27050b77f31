#pragma once

#include <string>
#include <vector>

#include "cluster/watchdog.h"

namespace lockstep {

struct Verdict {
  Incident incident;
  ErrorKind error = ErrorKind::kSystem;  // What the nodes exit with, if it ends the cell.
  bool requests_suspected = false;       // Whether what the ranks were computing can be the cause.
};

// Finds the culprits of an alarm, and the words for what has happened.
Verdict make_verdict(const FailureAlarm& alarm, const RankTable& ranks,
                     const FailurePolicy& policy);

// The verdict as every node prints it.
std::vector<std::string> lines_of(const Incident& incident);

}  // namespace lockstep
