#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "base/units.h"
#include "cluster/roster.h"

namespace lockstep {

struct Verdict {
  ErrorKind kind = ErrorKind::kSystem;
  Incident incident;
};

// Decides that the cell has failed, and whose fault it is. It reads no clock of its own.
class Watchdog {
 public:
  // `roster` outlives it. `patience` bounds a lack of progress, never elapsed time.
  Watchdog(const Roster& roster, int nodes, Milliseconds patience);

  // Call first, on every turn of the leader's loop.
  void set_time(Clock::time_point now);

  void on_heard(int node) { last_heard_.at(node) = now_; }
  // A rank has moved, or nothing is expected of any.
  void on_progress() { last_progress_ = now_; }
  void on_fault(RankId rank, const Fault& fault);
  void on_exit(const RankExited& exit);
  void on_disconnect(int node);

  // `culprits` is called only if the cell has stalled.
  std::optional<Verdict> verdict(const std::function<std::vector<RankId>()>& culprits) const;

 private:
  void conclude(Verdict verdict);

  const Roster& roster_;
  Milliseconds patience_;
  Clock::time_point now_;
  Clock::time_point last_progress_;
  std::vector<std::optional<Clock::time_point>> last_heard_;  // By node.
  std::vector<RankId> faulted_;
  std::optional<Verdict> cause_;
  std::optional<Verdict> symptom_;  // A rank has lost a peer, and is probably a victim.
  Clock::time_point symptom_time_;
};

}  // namespace lockstep
