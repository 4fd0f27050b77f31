#include "cluster/startup.h"

#include <algorithm>

namespace lockstep {

Startup::Startup(const Layout& layout, std::span<const Program> programs, CacheBudget budget)
    : layout_(layout),
      programs_(programs),
      budget_(budget),
      finished_(programs.size()),
      gpus_(programs.size()),
      cards_(programs.size()),
      devices_(programs.size()) {}

std::optional<BeginPhase> Startup::on_done(RankId rank, PhaseDone done) {
  if (done.phase != phase_ || phase_ == Phase::kReady || finished_.at(rank.value)) {
    fail(ErrorKind::kPeer, "rank {} finished phase {} out of turn", rank.value,
         name_of(done.phase));
  }
  finished_[rank.value] = true;
  if (phase_ == Phase::kVerify) gpus_[rank.value] = std::move(done.gpu);
  if (phase_ == Phase::kPreflight || phase_ == Phase::kCapture) {
    cards_[rank.value] = std::move(done.card);
  }
  if (phase_ == Phase::kLoad) {
    // A rank knows only of the sharers on its own node, and two nodes may be on one machine.
    done.device.sharers = std::max({1, done.device.sharers, ranks_on(gpus_[rank.value])});
    // One allocator serves all of a lane's ranks, so the smallest pool sets the size of all.
    pages_ = std::min(pages_, budget_.pages_for(layout_, programs_[rank.value], done.device));
    devices_[rank.value] = std::move(done.device);
  }
  if (std::ranges::count(finished_, false) > 0) return {};

  phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1);
  if (phase_ == Phase::kReady) return {};
  finished_.assign(finished_.size(), false);
  BeginPhase next{.phase = phase_};
  if (phase_ == Phase::kPreflight) {
    next.shared_gpus =
        std::ranges::any_of(gpus_, [&](const auto& gpu) { return ranks_on(gpu) > 1; });
  }
  if (phase_ == Phase::kConnect) next.cards = cards_;
  if (phase_ == Phase::kCapture) next.pages = pages_;
  return next;
}

int32_t Startup::ranks_on(const std::string& gpu) const {
  return gpu.empty() ? 0 : static_cast<int32_t>(std::ranges::count(gpus_, gpu));
}

}  // namespace lockstep
