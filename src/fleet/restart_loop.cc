#include "fleet/restart_loop.h"

#include <algorithm>
#include <cmath>

#include "base/stop_signal.h"
#include "fleet/child_cell.h"
#include "launch/launch.h"

namespace lockstep {
namespace {

constexpr Milliseconds kRestartTick{50};
constexpr double kLongestPause = 60;

int run_node(const Invocation& invocation, const ServeHooks& hooks) {
  StopSignal::unblock();
  try {
    return follow_if_not_leader(invocation, hooks.on_ready) ? 0 : serve(invocation, hooks);
  } catch (const Error& error) {
    fail(error.kind(), "{}: {}", invocation.name, error.what());
  }
}

class RestartLoop {
 public:
  RestartLoop(Invocation invocation, std::function<void(int)> on_port)
      : invocation_(std::move(invocation)), on_port_(std::move(on_port)) {}

  void run() {
    while (const std::optional<double> pause = run_once()) {
      const Clock::time_point start = Clock::now();
      while (!stop_.raised() && seconds_since(start) < *pause) nap();
      if (stop_.raised()) return;
      invocation_.settings.failures.injections.clear();
    }
  }

 private:
  void nap() const {
    pollfd interest = stop_.interest();
    wait_for({&interest, 1}, kRestartTick);
  }

  // Returns the seconds until the next start, if there is to be one.
  std::optional<double> run_once() {
    ChildCell child(invocation_.name, invocation_.settings.layout.role,
                    [&](const ServeHooks& hooks) { return run_node(invocation_, hooks); });
    const Error ending = wait_for_end(child);
    if (stop_.raised()) return {};
    const int32_t most = invocation_.settings.failures.policy.max_restarts;
    if (!has_been_ready_ || most == 0) {
      if (child.ended_cleanly()) return {};
      throw Error(ending);
    }
    // An operator who stops a cell to have it started again has caused no failure.
    if (!child.ended_cleanly() && ++failures_ > most) {
      fail(ending.kind(), "{}; it has been started again {} time(s) in a row (--max-restarts)",
           ending.what(), most);
    }
    const double pause =
        child.ended_cleanly() ? 1 : std::min(kLongestPause, std::exp2(failures_ - 1));
    log::write(child.ended_cleanly() ? log::Level::kInfo : log::Level::kError,
               fmt::format("{}; starting it again in {:g} s", ending.what(), pause));
    return pause;
  }

  Error wait_for_end(ChildCell& child) {
    std::optional<Clock::time_point> ready_since;
    for (auto relayed = StopSignal::Wish::kNone;; nap()) {
      std::optional<Error> ending = child.ending();
      if (const std::optional<uint16_t> port = child.port()) {
        invocation_.settings.serve.port = *port;
        if (on_port_) std::exchange(on_port_, nullptr)(*port);
      }
      if (child.has_been_ready() && !ready_since) ready_since = Clock::now();
      if (ready_since) {
        has_been_ready_ = true;
        if (seconds_since(*ready_since) > kSecondsToForgive) failures_ = 0;
      }
      if (ending) return std::move(*ending);
      const StopSignal::Wish wish = stop_.wish();
      if (std::exchange(relayed, wish) != wish) StopSignal::relay(wish, child.pid());
    }
  }

  StopSignal stop_;
  Invocation invocation_;
  std::function<void(int)> on_port_;
  bool has_been_ready_ = false;
  int32_t failures_ = 0;  // In a row.
};

}  // namespace

void run_with_restarts(Invocation invocation, const std::function<void(int)>& on_port) {
  log::configure(invocation.settings.node.log_level, invocation.name);
  never_wait_for_log();
  RestartLoop(std::move(invocation), on_port).run();
}

}  // namespace lockstep
