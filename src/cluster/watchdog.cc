#include "cluster/watchdog.h"

#include <algorithm>
#include <utility>

#include "base/waking_time.h"

namespace lockstep {
namespace {

// After a failure: long enough for the other ranks to reach their waits and be seen there.
constexpr double kTimeForPositions = 0.25;
// After a complaint about a peer, every node must be heard this much later and report no cause.
constexpr double kTimeForCause = 0.5;
// The transport bounds its own connecting, and its error says more than a verdict could.
constexpr double kTimeForTransport = 60;

}  // namespace

Watchdog::Watchdog(const RankTable& ranks, const FailurePolicy& policy)
    : rank_table_(ranks), policy_(policy), last_heard_(ranks.nodes().size()) {}

void Watchdog::begin_epoch() {
  cause_.reset();
  symptom_.reset();
  on_progress();
}

double Watchdog::on_heartbeat(int node) {
  return waking(now_ - std::exchange(last_heard_.at(node), now_));
}

void Watchdog::note(std::optional<Pending>& pending, FailureAlarm::Kind kind, int who,
                    Fault fault) const {
  if (!pending) {
    pending = {{kind, {who}, std::move(fault)}, now_};
    return;
  }
  // Those that fail in the same way at the same time share the verdict.
  std::vector<int>& all = pending->alarm.who;
  const auto place = std::ranges::lower_bound(all, who);
  if (pending->alarm.kind == kind && pending->alarm.fault.message == fault.message &&
      (place == all.end() || *place != who)) {
    all.insert(place, who);
  }
}

void Watchdog::on_fault(RankId rank, Fault fault) {
  if (fault.kind == ErrorKind::kPeer && !fault.of_device) {
    note(symptom_, FailureAlarm::Kind::kPeerError, rank.value, std::move(fault));
  } else {
    note(cause_, FailureAlarm::Kind::kRankFailed, rank.value, std::move(fault));
  }
}

void Watchdog::on_exit(const RankExited& exit) {
  note(cause_, FailureAlarm::Kind::kRankEnded, exit.rank.value, {ErrorKind::kSystem, exit.how});
}

void Watchdog::on_disconnect(int node, std::string how) {
  note(cause_, FailureAlarm::Kind::kNodeLost, node, {ErrorKind::kPeer, std::move(how)});
}

bool Watchdog::is_silent(int node) const {
  // Node 0's supervisor runs on the leader's own thread.
  return node != 0 && now_ - last_heard_.at(node) > policy_.stall;
}

std::vector<int> Watchdog::silent_nodes() const {
  std::vector<int> nodes;
  for (int node = 0; node < std::ssize(last_heard_); ++node) {
    if (has_ranks_on(node) && is_silent(node)) nodes.push_back(node);
  }
  return nodes;
}

std::optional<FailureAlarm> Watchdog::failure() const {
  if (cause_) {
    if (now_ - cause_->since < kTimeForPositions) return {};
    return cause_->alarm;
  }
  if (!symptom_) return {};
  if (std::vector<int> nodes = silent_nodes(); !nodes.empty()) {
    return FailureAlarm{FailureAlarm::Kind::kNodeSilent, std::move(nodes), {ErrorKind::kPeer}};
  }
  for (int node = 0; node < std::ssize(last_heard_); ++node) {
    if (has_ranks_on(node) && last_heard_[node] - symptom_->since < kTimeForCause) return {};
  }
  return symptom_->alarm;
}

std::optional<FailureAlarm> Watchdog::stall(bool owed) const {
  if (std::vector<int> nodes = silent_nodes(); !nodes.empty()) {
    return FailureAlarm{FailureAlarm::Kind::kNodeSilent, std::move(nodes), {ErrorKind::kPeer}};
  }
  if (rank_table_.any_silent() ||
      (owed && rank_table_.all_stuck() && now_ - last_progress_ > rank_table_.stall_limit())) {
    return FailureAlarm{FailureAlarm::Kind::kStandstill};
  }
  if (owed && overrun()) return FailureAlarm{FailureAlarm::Kind::kOverrun};
  return {};
}

bool Watchdog::overrun() const {
  const bool connecting = rank_table_.snapshot().phase == Phase::kConnect;
  return now_ - last_progress_ > policy_.watchdog + (connecting ? kTimeForTransport : 0);
}

}  // namespace lockstep
