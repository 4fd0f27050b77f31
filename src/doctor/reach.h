#pragma once

#include <vector>

#include "doctor/meeting.h"
#include "preflight/finding.h"

namespace lockstep::checkup {

// A connection from one node to another that did not carry both a small and a large message.
struct FailedConnection {
  int32_t from = 0;
  int32_t to = 0;
  preflight::Finding finding;

  LOCKSTEP_WIRE_FIELDS(from, to, finding)
};

// Every node calls every other on a port that the kernel picks, as NCCL and UCX do. All nodes get
// the same result.
std::vector<FailedConnection> find_blockages(NodeRendezvous& meeting);

// What the leader's name means on this node.
preflight::Finding check_leader_name(const NodeRendezvous& meeting);

}  // namespace lockstep::checkup
