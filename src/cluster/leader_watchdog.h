#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "control/failure_policy.h"
#include "plan/mailbox.h"

namespace lockstep {

// Watches the watcher, from a thread of its own. If the leader's loop stops turning, it makes the
// cell unhealthy, and after the grace it ends the process, which takes all ranks with it.
class LeaderWatchdog {
 public:
  // `mailbox` outlives it.
  LeaderWatchdog(Mailbox& mailbox, const FailurePolicy& policy);

  // For the leader's every turn. Returns the incident, if the loop has been found stalled.
  std::optional<Incident> on_turn();

 private:
  void watch(const std::stop_token& stop);
  void raise_alarm();

  Mailbox& mailbox_;
  FailurePolicy policy_;
  std::atomic<int64_t> turns_ = 0;
  std::mutex mutex_;
  std::optional<Incident> incident_;  // Guarded by mutex_.
  std::jthread thread_;
};

}  // namespace lockstep
