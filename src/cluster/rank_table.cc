#include "cluster/rank_table.h"

#include <algorithm>
#include <limits>

namespace lockstep {
namespace {

// Outside steps, a rank can sleep for seconds in a driver or a file system and be in good health.
constexpr double kStartupStallFactor = 5;
// A rank that has been quiet for too long stays so, in any phase, until it shows a sign of life.
constexpr double kMute = std::numeric_limits<double>::infinity();
constexpr size_t kMostCalls = 4096;

}  // namespace

RankTable::RankTable(const Layout& layout, std::span<const Program> programs,
                     const FailurePolicy& policy)
    : layout_(layout), stall_seconds_(policy.stall), nodes_(layout.nodes) {
  set_programs(programs);
}

void RankTable::set_programs(std::span<const Program> programs) {
  programs_ = programs;
  snapshots_.resize(programs.size());
  histories_.resize(programs.size());
  wait_seconds_.resize(programs.size());
}

void RankTable::begin_phase(Phase phase) {
  phase_ = phase;
  if (phase == Phase::kJoin) {
    std::ranges::fill(snapshots_, RankSnapshot{});
    std::ranges::fill(histories_, History{});
    last_step_ = 0;
  }
  for (RankSnapshot& seen : snapshots_) {
    seen.owes = phase != Phase::kJoin && phase != Phase::kReady;
    seen.calls = {};
  }
  for (History& history : histories_) {
    history.stuck = 0;
    if (history.quiet != kMute) history.quiet = 0;
  }
}

void RankTable::on_call(RankId rank, SelfTestCall call) {
  std::vector<SelfTestCall>& calls = snapshots_[rank.value].calls;
  if (phase_ != Phase::kRehearse || calls.size() == kMostCalls || !call.group.valid() ||
      call.group.value >= std::ssize(layout_.groups)) {
    fail(ErrorKind::kPeer, "rank {} announced a collective out of turn", rank.value);
  }
  calls.push_back(std::move(call));
}

void RankTable::on_plan(int64_t step) {
  last_step_ = step;
  for (History& history : histories_) history.stuck = 0;
}

void RankTable::check(const Heartbeat& heartbeat, int node) const {
  const auto size = static_cast<size_t>(layout_.ranks_of_node(node).size());
  const auto known = [&](const MessageCounts& counts) {
    return counts.peer.valid() && counts.peer.value < layout_.world_size();
  };
  const auto sound = [&](const RankPosition& position) {
    return std::ranges::all_of(position.messages, known) && position.bytes_loaded >= 0 &&
           position.bytes_loaded <= (int64_t{1} << 48) && position.bytes_to_load >= 0 &&
           position.bytes_to_load <= (int64_t{1} << 48);
  };
  if (heartbeat.positions.size() != size || heartbeat.output.size() != size ||
      !std::ranges::all_of(heartbeat.positions, sound)) {
    fail(ErrorKind::kPeer, "its heartbeat does not fit its {} ranks", size);
  }
}

bool RankTable::update(int node, Heartbeat heartbeat, double seconds) {
  if (heartbeat.positions.empty()) return false;
  check(heartbeat, node);
  RankId rank{static_cast<int32_t>(layout_.ranks_of_node(node).begin)};
  bool moved = false;
  for (size_t i = 0; i < heartbeat.positions.size(); ++i, ++rank.value) {
    append_to_tail(histories_[rank.value].output, heartbeat.output[i]);
    moved = update(rank, std::move(heartbeat.positions[i]), seconds) || moved;
  }
  return moved;
}

bool RankTable::update(RankId rank, RankPosition position, double seconds) {
  RankSnapshot& seen = snapshots_[rank.value];
  const bool moved = position.moved_from(seen.position);
  const bool host_runs = position.running || position.heartbeat != seen.position.heartbeat;
  if (!moved && position.messages.empty()) position.messages = std::move(seen.position.messages);
  seen.position = std::move(position);
  if (phase_ == Phase::kReady) seen.owes = seen.position.steps_done < last_step_;

  const bool waiting = is_waiting(snapshot(), rank);
  const bool working =
      seen.owes && !waiting && seen.position.running && seen.position.activity == Activity::kBusy;
  // A GPU's host may sleep in the driver while the device waits for a peer, and may keep running
  // while the device hangs in a kernel.
  const bool gpu_owes = seen.owes && layout_.device == Device::kCuda;
  const bool may_sleep = gpu_owes && (waiting || phase_ != Phase::kReady);
  const bool in_kernel = gpu_owes && !may_sleep && seen.position.step > seen.position.steps_done;
  const bool alive = moved || working || (host_runs && !in_kernel);
  History& history = histories_[rank.value];
  history.stuck = moved || working ? 0 : history.stuck + seconds;
  history.quiet = alive ? 0 : history.quiet + (may_sleep ? 0 : seconds);
  if (history.quiet > stall_limit()) history.quiet = kMute;
  history.suspended = seen.position.suspended ? history.suspended + seconds : 0;
  seen.silent = history.suspended > stall_seconds_ || history.quiet == kMute;
  if (waiting && phase_ == Phase::kReady) wait_seconds_[rank.value] += seconds;
  return moved;
}

double RankTable::stall_limit() const {
  const bool stamped = phase_ == Phase::kRehearse || phase_ == Phase::kReady;
  return stall_seconds_ * (stamped ? 1 : kStartupStallFactor);
}

bool RankTable::any_owes() const {
  return std::ranges::any_of(snapshots_, &RankSnapshot::owes);
}

bool RankTable::any_silent() const {
  return std::ranges::any_of(snapshots_, &RankSnapshot::silent);
}

bool RankTable::all_have_done(int64_t step) const {
  return std::ranges::all_of(
      snapshots_, [&](const RankSnapshot& seen) { return seen.position.steps_done >= step; });
}

bool RankTable::all_stuck() const {
  return std::ranges::all_of(histories_,
                             [&](const History& of) { return of.stuck > stall_limit(); });
}

std::string RankTable::op_of(RankId rank) const {
  const std::vector<Op>& ops = programs_[rank.value].ops;
  const int32_t op = snapshots_[rank.value].position.op;
  return op >= 0 && op < std::ssize(ops) ? ops[op].name : "";
}

std::vector<RankStatus> RankTable::statuses() const {
  std::vector<RankStatus> statuses;
  for (int node = 0; node < layout_.nodes; ++node) {
    const Range ranks = layout_.ranks_of_node(node);
    for (RankId rank{static_cast<int32_t>(ranks.begin)}; rank.value < ranks.end; ++rank.value) {
      const RankPosition& position = snapshots_[rank.value].position;
      statuses.push_back({.rank = rank,
                          .node = node,
                          .host = nodes_[node].host,
                          .pid = position.pid,
                          .phase = phase_,
                          .step = std::max<int64_t>(position.step, 0),
                          .op = op_of(rank),
                          .wait_seconds = wait_seconds_[rank.value],
                          .lane = layout_.place_of(rank).lane,
                          .stage = layout_.place_of(rank).stage,
                          .network_bytes = position.network_bytes});
    }
  }
  return statuses;
}

}  // namespace lockstep
