#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/transport.h"
#include "plan/progress.h"
#include "program/program.h"

namespace lockstep {

// The buffers of a device-initiated Dispatch or Combine, as device addresses. A member's rows have
// fixed places among the stage's, after those of the members before it.
struct ExchangeBuffers {
  std::vector<int32_t> shares;  // The rows of each member; at most the exchange's capacity.

  // These four begin at the first row that this rank sends.
  const void* in = nullptr;       // [share, hidden]
  const void* experts = nullptr;  // int32 [share, top_k]
  const void* weights = nullptr;  // float32 [share, top_k]
  void* out = nullptr;            // [share, hidden]

  // These have the stage's rows. A row that chose none of this rank's experts is not written in
  // `received`, and not returned from `results`.
  void* received = nullptr;
  void* received_experts = nullptr;
  void* received_weights = nullptr;
  const void* results = nullptr;

  std::optional<ScaleFormat> fp8;  // As in op::Dispatch.
  std::optional<RankId> lost_to;   // As in Collective.
};

// Communication in which a rank writes into the memory of other ranks of its node. `op` is the
// index of the op that begins it.
//
// On a GPU every call enqueues one kernel, and may be captured in a graph. A kernel that waits past
// the deadline, or past the end of this object, traps: nothing runs on data that never came, and
// the GPU is of no further use to the process. On the CPU a call returns when it is done, or throws
// a peer error at the deadline.
class PeerLinks {
 public:
  virtual ~PeerLinks() = default;

  // As in Transport. map_inboxes() returns why a peer's memory is out of reach, or else nothing. If
  // any rank has such a reason, none may go on to use its links.
  virtual std::string address() = 0;
  virtual std::string map_inboxes(std::span<const std::string> addresses) = 0;

  // On a GPU only. Adds in float32, in the order of members, and rounds once.
  virtual void all_reduce(int32_t op, const Collective& collective) = 0;

  // Every member of the group calls these three in turn, with or without rows. send() waits for
  // nobody. combine() adds to each row of `out` what returns for it, in the order of op::Unpack.
  virtual void send(int32_t op, const ExchangeBuffers& rows) = 0;
  virtual void receive(int32_t op, const ExchangeBuffers& rows) = 0;
  virtual void combine(int32_t op, const ExchangeBuffers& rows) = 0;

  // Copies into the RankCounters whom a kernel is waiting for. Call it now and then while waiting.
  virtual void show_waits() {}
  // If a kernel has given up: its op, and whom it waited for.
  virtual std::optional<std::string> overdue_wait() const { return {}; }
};

// For both, the options need their counters, and all references outlive the result.
//
// Through memory that the processes share.
std::unique_ptr<PeerLinks> make_cpu_peer_links(const Layout& layout, const Program& program,
                                               const TransportOptions& options);
// For the calling thread's current GPU, whose backend has `progress`. Only the exit of the process
// frees the memory, since peers may still write to it. Throws if this build has no CUDA.
std::unique_ptr<PeerLinks> make_cuda_peer_links(const Layout& layout, const Program& program,
                                                const TransportOptions& options,
                                                Progress& progress);

}  // namespace lockstep
