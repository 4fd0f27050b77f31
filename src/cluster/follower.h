#pragma once

#include <functional>

#include "cluster/membership.h"
#include "net/dialer.h"

namespace lockstep {

// Throws a peer error if another call may do better, and an input error if none will.
DialedConnection dial_leader(const Membership& membership, const Hello& hello, Milliseconds limit,
                             const std::function<bool()>& interrupted = {});

// The life of a node other than node 0: join, then carry messages between the leader and this
// node's supervisor, and join again if cut off. Returns when the cell or this node is stopped;
// throws the cell's failure.
void run_follower(Membership membership);

// Tells the other nodes, as far as they can be reached within a few seconds, why this one cannot
// take part.
void report_absence(Membership membership, int nodes, const Fault& fault);

}  // namespace lockstep
