#include "cluster/leader_watchdog.h"

#include <unistd.h>

#include <condition_variable>

#include "base/log.h"
#include "base/waking_time.h"
#include "cluster/verdict.h"
#include "net/socket.h"

namespace lockstep {

LeaderWatchdog::LeaderWatchdog(Mailbox& mailbox, const FailurePolicy& policy)
    : mailbox_(mailbox),
      policy_(policy),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

std::optional<Incident> LeaderWatchdog::on_turn() {
  ++turns_;
  const std::scoped_lock lock(mutex_);
  return std::exchange(incident_, std::nullopt);
}

void LeaderWatchdog::watch(const std::stop_token& stop) {
  constexpr Milliseconds kPause{250};
  std::mutex own_mutex;
  std::unique_lock own_lock(own_mutex);
  std::condition_variable_any stopping;
  Stopwatch stopwatch;
  int64_t seen = 0;
  double still = 0;
  while (!stopping.wait_for(own_lock, stop, kPause, [&] { return stop.stop_requested(); })) {
    const double before = still;
    still += waking(stopwatch.lap());
    const int64_t turns = turns_;
    // Shutting down is one long turn, with deadlines of its own.
    if (std::exchange(seen, turns) != turns || mailbox_.state() == CellState::kFailed) still = 0;
    if (before <= policy_.stall && still > policy_.stall) raise_alarm();
    if (still > policy_.stall + policy_.grace) {
      log::error("the leader's loop has not come back within {:g} s (--stall-grace)",
                 policy_.grace);
      _exit(1);
    }
  }
}

void LeaderWatchdog::raise_alarm() {
  CellStatus status = mailbox_.status();
  const Incident incident{
      .kind = "leader_stalled",
      .message = fmt::format("the leader's loop on {} has stood still for {:g} s", host_name(),
                             policy_.stall),
      .hosts = {host_name()},
      .advice = fmt::format("see where it is stuck with gdb -p {}, and check that its log and "
                            "--incident-dir can be written",
                            getpid()),
      .epoch = status.epoch,
      .time = unix_time()};
  if (status.state != CellState::kStarting) status.state = CellState::kStalled;
  status.incidents.push_back(incident);
  ++status.incidents_total;
  mailbox_.publish(std::move(status));
  {
    const std::scoped_lock lock(mutex_);
    incident_ = incident;
  }
  for (const std::string& line : lines_of(incident)) log::write(log::Level::kError, line);
}

}  // namespace lockstep
