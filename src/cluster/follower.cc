#include "cluster/follower.h"

#include "cluster/stop_signal.h"
#include "cluster/supervisor.h"

namespace lockstep {
namespace {

constexpr Milliseconds kConnectLimit{3000};
constexpr Milliseconds kAbsenceLimit{5000};
constexpr double kSecondsBetweenNotices = 10;

// Nothing if a signal comes first.
std::optional<Channel> join(const Membership& membership, const std::string& failure,
                            StopSignal& stop) {
  const Endpoint& leader = membership.leader.value();
  const Clock::time_point start = Clock::now();
  Clock::time_point last_notice;
  while (!stop.raised()) {
    try {
      Channel channel(connect_to(leader, kConnectLimit));
      channel.send(wire::encode(Join{.node = membership.node,
                                     .host = host_name(),
                                     .facts = membership.facts,
                                     .failure = failure}));
      return channel;
    } catch (const Error& error) {
      if (Clock::now() - start > membership.join_timeout) {
        fail(ErrorKind::kPeer,
             "no leader answered at {} within {:.0f} s ({}): start node 0 with the same "
             "--dist-init-addr, or raise --dist-timeout",
             leader.text(), seconds_since(start), error.what());
      }
      if (seconds_since(last_notice) >= kSecondsBetweenNotices) {
        last_notice = Clock::now();
        log::info("waiting for node 0 at {} ({})", leader.text(), error.what());
      }
    }
    pollfd interest = stop.interest();
    wait_for({&interest, 1}, Milliseconds(100));
  }
  return {};
}

class Follower {
 public:
  Follower(const Membership& membership, Channel leader)
      : leader_(std::move(leader)),
        supervisor_(membership.node, membership.spec),
        patience_(membership.join_timeout) {}

  void run(StopSignal& stop) {
    while (!stop.raised()) {
      if (!obey_leader()) return;
      for (const NodeReport& report : supervisor_.receive()) leader_.send(wire::encode(report));
      std::vector<pollfd> interests = {leader_.interest(), stop.interest()};
      supervisor_.add_interests(interests);
      wait_for(interests, kHeartbeatInterval);
    }
    supervisor_.send(Shutdown{});
  }

 private:
  // False once the cell has stopped.
  bool obey_leader() {
    while (const auto message = leader_.receive()) {
      last_heard_ = Clock::now();
      const auto command = wire::decode<NodeCommand>(*message);
      supervisor_.send(command);
      if (const auto* launch = std::get_if<Launch>(&command)) {
        patience_ = Milliseconds(launch->cell.watchdog_ms);
        log::info("joined the cell; node 0 reports its progress and serves requests");
      } else if (const auto* shutdown = std::get_if<Shutdown>(&command)) {
        if (shutdown->fault) throw Error(shutdown->fault->kind, shutdown->fault->message);
        log::info("node 0 has stopped the cell");
        return false;
      }
    }
    if (leader_.closed()) fail(ErrorKind::kPeer, "lost the connection to node 0: see its log");
    if (Clock::now() - last_heard_ > patience_) {
      fail(ErrorKind::kPeer, "node 0 has been silent for {:.0f} s: check it and the network",
           seconds_since(last_heard_));
    }
    return true;
  }

  Channel leader_;
  Supervisor supervisor_;
  Milliseconds patience_;
  Clock::time_point last_heard_ = Clock::now();
};

}  // namespace

void run_follower(Membership membership) {
  StopSignal stop;
  std::optional<Channel> leader = join(membership, "", stop);
  if (!leader) return;
  membership.spec.address = local_address(leader->fd());
  Follower(membership, std::move(*leader)).run(stop);
}

void report_absence(Membership membership, const std::string& reason) {
  StopSignal stop;
  membership.join_timeout = kAbsenceLimit;
  try {
    if (std::optional<Channel> leader = join(membership, reason, stop))
      leader->flush(kAbsenceLimit);
  } catch (const Error& error) {
    log::debug("node 0 could not be told: {}", error.what());
  }
}

}  // namespace lockstep
