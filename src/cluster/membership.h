#pragma once

#include <optional>
#include <vector>

#include "cluster/socket.h"
#include "control/node_messages.h"

namespace lockstep {

// How one node takes part in a cell.
struct Membership {
  int node = 0;
  std::optional<Endpoint> leader;  // Needed with more than one node.
  Milliseconds join_timeout{0};
  std::vector<Fact> facts;
  NodeSpec spec;  // Its address is found on joining.
};

}  // namespace lockstep
