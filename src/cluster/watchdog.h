#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cluster/rank_table.h"

namespace lockstep {

// Something is wrong. Whose fault it is may still be open.
struct FailureAlarm {
  enum class Kind : uint8_t {
    kRankEnded,
    kRankFailed,
    kPeerError,  // A rank has lost a peer, and nothing else has come to explain it.
    kNodeLost,
    kNodeSilent,
    kStandstill,
    kOverrun,  // Ranks look busy, but none has moved for --watchdog-timeout.
  };

  Kind kind = Kind::kStandstill;
  std::vector<int> who;  // Ranks or nodes, ascending; empty for a standstill or an overrun.
  Fault fault;           // What the first of them has reported.
};

// Decides when the cell has failed or stalled. Its deadlines measure lack of progress, in the
// seconds that its caller passes it.
class Watchdog {
 public:
  // `ranks` outlives it.
  Watchdog(const RankTable& ranks, const FailurePolicy& policy);

  void set_time(double now) { now_ = now; }
  void begin_epoch();

  // Returns the seconds since the node's last heartbeat.
  double on_heartbeat(int node);
  // A rank has moved, or has been given something new to do.
  void on_progress() { last_progress_ = now_; }
  void on_fault(RankId rank, Fault fault);
  void on_exit(const RankExited& exit);
  void on_disconnect(int node, std::string how);

  std::vector<int> silent_nodes() const;  // Of those that hold ranks.
  bool is_silent(int node) const;
  // Something has broken, though failure() may still be waiting for the rest of the news.
  bool broken() const { return cause_ || symptom_; }
  std::optional<FailureAlarm> failure() const;
  // What may yet end by itself. `owed` says whether the ranks have anything to do.
  std::optional<FailureAlarm> stall(bool owed) const;
  bool overrun() const;

 private:
  struct Pending {
    FailureAlarm alarm;
    double since = 0;
  };

  bool has_ranks_on(int node) const { return rank_table_.snapshot().layout.has_ranks_on(node); }
  void note(std::optional<Pending>& pending, FailureAlarm::Kind kind, int who, Fault fault) const;

  const RankTable& rank_table_;
  FailurePolicy policy_;
  double now_ = 0;
  double last_progress_ = 0;
  std::vector<double> last_heard_;  // By node.
  std::optional<Pending> cause_;
  std::optional<Pending> symptom_;
};

}  // namespace lockstep
