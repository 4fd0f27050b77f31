#include "cluster/startup.h"

#include <algorithm>

#include <functional>
#include "program/memory.h"
#include "program/native_fp4.h"

namespace lockstep {
namespace {

// Throws now what the budget would throw once the weights were loaded. The rank with the most goes
// first, so that the setting named for it suits the others too.
void check_budget(const CacheBudget& budget, const Layout& layout,
                  std::span<const Program> programs, std::span<const DeviceReport> empty_devices) {
  std::vector<std::pair<int64_t, size_t>> loads;
  for (size_t rank = 0; rank < programs.size(); ++rank) {
    MemoryAccount account = memory_account(layout, programs[rank]);
    account.context = account.nccl = 0;  // The first is there, and the second only an estimate.
    loads.emplace_back(bytes_after_loading(layout, account) * empty_devices[rank].sharers, rank);
  }
  std::ranges::sort(loads, std::greater());
  for (const auto& [taken, rank] : loads) {
    DeviceReport device = empty_devices[rank];
    device.free_bytes = std::max<int64_t>(0, device.free_bytes - taken);
    budget.pools_for(layout, programs[rank], device);
  }
}

}  // namespace

Startup::Startup(Layout layout, std::span<const Program> programs, CacheBudget budget,
                 bool share_gpus, bool is_restart)
    : layout_(std::move(layout)),
      programs_(programs),
      budget_(budget),
      share_gpus_(share_gpus),
      is_restart_(is_restart),
      finished_(programs.size()),
      gpus_(programs.size()),
      addresses_(programs.size()),
      devices_(programs.size()) {}

std::optional<BeginPhase> Startup::on_done(RankId rank, PhaseDone done) {
  if (done.phase != phase_ || phase_ == Phase::kReady || finished_.at(rank.value)) {
    fail(ErrorKind::kPeer, "rank {} finished phase {} out of turn", rank.value,
         name_of(done.phase));
  }
  finished_[rank.value] = true;
  if (phase_ == Phase::kVerify) gpus_[rank.value] = std::move(done.gpu);
  if (phase_ == Phase::kPreflight || phase_ == Phase::kCapture) {
    addresses_[rank.value] = std::move(done.address);
  }
  if (phase_ == Phase::kCapture)
    host_tier_epoch_ = std::max(host_tier_epoch_, done.host_tier_epoch);
  if (peer_obstacle_.empty()) peer_obstacle_ = std::move(done.peer_obstacle);
  if (overlap_obstacle_.empty()) overlap_obstacle_ = std::move(done.overlap_obstacle);
  if (fp4_obstacle_.empty() && !done.fp4_obstacle.empty()) {
    fp4_obstacle_ =
        fmt::format("on rank {} ({}), {}", rank.value, done.device.name, done.fp4_obstacle);
  }
  if (phase_ == Phase::kVerify || phase_ == Phase::kLoad) {
    devices_[rank.value] = std::move(done.device);
  }
  if (std::ranges::count(finished_, false) > 0) return {};

  if (phase_ == Phase::kVerify && !share_gpus_) refuse_shared_gpus();
  if (phase_ == Phase::kVerify) {
    layout_.native_fp4 =
        fp4_obstacle_.empty() && std::ranges::any_of(programs_, [&](const Program& program) {
          return wants_native_fp4(layout_, program);
        });
  }
  for (size_t i = 0; i < devices_.size(); ++i) {
    // A rank knows only of the sharers on its own node, and two nodes may be on one machine.
    devices_[i].sharers = std::max({1, devices_[i].sharers, ranks_on(gpus_[i])});
    if (phase_ != Phase::kLoad) continue;
    // One allocator serves all of a lane's ranks, so the smallest pool sets the size of all.
    pools_ = fixed_pools_ ? *fixed_pools_
                          : pools_.within(budget_.pools_for(layout_, programs_[i], devices_[i]));
  }
  // After a restart the devices are not empty: the keepers hold the weights.
  if (phase_ == Phase::kVerify && !is_restart_) check_budget(budget_, layout_, programs_, devices_);

  phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1);
  if (phase_ == Phase::kReady) return {};
  finished_.assign(finished_.size(), false);
  return begin_phase();
}

BeginPhase Startup::begin_phase() {
  BeginPhase next{.phase = phase_};
  if (phase_ == Phase::kPreflight) {
    next.shared_gpus =
        std::ranges::any_of(gpus_, [&](const auto& gpu) { return ranks_on(gpu) > 1; });
    next.native_fp4 = layout_.native_fp4;
    next.fp4_obstacle = fp4_obstacle_;
  }
  if (phase_ == Phase::kConnect) next.addresses = addresses_;
  if (phase_ == Phase::kRehearse && !peer_obstacle_.empty()) {
    next.peer_obstacle = peer_obstacle_;
    layout_.give_up_peer_memory();
  }
  if (phase_ == Phase::kRehearse && !overlap_obstacle_.empty()) {
    next.overlap_obstacle = overlap_obstacle_;
    layout_.overlap_tokens = 0;
  }
  if (phase_ == Phase::kCapture) next.pools = pools_;
  return next;
}

// A node refuses more ranks than it has GPUs by itself. This finds two nodes on one machine.
void Startup::refuse_shared_gpus() const {
  for (RankId rank{0}; rank.value < std::ssize(gpus_); ++rank.value) {
    const std::string& gpu = gpus_[rank.value];
    const RankId first{static_cast<int32_t>(std::ranges::find(gpus_, gpu) - gpus_.begin())};
    if (gpu.empty() || first == rank) continue;
    fail_input(
        "rank {} on node {} and rank {} on node {} have the same GPU: give each node its own with "
        "CUDA_VISIBLE_DEVICES or --base-gpu-id, or pass --share-gpus for a slow trial",
        first.value, layout_.node_of(first), rank.value, layout_.node_of(rank));
  }
}

int32_t Startup::ranks_on(const std::string& gpu) const {
  return gpu.empty() ? 0 : static_cast<int32_t>(std::ranges::count(gpus_, gpu));
}

}  // namespace lockstep
