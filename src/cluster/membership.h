#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/node_messages.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "plan/cell_command.h"
#include "plan/identity.h"
#include "plan/prefill_allowlist.h"

namespace lockstep {

// How one node takes part in a cell.
struct Membership {
  int node = 0;
  std::optional<Endpoint> leader;  // Needed with more than one node.
  double join_seconds = 0;
  double drain_seconds = 0;  // How long open requests may take after SIGTERM.
  Credentials credentials;
  std::string build;  // As in "0.1.0 (build 3f9a...)".
  std::string incident_folder;
  std::vector<NamedSetting> facts;
  NodeInfo info;  // Its address, like that of `spec`, is found on joining.
  NodeSpec spec;
  CellIdentity identity;                               // Only on node 0, as are the next three.
  std::string weight_version = kDefaultWeightVersion;  // At first.
  Endpoint bootstrap;                               // Where a prefill cell waits for decode cells.
  std::shared_ptr<PrefillAllowlist> prefill_cells;  // Those that a decode cell may connect to.
  // Throws if this node, at this address, cannot run its part of the layout.
  std::function<void(const Layout&, const std::string& address)> check;
  // On the other nodes: called when the cell is first ready. May be empty.
  std::function<void()> on_ready;

  // Sets both addresses, and makes the check.
  void settle_at(const Layout& layout, const std::string& address) {
    info.address = spec.address = address;
    if (check && node < layout.nodes) check(layout, address);
  }
};

}  // namespace lockstep
