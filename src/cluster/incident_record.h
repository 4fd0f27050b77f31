#pragma once

#include <deque>
#include <string>
#include <vector>

#include "cluster/rank_table.h"

namespace lockstep {

struct RankRecord {
  RankStatus status;
  std::string state;  // "stopped", "silent", "waiting", "working" or "idle".
  int64_t steps_done = 0;
  std::vector<RankId> waits_for;
  std::vector<std::string> recent_ops;  // Of its Program, up to its stamp.
  std::string output;
};

// The cell as it stood at a verdict. Of requests it holds only how many rows they took.
struct IncidentRecord {
  Incident incident;
  Layout layout;
  std::vector<NodeInfo> nodes;
  std::vector<RankRecord> ranks;
  std::deque<StepShape> recent_steps;
  LoadStatus load;
};

// Fills in the layout, the nodes and the ranks.
IncidentRecord record_of(Incident incident, const RankTable& ranks);

}  // namespace lockstep
