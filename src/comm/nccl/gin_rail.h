#pragma once

#include <nccl.h>

#include <functional>
#include <optional>
#include <string>

#include "comm/transport.h"

namespace lockstep::comm {

// The device-initiated hop between nodes, over NCCL's GPU-initiated networking (GIN): a kernel
// reads how many rows each node gets, and has the network adapter write just those. Only the exit
// of the process frees it, since peers may still write to it.
class GinRail {
 public:
  // Waits until a call on the communicator has taken effect, and returns whether it succeeded.
  using Await = std::function<bool(ncclResult_t)>;

  // Why this build or this machine's NCCL cannot use GIN; empty if it may.
  static std::string obstacle();

  // `communicator` is for it alone, since a failure leaves that of no use. Every member calls these
  // two in turn, and each returns whether it succeeded on this one.
  bool connect(ncclComm_t communicator, const TransportOptions& options, const Await& await);
  bool register_buffers(ncclComm_t communicator, int buffers, const Await& await);

  // For a kDispatch or kReturn whose rows the host has not counted; those of one micro-batch must
  // alternate. Both only enqueue, and may be captured. If a member's rows have not come by the
  // deadline, the kernel of receive() traps.
  void send(const Collective& collective) const;
  void receive(const Collective& collective) const;
  // The member for whom a kernel has waited in vain.
  std::optional<int> overdue_member() const;

  struct State;

 private:
  State* state_ = nullptr;
};

}  // namespace lockstep::comm
