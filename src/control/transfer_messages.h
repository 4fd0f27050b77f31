#pragma once

#include <string>
#include <variant>
#include <vector>

#include "control/node_messages.h"
#include "plan/identity.h"
#include "plan/transfer.h"

// What the leaders of a decode cell and a prefill cell say to each other. The decode cell dials the
// other's bootstrap port. The handshake carries a Hello, and the reply is a PrefillCellInfo or a
// Shutdown. A connection lasts for one epoch of both cells at most, and its leases end with it.
namespace lockstep {

struct PrefillCellInfo {
  CellIdentity identity;
  // An empty address stands for the one that the connection was made to.
  std::vector<std::vector<KvSourceRank>> lanes;

  LOCKSTEP_WIRE_FIELDS(identity, lanes)
};

struct Ping {
  LOCKSTEP_WIRE_FIELDS()
};

using ToPrefill = std::variant<Ping, KvRequest>;
using ToDecode = std::variant<Shutdown, PrefillCellInfo, Ping, KvReply>;

}  // namespace lockstep
