#include "cluster/watchdog.h"

#include <algorithm>

namespace lockstep {
namespace {

// How long a complaint about a peer waits for news of what happened to that peer.
constexpr Milliseconds kTimeForCause{700};
// The leader's loop turns several times a second, so a longer gap means that it was paused.
constexpr Milliseconds kLongestTurn{1000};

}  // namespace

Watchdog::Watchdog(const Roster& roster, int nodes, Milliseconds patience)
    : roster_(roster), patience_(patience), last_heard_(nodes) {}

void Watchdog::set_time(Clock::time_point now) {
  const bool paused = now - now_ > kLongestTurn;
  now_ = now;
  if (!paused) return;
  // Time in which the leader was not looking is no evidence against anyone.
  last_progress_ = now;
  for (std::optional<Clock::time_point>& heard : last_heard_) {
    if (heard) heard = now;
  }
}

void Watchdog::conclude(Verdict verdict) {
  if (!cause_) cause_ = std::move(verdict);
}

void Watchdog::on_fault(RankId rank, const Fault& fault) {
  faulted_.push_back(rank);
  Verdict verdict{fault.kind, roster_.incident("rank_failed", {rank}, "failed", fault.message)};
  if (fault.kind != ErrorKind::kPeer) {
    conclude(std::move(verdict));
  } else if (!symptom_) {
    symptom_ = std::move(verdict);
    symptom_time_ = now_;
  }
}

void Watchdog::on_exit(const RankExited& exit) {
  if (std::find(faulted_.begin(), faulted_.end(), exit.rank) != faulted_.end()) return;
  conclude({ErrorKind::kSystem, roster_.incident("rank_crashed", {exit.rank}, exit.how)});
}

void Watchdog::on_disconnect(int node) {
  conclude({ErrorKind::kPeer, roster_.node_lost(node, "closed its connection")});
}

std::optional<Verdict> Watchdog::verdict(
    const std::function<std::vector<RankId>()>& culprits) const {
  if (cause_) return cause_;
  if (symptom_) return now_ - symptom_time_ >= kTimeForCause ? symptom_ : std::nullopt;
  const double seconds = std::chrono::duration<double>(patience_).count();
  const bool stalled = now_ - last_progress_ > patience_;
  for (int node = 0; node < std::ssize(last_heard_); ++node) {
    // A silent node's positions are stale, so it explains a stall better than they do.
    if (last_heard_[node] && now_ - *last_heard_[node] > (stalled ? patience_ / 2 : patience_)) {
      return Verdict{ErrorKind::kPeer, roster_.node_lost(node, "has gone silent")};
    }
  }
  if (!stalled) return {};
  return Verdict{
      ErrorKind::kSystem,
      roster_.incident("rank_stalled", culprits(), "stalled",
                       fmt::format("nothing has moved for {:g} s (--watchdog-timeout)", seconds))};
}

}  // namespace lockstep
