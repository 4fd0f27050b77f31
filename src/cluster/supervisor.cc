#include "cluster/supervisor.h"

#include "base/overloaded.h"

namespace lockstep {
namespace {

constexpr double kSecondsToLeave = 2;

}  // namespace

void Supervisor::send(const NodeCommand& command) {
  std::visit(Overloaded{[&](const Launch& message) { launch(message.cell); },
                        [&](const Relay& message) { relay(message); },
                        [&](const Shutdown& message) { shut_down(!message.fault); }},
             command);
}

void Supervisor::launch(const CellSpec& cell) {
  const Range ranks = cell.layout.ranks_of_node(node_);
  for (RankId rank{static_cast<int32_t>(ranks.begin)}; rank.value < ranks.end; ++rank.value) {
    children_.push_back({rank, cell.layout.place_of(rank).lane, std::make_unique<ChildRank>()});
    children_.back().process->channel().send(
        wire::encode(RankCommand(RankSetup{rank, cell, spec_})));
  }
}

void Supervisor::relay(const Relay& relay) {
  if (relay.command.empty()) return;
  for (const Child& child : children_) {
    if (relay.lane.value_or(child.lane) == child.lane) child.process->channel().send(relay.command);
  }
}

void Supervisor::shut_down(bool cleanly) {
  if (cleanly) {
    for (const Child& child : children_) child.process->dismiss();
    const Clock::time_point start = Clock::now();
    for (const Child& child : children_) {
      while (!child.process->ending() && seconds_since(start) < kSecondsToLeave) {
        wait_for({}, Milliseconds(2));
      }
    }
  }
  for (const Child& child : children_) child.process->kill();
  children_.clear();
}

Heartbeat Supervisor::heartbeat() {
  last_heartbeat_ = Clock::now();
  Heartbeat beat;
  for (const Child& child : children_) beat.positions.push_back(child.process->position());
  return beat;
}

std::vector<NodeReport> Supervisor::receive() {
  std::vector<NodeReport> reports;
  bool beat = Clock::now() - last_heartbeat_ >= kHeartbeatInterval;
  for (Child& child : children_) {
    Channel& channel = child.process->channel();
    while (const auto message = channel.receive()) {
      RankReport report = wire::decode<RankReport>(*message);
      beat = beat || !std::holds_alternative<StepDone>(report);
      reports.emplace_back(FromRank{child.rank, std::move(report)});
    }
    if (!channel.closed() || child.exit_reported) continue;
    if (std::optional<std::string> how = child.process->ending()) {
      reports.emplace_back(RankExited{child.rank, std::move(*how)});
      child.exit_reported = true;
      beat = true;
    }
  }
  if (beat && !children_.empty()) reports.emplace(reports.begin(), heartbeat());
  return reports;
}

void Supervisor::add_interests(std::vector<pollfd>& interests) const {
  for (const Child& child : children_) interests.push_back(child.process->channel().interest());
}

}  // namespace lockstep
