#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "plan/engine.h"
#include "plan/expert_placement.h"
#include "plan/layout.h"
#include "sched/expert_search.h"

namespace lockstep {

StageRanks stage_ranks(const Layout& layout);

// Gathers how many tokens each expert gets, and decides which experts move. A pure state machine.
// It outlives epochs: new ranks load placement(), whether or not the old ones completed their last
// move.
class ExpertBalancer {
 public:
  // The layout has a placement table.
  ExpertBalancer(const Layout& layout, ExpertPlacement placement);

  void begin_epoch();
  // For each step that computes tokens. Returns whether it should ask the ranks for their loads.
  bool on_step();
  // Throws a peer error if nobody has asked, or they do not fit the model.
  void on_loads(RankId rank, const ExpertLoads& loads);
  // A few are on offer after each step, and any number to a cell that is `idle`. The caller must
  // plan a step for one that it gets.
  std::optional<ExpertMove> next_move(bool idle);

  const ExpertPlacement& placement() const { return placement_; }
  const BalanceStatus& status() const { return status_; }

 private:
  void end_sample();

  Layout layout_;
  ExpertPlacement placement_;
  int32_t experts_ = 0;  // Logical ones.
  BalanceStatus status_;

  // A sample is what the ranks have counted between two of their reports.
  int32_t steps_in_sample_ = 0;
  int32_t reports_due_ = 0;
  std::vector<std::vector<uint32_t>> last_counts_;  // By rank.
  std::vector<std::vector<int64_t>>
      rank_tokens_;  // In this sample, by layer and rank of its stage.

  // By layer and logical expert: since the last rebalancing began, and in the window before that.
  std::vector<std::vector<int64_t>> tokens_;
  std::vector<std::vector<int64_t>> window_;
  int64_t steps_in_window_ = 0;
  // The layers that the rebalancing under way has yet to finish, each with its moves so far.
  std::deque<std::pair<int32_t, int32_t>> unbalanced_;
  int32_t allowance_ = 0;  // Layers to look at before the next step.
};

}  // namespace lockstep
