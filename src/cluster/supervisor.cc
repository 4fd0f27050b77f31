#include "cluster/supervisor.h"

#include <algorithm>
#include <csignal>

#include "base/overloaded.h"

namespace lockstep {
namespace {

constexpr double kSecondsToLeave = 2;
// A process that is stuck in a driver cannot be reaped, and must not hold up its supervisor.
constexpr double kSecondsToDie = 5;
// Starting many ranks takes several turns, so that heartbeats keep going out.
constexpr double kSecondsOfStarting = 0.1;

}  // namespace

void Supervisor::send(const NodeCommand& command) {
  std::visit(
      Overloaded{[&](const Launch& launch) {
                   if (cell_) halt();
                   cell_ = launch.cell;
                   unstarted_ = cell_->layout.ranks_of_node(node_);
                 },
                 [&](const Relay& message) { relay(message); }, [&](const Halt&) { halt(); },
                 [&](const Shutdown& message) { shut_down(!message.fault); }, [](const auto&) {}},
      command);
}

void Supervisor::start_ranks(std::vector<NodeReport>& reports) {
  std::erase_if(dying_, [](const Child& child) {
    return child.process->process().wait_status().has_value();
  });
  // The ranks of the last epoch must first give back their memory.
  if (!dying_.empty() && seconds_since(last_halt_) < kSecondsToDie) return;
  const Clock::time_point start = Clock::now();
  for (; !unstarted_.empty() && seconds_since(start) < kSecondsOfStarting; ++unstarted_.begin) {
    const RankId rank{static_cast<int32_t>(unstarted_.begin)};
    try {
      children_.push_back({rank, cell_->layout.place_of(rank).lane,
                           std::make_unique<ChildRank>(cell_->layout.world_size())});
    } catch (const Error& error) {
      NodeReport& report = reports.emplace_back();
      report.epoch = epoch();
      report.body = FromRank{rank, Fault{error.kind(), error.what()}};
      unstarted_ = {};
      return;
    }
    children_.back().process->channel().send(
        wire::encode(RankCommand(RankSetup{rank, *cell_, spec_})));
  }
}

void Supervisor::relay(const Relay& relay) {
  for (const Child& child : children_) {
    if (relay.lane.value_or(child.lane) == child.lane) child.process->channel().send(relay.command);
  }
}

void Supervisor::halt() {
  for (const Child& child : children_) child.process->process().signal(SIGKILL);
  for (Child& child : children_) {
    child.process->pass_on_output();
    dying_.push_back(std::move(child));
  }
  children_.clear();
  cell_.reset();
  unstarted_ = {};
  last_halt_ = Clock::now();
}

void Supervisor::shut_down(bool cleanly) {
  const auto wait_until_gone = [](const std::vector<Child>& children, double seconds) {
    const Clock::time_point start = Clock::now();
    const auto gone = [](const Child& child) {
      return child.process->process().wait_status().has_value();
    };
    while (!std::ranges::all_of(children, gone) && seconds_since(start) < seconds) {
      wait_for({}, Milliseconds(2));
    }
  };
  if (cleanly) {
    for (const Child& child : children_) child.process->dismiss();
    wait_until_gone(children_, kSecondsToLeave);
  }
  halt();
  wait_until_gone(dying_, kSecondsToDie);
  dying_.clear();
}

Heartbeat Supervisor::heartbeat() {
  last_heartbeat_ = Clock::now();
  Heartbeat beat;
  for (const Child& child : children_) {
    beat.positions.push_back(child.process->position());
    beat.output.push_back(child.process->pass_on_output());
  }
  const int64_t ranks = cell_ ? cell_->layout.ranks_of_node(node_).size() : 0;
  beat.positions.resize(ranks);
  beat.output.resize(ranks);
  return beat;
}

bool Supervisor::listen_to(Child& child, std::vector<NodeReport>& reports) const {
  bool urgent = false;
  while (const auto message = child.process->channel().receive()) {
    RankReport report;
    try {
      report = wire::decode<RankReport>(*message);
    } catch (const Error& error) {
      report = Fault{ErrorKind::kSystem, error.what()};
    }
    // A small cell is ready before a heartbeat is due, and must know its ranks' pids by then.
    const bool first = !std::exchange(child.heard, true);
    urgent = urgent || first || std::holds_alternative<Fault>(report);
    reports.push_back({epoch(), FromRank{child.rank, std::move(report)}});
  }
  return urgent;
}

std::vector<NodeReport> Supervisor::receive() {
  std::vector<NodeReport> reports;
  if (!unstarted_.empty() || !dying_.empty()) start_ranks(reports);
  // A little early, so that a loop that wakes every kHeartbeatInterval misses none.
  const bool due = Clock::now() - last_heartbeat_ >= kHeartbeatInterval * 9 / 10;
  bool beat = due;
  for (Child& child : children_) {
    beat = listen_to(child, reports) || beat;
    if (child.exit_reported || !(due || child.process->channel().closed())) continue;
    if (std::optional<std::string> how = child.process->ending()) {
      reports.push_back({epoch(), RankExited{child.rank, std::move(*how)}});
      child.exit_reported = beat = true;
    }
  }
  if (beat) reports.insert(reports.begin(), {epoch(), heartbeat()});
  return reports;
}

void Supervisor::add_interests(std::vector<pollfd>& interests) const {
  for (const Child& child : children_) interests.push_back(child.process->channel().interest());
}

}  // namespace lockstep
