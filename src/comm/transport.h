#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.h"
#include "base/units.h"
#include "plan/layout.h"
#include "program/ops.h"
#include "program/position.h"

namespace lockstep {

// One communication op, with its sizes resolved for a step. `in` and `out` are device addresses.
struct Collective {
  op::Pattern pattern = op::Pattern::kAllReduce;
  GroupId group;
  DType dtype = DType::kF32;
  // Elements for each member, and any may be 0. For a gather, an all-gather or a reduce-scatter,
  // the size of that member's piece: one buffer holds just this rank's piece, and the other all
  // pieces end to end (the first may lie at its own place within the second). For the rest, the
  // size of the whole buffer, the same for every member.
  std::vector<int64_t> counts;
  const void* in = nullptr;
  void* out = nullptr;
  // Only in an all-to-all, where `counts` are the pieces of `in`: the pieces of `out`.
  std::vector<int64_t> arrivals;
  // For --inject-fault: what is sent to this rank, or to any if it is invalid, gets lost.
  std::optional<RankId> lost_to;
  // Only on a rail, where pieces do not lie end to end: the room that each takes in `in` and `out`.
  std::vector<int64_t> in_rooms;
  std::vector<int64_t> out_rooms;
  // If the host has not counted, every piece fills its room, but only these rows of it have to
  // travel. They are device addresses, as in op::Start.
  const int32_t* rows_to = nullptr;
  int32_t* rows_from = nullptr;
  int64_t row_elements = 0;
  int32_t op = 0;  // The index of the op that begins it.
  bool second_micro_batch = false;
};

inline bool is_lost(std::optional<RankId> lost_to, RankId peer) {
  return lost_to && (!lost_to->valid() || lost_to == peer);
}

// Communication on the groups of a Layout. One thread calls it, in the same order on every member
// of a group. Every member of an all-reduce gets the same bits, which do not depend on timing.
// A failure or a wait past the deadline throws a peer error that names the group and the peer;
// the transport is of no further use then. Its destructor waits for no lost peer, and must run
// before the buffers of an unfinished collective are freed.
class Transport {
 public:
  using Ticket = int64_t;

  virtual ~Transport() = default;

  // What the other ranks need to reach this one. The leader passes it round.
  virtual std::string address() = 0;
  // Creates every connection of this rank's groups; `addresses` is indexed by rank.
  virtual void connect(std::span<const std::string> addresses) = 0;

  virtual Ticket start(const Collective& collective) = 0;
  // Ops that the backend runs after this see the result. On the CPU it sleeps until then.
  virtual void finish(Ticket ticket) = 0;

  // Throws if the transport has failed in the background.
  virtual void check() = 0;
  // Once connected: why rows on a rail do not travel while the device computes, if they do not.
  virtual std::string overlap_obstacle() const { return {}; }
  // If a kernel of the transport's has given up: whom it waited for.
  virtual std::optional<std::string> overdue_wait() const { return {}; }
};

struct TransportOptions {
  RankId rank;
  Milliseconds deadline{0};  // The longest that any wait may go without progress; not 0.
  // The address by which this node reaches the leader, or is reached as the leader. Empty on one
  // node.
  std::string local_address;
  void* stream = nullptr;   // Backend::stream().
  bool shares_gpu = false;  // Whether any two ranks use the same GPU; the same on all.
  RankCounters* counters =
      nullptr;  // Optional: where to show whom this rank waits for. It outlives it.
  // From point_to_point_patterns(). NCCL makes these connections in connect(), and no others.
  std::set<std::pair<GroupId, op::Pattern>> point_to_point;
  int64_t rail_bytes = 0;         // From device_initiated_rail_bytes().
  Progress* progress = nullptr;   // Needed with that, on a GPU: the backend's.
  int64_t ordered_sum_bytes = 0;  // From the function of that name. UCX sums in order anyway.
};

// `layout` outlives the transport. Both set those of their library's environment variables that the
// user has not, so no other thread may use the environment meanwhile.
//
// For host memory. Sums are float32, and an element's sum does not depend on the message's size.
std::unique_ptr<Transport> make_ucx_transport(const Layout& layout,
                                              const TransportOptions& options);
// For the calling thread's current GPU; start() may be captured in a graph. Only the exit of the
// process frees the communicators. Throws if this build has no CUDA.
std::unique_ptr<Transport> make_nccl_transport(const Layout& layout,
                                               const TransportOptions& options);

}  // namespace lockstep
