#pragma once

#include <span>
#include <string>
#include <vector>

#include "control/node_messages.h"
#include "plan/engine.h"
#include "program/diagnosis.h"

namespace lockstep {

// Where every rank was last seen, what it owes, and how long it has stood still. A rank's times
// grow only with the heartbeats of its node, so a node that is not heard makes no rank look stuck.
class RankTable {
 public:
  // `layout` and `programs`, which is indexed by rank, outlive it.
  RankTable(const Layout& layout, std::span<const Program> programs, const FailurePolicy& policy);

  void set_node(int node, NodeInfo info) { nodes_.at(node) = std::move(info); }
  // Between epochs, once the layout has changed.
  void set_programs(std::span<const Program> programs);
  // Phase::kJoin forgets the ranks of the last epoch.
  void begin_phase(Phase phase);
  void on_phase_done(RankId rank) { snapshots_[rank.value].owes = false; }
  // This and update() throw a peer error if the report does not fit the layout.
  void on_call(RankId rank, SelfTestCall call);
  void on_plan(int64_t step);
  // `seconds` have passed since the node's last heartbeat. Returns whether any rank has moved.
  bool update(int node, Heartbeat heartbeat, double seconds);

  // How long a standstill may last in this phase.
  double stall_limit() const;
  bool any_owes() const;
  bool any_silent() const;
  bool all_have_done(int64_t step) const;
  // No rank has moved or worked for longer than that.
  bool all_stuck() const;

  CellSnapshot snapshot() const { return {layout_, programs_, snapshots_, phase_}; }
  const std::vector<NodeInfo>& nodes() const { return nodes_; }
  const NodeInfo& node_of(RankId rank) const { return nodes_[layout_.node_of(rank)]; }
  const std::string& output_of(RankId rank) const { return histories_[rank.value].output; }
  std::string op_of(RankId rank) const;  // Empty if its stamp is on none.
  std::vector<RankStatus> statuses() const;

 private:
  // In seconds.
  struct History {
    double stuck = 0;  // Since it has moved, or worked on what it owes.
    double quiet = 0;  // Since any sign of life.
    double suspended = 0;
    std::string output;
  };

  void check(const Heartbeat& heartbeat, int node) const;
  bool update(RankId rank, RankPosition position, double seconds);

  const Layout& layout_;
  std::span<const Program> programs_;
  double stall_seconds_;
  Phase phase_ = Phase::kJoin;
  int64_t last_step_ = 0;
  std::vector<NodeInfo> nodes_;
  std::vector<RankSnapshot> snapshots_;
  std::vector<History> histories_;
  std::vector<double> wait_seconds_;  // Over all epochs.
};

}  // namespace lockstep
