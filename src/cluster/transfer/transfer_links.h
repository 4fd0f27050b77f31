#pragma once

#include <poll.h>

#include <memory>
#include <vector>

#include "cluster/coordinator.h"
#include "cluster/membership.h"

namespace lockstep {

// A leader's connections to the cells that it exchanges KV with. They carry the scheduler's
// KvRequests and KvReplies, and turn a silent or lost cell into the end of its leases. No call
// blocks.
class TransferLinks {
 public:
  virtual ~TransferLinks() = default;

  virtual void receive(double seconds_passed) = 0;  // Several times a second.
  virtual void send() = 0;                          // After the scheduler has been called.
  virtual void add_interests(std::vector<pollfd>& interests) const = 0;
};

// Both arguments outlive the result. The first takes the bootstrap port, and records it and its
// address in `membership`.
std::unique_ptr<TransferLinks> open_prefill_links(const CellSpec& cell, Membership& membership,
                                                  Coordinator& coordinator);
std::unique_ptr<TransferLinks> open_decode_links(const CellSpec& cell, const Membership& membership,
                                                 Coordinator& coordinator);

}  // namespace lockstep
