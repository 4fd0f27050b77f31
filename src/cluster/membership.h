#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cluster/socket.h"
#include "control/node_messages.h"
#include "plan/identity.h"

namespace lockstep {

// How one node takes part in a cell.
struct Membership {
  int node = 0;
  std::optional<Endpoint> leader;  // Needed with more than one node.
  double join_seconds = 0;
  double drain_seconds = 0;  // How long open requests may take after SIGTERM.
  std::string token;         // Empty lets anyone join.
  std::string build;         // As in "0.1.0 (build 3f9a...)".
  std::string incident_folder;
  std::vector<Fact> facts;
  NodeInfo info;  // Its address, like that of `spec`, is found on joining.
  NodeSpec spec;
  CellIdentity identity;  // Only on node 0, as is the next.
  Endpoint bootstrap;     // Where a prefill cell waits for decode cells.
  // Throws if this node, at this address, cannot run its part of the layout.
  std::function<void(const Layout&, const std::string& address)> check;

  // Sets both addresses, and makes the check.
  void settle_at(const Layout& layout, const std::string& address) {
    info.address = spec.address = address;
    if (check && node < layout.nodes) check(layout, address);
  }
};

}  // namespace lockstep
