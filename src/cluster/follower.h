#pragma once

#include <string>

#include "cluster/membership.h"

namespace lockstep {

// The life of a node other than node 0: join, then carry messages between the leader and this
// node's supervisor. Returns when the cell or this node is stopped; throws the cell's failure.
void run_follower(Membership membership);

// Tells the leader, if it can be reached within a few seconds, why this node cannot take part.
void report_absence(Membership membership, const std::string& reason);

}  // namespace lockstep
