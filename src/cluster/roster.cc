#include "cluster/roster.h"

#include <algorithm>

#include "base/list.h"

namespace lockstep {

Roster::Roster(const Layout& layout, std::span<const Program> programs)
    : layout_(layout), programs_(programs), hosts_(layout.nodes), positions_(programs.size()) {}

bool Roster::update(int node, const Heartbeat& heartbeat) {
  const Range ranks = layout_.ranks_of_node(node);
  if (std::ssize(heartbeat.positions) != ranks.size()) {
    fail(ErrorKind::kPeer, "node {} reports {} ranks, not {}", node, heartbeat.positions.size(),
         ranks.size());
  }
  const auto known = positions_.begin() + ranks.begin;
  const bool moved = !std::equal(heartbeat.positions.begin(), heartbeat.positions.end(), known);
  std::copy(heartbeat.positions.begin(), heartbeat.positions.end(), known);
  return moved;
}

std::string Roster::op_of(RankId rank) const {
  const std::vector<Op>& ops = programs_[rank.value].ops;
  const int32_t op = positions_[rank.value].op;
  return op >= 0 && op < std::ssize(ops) ? ops[op].name : "";
}

std::vector<RankStatus> Roster::statuses() const {
  std::vector<RankStatus> statuses;
  for (const Program& program : programs_) {
    const int node = layout_.node_of(program.rank);
    const Position& position = positions_[program.rank.value];
    statuses.push_back({.rank = program.rank,
                        .node = node,
                        .host = hosts_[node],
                        .pid = position.pid,
                        .phase = phase_,
                        .step = position.step,
                        .op = op_of(program.rank)});
  }
  return statuses;
}

Incident Roster::incident(std::string kind, std::vector<RankId> ranks, std::string_view what,
                          std::string_view detail) const {
  std::vector<int> numbers;
  std::vector<std::string> hosts;
  for (const RankId rank : ranks) {
    numbers.push_back(rank.value);
    const std::string& host = hosts_[layout_.node_of(rank)];
    if (hosts.empty() || hosts.back() != host) hosts.push_back(host);
  }
  const Position& position = positions_[ranks.at(0).value];
  const std::string op = op_of(ranks[0]);
  std::string where = fmt::format("in step {} at {}", position.step, op);
  if (phase_ != Phase::kReady) {
    where = fmt::format("during start-up (phase {}{}{})", name_of(phase_),
                        op.empty() ? "" : ", at ", op);
  } else if (position.step == position.steps_done) {
    where = fmt::format("after step {}", position.step);
  }
  return {
      .kind = std::move(kind),
      .ranks = std::move(ranks),
      .step = position.step,
      .op = op,
      .message = fmt::format("{} on {} {} {}{}{}", counted_list("rank", numbers), join(hosts, ", "),
                             what, where, detail.empty() ? "" : ": ", detail)};
}

Incident Roster::node_lost(int node, std::string_view how) const {
  Incident lost{.kind = "node_lost",
                .message = fmt::format("node {} ({}) {}: check its log and the network", node,
                                       hosts_[node], how)};
  const Range ranks = layout_.ranks_of_node(node);
  for (auto rank = static_cast<int32_t>(ranks.begin); rank < ranks.end; ++rank) {
    lost.ranks.push_back({rank});
  }
  lost.step = positions_[ranks.begin].step;
  lost.op = op_of(lost.ranks.front());
  return lost;
}

}  // namespace lockstep
