#include "cluster/follower.h"

#include <cerrno>
#include <system_error>

#include "base/stop_signal.h"
#include "base/waking_time.h"
#include "cluster/download_watch.h"
#include "cluster/rendezvous.h"
#include "cluster/supervisor.h"

namespace lockstep {
namespace {

constexpr Milliseconds kConnectLimit{3000};
constexpr Milliseconds kDownloadPoll{400};
constexpr double kSecondsToAnswer = 15;
constexpr double kSecondsToReportAbsence = 5;
constexpr double kSecondsBetweenNotices = 10;
// A launcher signals all nodes at about the same time, so the leader may be about to drain.
constexpr double kSecondsToHearOfDraining = 1;

class Follower {
 public:
  explicit Follower(Membership membership) : membership_(std::move(membership)) {}

  void run() {
    while (
        join(welcome_.rejoin_ticket.empty() ? membership_.join_seconds : welcome_.policy.rejoin)) {
      if (failure_) throw Error(failure_->kind, failure_->message);
      if (!follow()) return;
      leader_.reset();
    }
  }

  void report(const Fault& fault) {
    failure_ = fault;
    join(kSecondsToReportAbsence);
  }

 private:
  // False if a signal comes first.
  bool join(double limit) {
    const std::string address = membership_.leader.value().text();
    const bool again = !welcome_.rejoin_ticket.empty();
    const Clock::time_point start = Clock::now();
    Clock::time_point last_notice;
    DownloadWatch watch;
    while (!stop_.raised()) {
      const std::optional<std::string> obstacle = try_to_join();
      if (!obstacle) return true;
      const double now = seconds_since(start);
      const std::optional<DownloadStatus> download = std::exchange(leaders_download_, {});
      if (download) watch.on_status(0, membership_.leader->host, *download, now);
      for (const LogLine& notice : watch.take_notices(now)) log::write(notice.level, notice.text);
      if (again && obstacle->ends_with(std::generic_category().message(ECONNREFUSED))) {
        fail(ErrorKind::kPeer, "node 0 has gone from {}: see its log", address);
      }
      if (now - watch.last_progress() > limit) {
        fail(ErrorKind::kPeer, "no leader answered at {} within {:g} s ({}): {}", address, limit,
             *obstacle,
             again ? "check node 0 and the network"
                   : "start node 0 with the same --dist-init-addr, or raise --dist-timeout");
      }
      if (!download && seconds_since(last_notice) >= kSecondsBetweenNotices) {
        last_notice = Clock::now();
        log::info("waiting for node 0 at {} ({})", address, *obstacle);
      }
      pollfd interest = stop_.interest();
      wait_for({&interest, 1}, download ? kDownloadPoll : kHeartbeatInterval);
    }
    return false;
  }

  // Returns what stood in the way, if trying again can help. Throws if the leader refuses.
  std::optional<std::string> try_to_join() {
    const Hello hello{.node = membership_.node,
                      .host = membership_.info.host,
                      .build = membership_.build,
                      .rejoin_ticket = welcome_.rejoin_ticket,
                      .cannot_start = failure_.has_value()};
    NodeCommand answer;
    try {
      DialedConnection connection = dial_leader(membership_, hello, from_seconds(kSecondsToAnswer),
                                                [this] { return stop_.raised(); });
      answer = wire::decode<NodeCommand>(connection.reply);
      leader_ = std::move(connection.channel);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInput) throw;
      return error.what();
    }
    if (const auto* refusal = std::get_if<Shutdown>(&answer)) throw_any(*refusal);
    if (const auto* download = std::get_if<DownloadStatus>(&answer)) {
      leaders_download_ = *download;
      return "its download of the model has stalled";
    }
    auto* welcome = std::get_if<Welcome>(&answer);
    if (welcome == nullptr) return "it has not welcomed this node";
    welcome_ = std::move(*welcome);
    try {
      if (!failure_) membership_.settle_at(welcome_.layout, local_address(leader_->fd()));
    } catch (const Error& error) {
      failure_ = {error.kind(), error.what()};
    }
    leader_->send(wire::encode(Join{membership_.info, membership_.facts, failure_}));
    leader_->flush(kConnectLimit);
    return {};
  }

  static void throw_any(const Shutdown& shutdown) {
    if (shutdown.fault) throw Error(shutdown.fault->kind, shutdown.fault->message);
  }

  // Returns whether to join again. Either way this node's ranks have ended.
  bool follow() {
    Supervisor supervisor(membership_.node, membership_.spec, keepers_);
    Stopwatch stopwatch;
    double since_signal = 0;
    silence_ = 0;
    pulse_due_ = draining_ = false;
    for (;;) {
      const double seconds = waking(stopwatch.lap());
      if (!obey(supervisor)) return false;
      if (leader_->closed() || !bear_silence(seconds)) {
        log::error("lost the connection to node 0; this node's ranks end, and it tries to rejoin");
        return true;
      }
      const StopSignal::Wish wish = stop_.wish();
      if (wish == StopSignal::Wish::kFinish && !draining_) since_signal += seconds;
      if (wish == StopSignal::Wish::kStop || since_signal > kSecondsToHearOfDraining) {
        leader_.reset();  // First, so that the leader hears of the cause before any symptom.
        return false;
      }
      for (const NodeReport& report : supervisor.receive()) leader_->send(wire::encode(report));
      std::vector<pollfd> interests = {leader_->interest(), stop_.interest()};
      supervisor.add_interests(interests);
      wait_for(interests, kHeartbeatInterval);
    }
  }

  // False once the cell has stopped.
  bool obey(Supervisor& supervisor) {
    while (const auto message = leader_->receive()) {
      if (pulse_due_ && silence_ > welcome_.policy.stall) log::info("node 0 is heard again");
      silence_ = 0;
      const auto command = wire::decode<NodeCommand>(*message);
      supervisor.send(command);
      if (const auto* pulse = std::get_if<LeaderHeartbeat>(&command)) {
        pulse_due_ = true;
        draining_ = pulse->draining;
        if (pulse->ready && membership_.on_ready) std::exchange(membership_.on_ready, nullptr)();
      } else if (const auto* notice = std::get_if<LogLine>(&command)) {
        log::write(std::min(notice->level, log::Level::kError), notice->text);
      } else if (const auto* launch = std::get_if<Launch>(&command)) {
        pulse_due_ = true;
        log::info(
            "joined the cell in epoch {}{}; node 0 reports its progress and serves requests",
            launch->cell.epoch,
            launch->cell.layout.has_ranks_on(membership_.node) ? "" : ", with no ranks for now");
      } else if (const auto* shutdown = std::get_if<Shutdown>(&command)) {
        throw_any(*shutdown);
        log::info("node 0 has stopped the cell");
        return false;
      }
    }
    return true;
  }

  // False once the leader, if it lives, has long given this node up. A link that has come back
  // may carry one direction seconds before the other, so this end must not be the first to go.
  bool bear_silence(double seconds) {
    const FailurePolicy& policy = welcome_.policy;
    const double before = std::exchange(silence_, silence_ + seconds);
    if (pulse_due_ && before <= policy.stall && silence_ > policy.stall) {
      log::error("node_unreachable: node 0 ({}) sent nothing for {:g} s",
                 membership_.leader->text(), policy.stall);
    }
    return silence_ < policy.stall + policy.grace + kSecondsToAnswer;
  }

  StopSignal stop_;
  Membership membership_;
  Keepers keepers_;
  std::optional<Fault> failure_;  // Why this node cannot take part.
  std::optional<Channel> leader_;
  Welcome welcome_;
  std::optional<DownloadStatus> leaders_download_;  // If that was the answer to the last call.
  double silence_ = 0;                              // Seconds since the leader was heard.
  bool pulse_due_ = false;  // From the first pulse or the launch on, silence is a fault.
  bool draining_ = false;
};

}  // namespace

DialedConnection dial_leader(const Membership& membership, const Hello& hello, Milliseconds limit,
                             const std::function<bool()>& interrupted) {
  try {
    return Dialer({.endpoint = membership.leader.value(),
                   .kind = LinkKind::kNode,
                   .credentials = membership.credentials,
                   .hello = wire::encode(hello),
                   .connect_limit = kConnectLimit,
                   .limit = limit,
                   .message_limit = kMostMessageBytes})
        .wait(interrupted);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    fail_input("cannot join node 0 at {}: {}", membership.leader->text(), error.what());
  }
}

void run_follower(Membership membership) {
  Follower(std::move(membership)).run();
}

void report_absence(Membership membership, int nodes, const Fault& fault) {
  try {
    if (membership.node != 0) return Follower(std::move(membership)).report(fault);
    Rendezvous(membership, {.layout = {.nodes = nodes}})
        .turn_away({fault.kind, "node 0 cannot start: " + fault.message});
  } catch (const Error& error) {
    log::debug("the other nodes could not be told: {}", error.what());
  }
}

}  // namespace lockstep
