#include "cluster/startup.h"

#include <algorithm>

namespace lockstep {

Startup::Startup(const Layout& layout, std::span<const Program> programs, CacheBudget budget)
    : layout_(layout),
      programs_(programs),
      budget_(budget),
      finished_(programs.size()),
      cards_(programs.size()),
      devices_(programs.size()) {}

std::optional<BeginPhase> Startup::on_done(RankId rank, PhaseDone done) {
  if (done.phase != phase_ || phase_ == Phase::kReady || finished_.at(rank.value)) {
    fail(ErrorKind::kPeer, "rank {} finished phase {} out of turn", rank.value,
         name_of(done.phase));
  }
  finished_[rank.value] = true;
  if (phase_ == Phase::kPreflight) cards_[rank.value] = std::move(done.card);
  if (phase_ == Phase::kLoad) {
    // One allocator serves all of a lane's ranks, so the smallest pool sets the size of all.
    pages_ = std::min(pages_, budget_.pages_for(layout_, programs_[rank.value], done.device));
    devices_[rank.value] = std::move(done.device);
  }
  if (!laggards().empty()) return {};

  phase_ = static_cast<Phase>(static_cast<int>(phase_) + 1);
  if (phase_ == Phase::kReady) return {};
  finished_.assign(finished_.size(), false);
  BeginPhase next{.phase = phase_};
  if (phase_ == Phase::kConnect) next.cards = std::move(cards_);
  if (phase_ == Phase::kCapture) next.pages = pages_;
  return next;
}

std::vector<RankId> Startup::laggards() const {
  std::vector<RankId> ranks;
  for (RankId rank{0}; rank.value < std::ssize(finished_); ++rank.value) {
    if (!finished_[rank.value]) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace lockstep
