#pragma once

#include <span>
#include <string>
#include <vector>

#include "control/node_messages.h"
#include "plan/engine.h"
#include "program/program.h"

namespace lockstep {

// Where every rank was last seen, and the words for what has happened to it.
class Roster {
 public:
  // `layout` and `programs`, which is indexed by rank, outlive it.
  Roster(const Layout& layout, std::span<const Program> programs);

  void set_host(int node, std::string host) { hosts_.at(node) = std::move(host); }
  void set_phase(Phase phase) { phase_ = phase; }
  // Whether any of the node's ranks has moved.
  bool update(int node, const Heartbeat& heartbeat);

  std::span<const Position> positions() const { return positions_; }
  std::vector<RankStatus> statuses() const;

  // "<ranks> on <hosts> <what> <where>", followed by ": <detail>" if there is one.
  Incident incident(std::string kind, std::vector<RankId> ranks, std::string_view what,
                    std::string_view detail = {}) const;
  Incident node_lost(int node, std::string_view how) const;

 private:
  std::string op_of(RankId rank) const;

  const Layout& layout_;
  std::span<const Program> programs_;
  Phase phase_ = Phase::kJoin;
  std::vector<std::string> hosts_;  // By node.
  std::vector<Position> positions_;
};

}  // namespace lockstep
