#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cluster/cache_budget.h"
#include "control/rank_messages.h"

namespace lockstep {

// Leads the ranks from Phase::kVerify to Phase::kReady. A pure state machine: no phase begins until
// every rank has finished the last, so nobody waits in a collective for a rank that still loads.
class Startup {
 public:
  // `programs`, which is indexed by rank, outlives it.
  Startup(Layout layout, std::span<const Program> programs, CacheBudget budget,
          bool share_gpus = false, bool is_restart = false);

  // Gives every lane these pools, whatever memory the ranks report as free.
  void fix_pools(PoolSizes sizes) { fixed_pools_ = sizes; }

  // The command for all ranks, if this report completes a phase and another follows.
  std::optional<BeginPhase> on_done(RankId rank, PhaseDone done);

  Phase phase() const { return phase_; }

  // From Phase::kRehearse on it has no peer paths, if any rank could not use them.
  const Layout& layout() const { return layout_; }

  // Both are known from Phase::kCapture on.
  PoolSizes pools() const { return pools_; }
  const DeviceReport& device(RankId rank) const { return devices_[rank.value]; }
  // Once the cell is ready: the latest of the ranks' PhaseDone::host_tier_epoch.
  uint32_t host_tier_epoch() const { return host_tier_epoch_; }
  // Of a prefill rank's PageServer, once the cell is ready.
  const std::string& address(RankId rank) const { return addresses_[rank.value]; }

 private:
  BeginPhase begin_phase();
  int32_t ranks_on(const std::string& gpu) const;
  void refuse_shared_gpus() const;

  Layout layout_;
  std::span<const Program> programs_;
  CacheBudget budget_;
  bool share_gpus_;
  bool is_restart_;
  Phase phase_ = Phase::kVerify;
  std::vector<bool> finished_;
  std::vector<std::string> gpus_;
  std::vector<std::string> addresses_;
  std::string peer_obstacle_;
  std::string overlap_obstacle_;
  std::string fp4_obstacle_;
  std::vector<DeviceReport> devices_;
  PoolSizes pools_{INT32_MAX, INT32_MAX};
  std::optional<PoolSizes> fixed_pools_;
  uint32_t host_tier_epoch_ = 0;
};

}  // namespace lockstep
