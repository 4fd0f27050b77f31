// The nodes and their connections. What their ranks do is in simulated_rank.cc.
#include "cluster/simulated_cell.h"

#include <map>

#include "control/rehearsed_ops.h"

namespace lockstep::test {
namespace {

constexpr size_t kDown = 0;
constexpr size_t kUp = 1;

template <class Action>
void for_each_rank(Range ranks, Action action) {
  for (RankId rank{static_cast<int32_t>(ranks.begin)}; rank.value < ranks.end; ++rank.value) {
    action(rank);
  }
}

}  // namespace

SimulatedCell::SimulatedCell(Timeline& time, int nodes, Hooks hooks)
    : time_(time), hooks_(std::move(hooks)), nodes_(nodes) {
  for (int node = 0; node < nodes; ++node) beat(node);
}

// Each direction keeps its order, as TCP does, and holds everything back while it is cut.
void SimulatedCell::transmit(int node, size_t direction, std::function<void()> arrive) {
  Node& link = nodes_[node];
  link.in_transit.at(direction).push_back(std::move(arrive));
  double& last = link.last_arrival.at(direction);
  last = std::max(last, time_.now() + time_.real(0, time_.chance(0.02) ? 0.08 : 0.002));
  time_.after(last - time_.now(), [=, this] { flush(node, direction, false); });
}

void SimulatedCell::flush(int node, size_t direction, bool all) {
  auto& messages = nodes_[node].in_transit.at(direction);
  while (!messages.empty() && !nodes_[node].cut) {
    const std::function<void()> arrive = std::move(messages.front());
    messages.pop_front();
    arrive();
    if (!all) return;
  }
}

void SimulatedCell::heal(int node, double lag) {
  nodes_[node].cut = false;
  flush(node, kUp, true);
  flush(node, kDown, true);
  time_.after(lag, [=, this] { nodes_[node].data_cut = false; });
}

void SimulatedCell::send(int node, NodeCommand command) {
  if (!connected(node) || std::holds_alternative<LeaderHeartbeat>(command)) return;
  transmit(node, kDown, [=, this, command = std::move(command)] { obey(node, command); });
}

void SimulatedCell::connect(int node) {
  nodes_[node].connected = true;
  nodes_[node].cut = nodes_[node].data_cut = false;
}

void SimulatedCell::disconnect(int node, bool by_leader) {
  Node& link = nodes_[node];
  link.connected = false;
  link.in_transit = {};
  const Range ranks = layout_.ranks_of_node(node);
  const RankId first{static_cast<int32_t>(ranks.begin)};
  if (!by_leader && !ranks.empty() && alive(first)) complain_about(first);
  halt(node);
  if (!by_leader) time_.after(time_.real(0, 0.1), [=, this] { hooks_.on_disconnect(node); });
}

void SimulatedCell::report(RankId rank, RankReport report) {
  const int node = node_of_[rank.value];
  if (std::holds_alternative<Fault>(report)) send_heartbeat(node);
  transmit(node, kUp, [=, this, sent = NodeReport{epoch_, FromRank{rank, std::move(report)}}] {
    hooks_.on_report(node, sent);
  });
}

void SimulatedCell::beat(int node) {
  time_.after(time_.real(0.09, 0.13), [=, this] { beat(node); });
  if (connected(node)) send_heartbeat(node);
}

void SimulatedCell::send_heartbeat(int node) {
  const uint32_t epoch = nodes_[node].epoch;
  Heartbeat heartbeat;
  std::vector<NodeReport> reports(1);
  if (epoch != 0 && epoch == epoch_) {
    for_each_rank(layout_.ranks_of_node(node), [&](RankId rank) {
      heartbeat.positions.push_back(read(rank));
      if (std::exchange(ranks_[rank.value].exit_due, false)) {
        reports.push_back({epoch, RankExited{rank, "was killed by signal 9 (Killed)"}});
      }
    });
  }
  heartbeat.output.resize(heartbeat.positions.size());
  reports[0] = {epoch, std::move(heartbeat)};
  transmit(node, kUp, [=, this, reports = std::move(reports)]() mutable {
    for (NodeReport& report : reports) hooks_.on_report(node, std::move(report));
  });
}

RankPosition SimulatedCell::read(RankId id) {
  Rank& rank = ranks_[id.value];
  RankPosition& position = rank.position;
  if (rank.alive && !rank.stopped) {
    const bool computing = rank.phase || (rank.device_busy && !cuda());
    const bool waiting = rank.inside.valid() && (rank.phase || !cuda());
    position.activity =
        waiting ? Activity::kAwaitingPeers : (computing ? Activity::kBusy : Activity::kIdle);
    // On a crowded machine, a rank that only waits is often found in the run queue too.
    position.running = position.activity == Activity::kBusy || time_.chance(0.3);
    if (position.activity != Activity::kBusy) ++position.heartbeat;
    if (!cuda()) {
      position.transfers = 0;
      for (const GroupId group : groups_of_[id.value]) {
        position.transfers += groups_[group.value].entries;
      }
    }
  } else {
    position.running = false;
    if (!rank.inside.valid()) position.activity = Activity::kIdle;
  }
  RankPosition seen = position;
  const bool moved = seen.moved_from(std::exchange(rank.reported, position));
  if (!std::exchange(rank.tallied, !moved) && !moved && !cuda()) seen.messages = messages_of(id);
  return seen;
}

// In a collective, every member sends each other one a message as it enters.
std::vector<MessageCounts> SimulatedCell::messages_of(RankId rank) const {
  std::map<RankId, MessageCounts> by_peer;
  for (const GroupId id : groups_of_[rank.value]) {
    const Group& group = layout_.groups[id.value];
    const std::vector<uint32_t>& entered = groups_[id.value].entered;
    const uint32_t own = entered[group.index_of(rank)];
    for (int member = 0; member < group.size(); ++member) {
      MessageCounts& counts = by_peer[group.members[member]];
      counts.taken = counts.expected = counts.sent += own;
      counts.received += std::min(own, entered[member]);
    }
  }
  std::vector<MessageCounts> messages;
  for (auto [peer, counts] : by_peer) {
    counts.peer = peer;
    if (peer == ranks_[rank.value].lost_from) --counts.received;
    if (peer != rank) messages.push_back(counts);
  }
  return messages;
}

void SimulatedCell::obey(int node, const NodeCommand& command) {
  if (const auto* order = std::get_if<Launch>(&command)) return launch(node, order->cell);
  if (const auto* release = std::get_if<ReleaseNodeMemory>(&command)) {
    halt(node);
    return transmit(node, kUp, [=, this, serial = release->serial] {
      hooks_.on_report(node, {0, MemoryReleased{serial}});
    });
  }
  if (std::holds_alternative<StopRanks>(command)) return halt(node);
  const auto* relay = std::get_if<ToRanks>(&command);
  if (relay == nullptr || nodes_[node].epoch != epoch_) return;
  const auto decoded =
      std::make_shared<const RankCommand>(wire::decode<RankCommand>(relay->command));
  for_each_rank(layout_.ranks_of_node(node), [&](RankId rank) {
    if (relay->lane && *relay->lane != layout_.place_of(rank).lane) return;
    ranks_[rank.value].inbox.push_back(decoded);
    run_host(rank);
  });
}

void SimulatedCell::begin_epoch(const CellSpec& cell) {
  epoch_ = cell.epoch;
  ranks_.clear();
  layout_ = cell.layout;
  digest_ = cell.weights.digest;
  placement_ = cell.placement;
  const std::span<const Program> programs = hooks_.programs_of(layout_);
  if (programs.data() != std::exchange(programs_, programs).data()) {
    rehearsed_.clear();
    for (const Program& program : programs) rehearsed_.push_back(rehearsed_ops(program));
  }
  ranks_.resize(programs.size());
  node_of_.clear();
  for (const Program& program : programs) node_of_.push_back(layout_.node_of(program.rank));
  groups_.clear();
  groups_of_.assign(programs.size(), {});
  for (const Group& group : layout_.groups) {
    for (const RankId rank : group.members) {
      groups_of_[rank.value].push_back({static_cast<int32_t>(groups_.size())});
    }
    groups_.push_back({std::vector(group.size(), 0U)});
  }
}

void SimulatedCell::launch(int node, const CellSpec& cell) {
  const uint32_t epoch = cell.epoch;
  if (epoch > epoch_) begin_epoch(cell);
  nodes_[node].epoch = epoch;
  if (epoch != epoch_) return;
  for_each_rank(layout_.ranks_of_node(node), [&](RankId id) {
    Rank& rank = ranks_[id.value];
    rank.alive = true;
    rank.position.pid = static_cast<int32_t>(epoch) * 1000 + id.value;
    begin_phase(id, {.phase = Phase::kVerify});
  });
}

void SimulatedCell::halt(int node) {
  if (std::exchange(nodes_[node].epoch, 0) != epoch_ || ranks_.empty()) return;
  // Killing one node's ranks breaks the connections of those whose turn has not yet come.
  const Range ranks = layout_.ranks_of_node(node);
  for_each_rank(ranks, [&](RankId rank) { ranks_[rank.value].alive = false; });
  if (!ranks.empty()) complain_about({static_cast<int32_t>(ranks.begin)});
}

void SimulatedCell::later(RankId rank, double seconds, std::function<void()> action) {
  time_.after(seconds, [this, rank, epoch = epoch_, action = std::move(action)] {
    if (epoch == epoch_ && ranks_[rank.value].alive) action();
  });
}

// A peer may well notice a death before the dead rank's own supervisor does.
void SimulatedCell::complain_about(RankId rank) {
  if (groups_of_[rank.value].empty() || time_.chance(0.3)) return;
  const Group& group = layout_.groups[groups_of_[rank.value].back().value];
  const RankId victim = group.members[time_.below(group.size())];
  later(victim, time_.real(0, 0.01), [=, this] {
    ranks_[victim.value].broken = true;
    report(victim, Fault{ErrorKind::kPeer, "connection reset by peer"});
  });
}

void SimulatedCell::crash(RankId rank) {
  ranks_[rank.value].alive = false;
  complain_about(rank);
  time_.after(time_.real(0, 0.2), [this, rank, epoch = epoch_] {
    if (epoch == epoch_) ranks_[rank.value].exit_due = true;
  });
}

void SimulatedCell::stop(RankId rank, bool by_signal) {
  ranks_[rank.value].stopped = true;
  ranks_[rank.value].position.suspended = by_signal;
}

void SimulatedCell::resume(RankId rank) {
  ranks_[rank.value].stopped = ranks_[rank.value].position.suspended = false;
  run_host(rank);
}

}  // namespace lockstep::test
