#pragma once

#include <memory>
#include <vector>

#include "cluster/child_rank.h"
#include "cluster/node.h"

namespace lockstep {

// Starts, feeds, watches and ends the ranks of one node. It makes no device call, so it survives
// whatever happens to them.
class Supervisor final : public Node {
 public:
  Supervisor(int node, NodeSpec spec) : node_(node), spec_(std::move(spec)) {}

  void send(const NodeCommand& command) override;
  std::vector<NodeReport> receive() override;
  void add_interests(std::vector<pollfd>& interests) const override;
  bool lost() const override { return false; }

 private:
  struct Child {
    RankId rank;
    int lane = 0;
    std::unique_ptr<ChildRank> process;
    bool exit_reported = false;
  };

  void launch(const CellSpec& cell);
  void relay(const Relay& relay);
  void shut_down(bool cleanly);
  Heartbeat heartbeat();

  int node_;
  NodeSpec spec_;
  std::vector<Child> children_;
  Clock::time_point last_heartbeat_;
};

}  // namespace lockstep
