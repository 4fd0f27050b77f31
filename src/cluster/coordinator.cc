#include "cluster/coordinator.h"

#include <algorithm>

#include "base/overloaded.h"
#include "base/waking_time.h"
#include "plan/page_pools.h"
#include "program/cache_size.h"
#include "program/native_fp4.h"

namespace lockstep {
namespace {

constexpr double kSecondsBetweenTicks = 0.09;  // So that a loop of kHeartbeatInterval misses none.
constexpr size_t kRecentSteps = 8;

}  // namespace

Coordinator::Coordinator(CellSpec cell, std::span<const Program> programs, Options options,
                         Actions& actions)
    : cell_(std::move(cell)),
      programs_(programs),
      options_(std::move(options)),
      actions_(actions),
      dispatcher_([this](RequestUpdate update) { actions_.deliver(std::move(update)); },
                  options_.steps),
      rank_table_(cell_.layout, programs, cell_.policy),
      watchdog_(rank_table_, cell_.policy),
      present_(cell_.layout.nodes),
      full_shape_{.layout = cell_.layout, .placement = cell_.placement, .programs = programs},
      trainer_(cell_,
               [this](int node, const NodeCommand& command) {
                 if (present_[node]) actions_.send(node, command);
               }),
      weight_version_(options_.weight_version) {
  follow_layout();
}

void Coordinator::pass_time(double seconds) {
  now_ += waking(seconds);
  watchdog_.set_time(now_);
}

void Coordinator::on_report(int node, NodeReport report) {
  auto* heartbeat = std::get_if<Heartbeat>(&report.body);
  const double seconds = heartbeat != nullptr ? watchdog_.on_heartbeat(node) : 0;
  if (const auto* released = std::get_if<MemoryReleased>(&report.body)) {
    if (released->serial == releases_) releasing_nodes_.erase(node);
    return;
  }
  if (const auto* answer = std::get_if<FromReceivers>(&report.body)) {
    return trainer_.on_answer(node, *answer, now_);
  }
  if (!startup_ || report.epoch != cell_.epoch) return;
  const auto own = [&](RankId rank) {
    if (!cell_.layout.ranks_of_node(node).contains(rank.value)) {
      fail(ErrorKind::kPeer, "it spoke for rank {}, which is not its own", rank.value);
    }
    return rank;
  };
  try {
    if (heartbeat != nullptr) {
      if (rank_table_.update(node, std::move(*heartbeat), seconds)) watchdog_.on_progress();
    } else if (const auto* exit = std::get_if<RankExited>(&report.body)) {
      own(exit->rank);
      watchdog_.on_exit(*exit);
    } else {
      auto& from = std::get<FromRank>(report.body);
      on_rank_report(own(from.rank), std::move(from.report));
    }
  } catch (const Error& error) {
    on_disconnect(node, fmt::format("was dropped: {}", error.what()));
    actions_.hang_up(node);
  }
}

void Coordinator::on_rank_report(RankId rank, RankReport report) {
  watchdog_.on_progress();
  try {
    std::visit(Overloaded{[&](PhaseDone& done) { on_phase_done(rank, std::move(done)); },
                          [&](StepDone& done) { on_step_done(rank, std::move(done)); },
                          [&](PullDone& done) { on_pull_done(rank, std::move(done)); },
                          [&](ExpertLoads& loads) { on_expert_loads(rank, loads); },
                          [&](Fault& fault) { watchdog_.on_fault(rank, std::move(fault)); },
                          [&](SelfTestCall& call) { rank_table_.on_call(rank, std::move(call)); }},
               report);
  } catch (const Error& error) {
    const bool bad_input = error.kind() == ErrorKind::kInput;
    watchdog_.on_fault(rank, {bad_input ? ErrorKind::kInput : ErrorKind::kSystem, error.what()});
  }
}

void Coordinator::on_phase_done(RankId rank, PhaseDone done) {
  rank_table_.on_phase_done(rank);
  // A rank can leave out a call, or change it, without making anyone wait.
  if (!rank_table_.any_owes() && find_mismatch(snapshot())) {
    watchdog_.on_fault(rank, {ErrorKind::kPeer, "the ranks' calls differ"});
  }
  if (watchdog_.broken()) return;  // The phase stays as it is, for the verdict to name.
  std::optional<BeginPhase> next = startup_->on_done(rank, std::move(done));
  if (ready()) become_ready();
  if (!next) return;
  if (next->phase == Phase::kPreflight && !has_served_) empty_device_ = startup_->device({0});
  if (next->phase == Phase::kCapture && undo_) commit_change();
  if (!startup_) return;  // The cell has gone back to sleep.
  rank_table_.begin_phase(next->phase);
  if (next->native_fp4 || !next->fp4_obstacle.empty()) {
    actions_.say(next->native_fp4 ? log::Level::kInfo : log::Level::kWarning,
                 describe_fp4_choice(next->fp4_obstacle));
  }
  if (!next->peer_obstacle.empty()) {
    const bool loses_graphs = startup_->layout().graph_buckets != cell_.layout.graph_buckets;
    actions_.say(log::Level::kWarning,
                 fmt::format("no rank uses peer memory after all, but only the transport: {}{}",
                             next->peer_obstacle,
                             loses_graphs ? "; that leaves this expert exchange without CUDA "
                                            "graphs, which the default one would keep"
                                          : ""));
  }
  if (!next->overlap_obstacle.empty()) {
    actions_.say(log::Level::kWarning,
                 "no step runs as two micro-batches after all: " + next->overlap_obstacle);
  }
  actions_.say(log::Level::kDebug, fmt::format("phase {} begins at {:.2f} s", name_of(next->phase),
                                               now_ - epoch_began_));
  tell_ranks(std::move(*next));
}

void Coordinator::on_step_done(RankId rank, StepDone done) {
  if (joiner_) {
    std::optional<StepDone> joined = joiner_->add(cell_.layout.place_of(rank), std::move(done));
    if (!joined) return;
    done = std::move(*joined);
  }
  const std::vector<int32_t>& touched = done.result.experts_touched;
  // A step that only moves experts touches none.
  if (done.result.lane == 0 && std::ranges::any_of(touched, std::identity()))
    experts_touched_ = touched;
  dispatcher_.on_step_done(std::move(done));
}

void Coordinator::on_pull_done(RankId rank, PullDone done) {
  Scheduler* scheduler = dispatcher_.scheduler();
  if (scheduler == nullptr) fail(ErrorKind::kPeer, "it answered a pull before the cell was ready");
  scheduler->on_pull_done(cell_.layout.place_of(rank).lane, std::move(done));
}

void Coordinator::on_expert_loads(RankId rank, const ExpertLoads& loads) {
  if (!balancer_) fail(ErrorKind::kPeer, "it reported expert loads, which nobody counts");
  balancer_->on_loads(rank, loads);
}

void Coordinator::become_ready() {
  const Layout& layout = startup_->layout();
  const DeviceReport& device = startup_->device({0});
  const int64_t tokens = int64_t{startup_->pools().pages} * layout.limits.page_size;
  rank_table_.begin_phase(Phase::kReady);
  if (layout.reported_top_k > 0 && layout.stages() > 1) joiner_.emplace(layout);
  ready_since_ = now_;
  pools_ = startup_->pools();
  served_without_ = layout.left_out_nodes;
  growth_failures_ = 0;
  if (std::exchange(has_served_, true)) {
    announce(log::Level::kInfo, fmt::format("{} in {:.1f} s: epoch {} takes up {} request(s)",
                                            restart_planned_ ? "ready again" : "recovered",
                                            now_ - epoch_began_, cell_.epoch, load().waiting));
  } else {
    if (layout.device == Device::kCuda && device.sharers > 1) {
      actions_.say(log::Level::kWarning,
                   fmt::format("{} ranks share each GPU, which is for trials and not for speed",
                               device.sharers));
    }
    actions_.say(
        log::Level::kInfo,
        fmt::format("started in {:.1f} s on {}; rank 0 holds {} of weights and a KV cache of {} "
                    "tokens ({})",
                    now_, device.name, format_bytes(programs_[0].bytes_in(Storage::kWeight)),
                    tokens, format_bytes(cache_bytes(programs_[0], layout.limits, *pools_))));
  }
  if (const int32_t most = most_running(layout.limits, *pools_); most < layout.limits.max_running) {
    actions_.say(
        log::Level::kWarning,
        fmt::format("the KV cache has room for the windows of {} running request(s) a lane, not {}",
                    most, layout.limits.max_running));
  }
  if (dispatcher_.keeps_host_tiers() && startup_->host_tier_epoch() > ready_epoch_) {
    announce(log::Level::kWarning, "a rank has lost its host tier, so the cache starts empty");
    dispatcher_.drop_host_tiers();
  }
  ready_epoch_ = cell_.epoch;
  dispatcher_.open(layout, cell_.epoch, startup_->pools(), options_.vocab_size);
  publish();
  actions_.on_ready(*startup_);
}

void Coordinator::act() {
  if (stopped_) return;
  send_plans();  // Before the updates, so that the devices wait for nothing else.
  dispatcher_.deliver_updates();
  advance_commands();
  send_plans();
  if (drain_deadline_ && (dispatcher_.empty() || now_ >= *drain_deadline_)) return stop({});
  if (!startup_ && !asleep()) gather();
  if (stopped_ || now_ < next_tick_) return;
  next_tick_ = now_ + kSecondsBetweenTicks;
  if (startup_) watch();
  if (stopped_) return;
  watch_left_out_nodes();
  send_to_all(LeaderHeartbeat{drain_deadline_.has_value(), ready()});
  publish();
}

void Coordinator::launch() {
  startup_.emplace(cell_.layout, programs_, options_.budget, cell_.share_gpus, has_served_);
  // The ranks will report their memory while they still hold two sets of weights, or a host tier
  // whose size must not change.
  cell_.keeps_host_tiers = dispatcher_.keeps_host_tiers();
  if ((cell_.fallback || cell_.keeps_host_tiers) && pools_) startup_->fix_pools(*pools_);
  rank_table_.begin_phase(startup_->phase());
  watchdog_.begin_epoch();
  if (balancer_) {
    balancer_->begin_epoch();
    cell_.placement = balancer_->placement();
  }
  cell_.checks_files = cell_.layout.left_out_nodes != served_without_ ||
                       (undo_ && undo_->weights.update != cell_.weights.update);
  send_to_all(Launch{cell_});
}

void Coordinator::send_plans() {
  if (watchdog_.broken()) return;
  while (std::optional<StepPlan> plan = dispatcher_.plan(balancer_ ? &*balancer_ : nullptr)) {
    for (int lane = 0; lane < cell_.layout.lanes; ++lane) {
      const NodeCommand relay = ToRanks{
          lane, wire::encode(RankCommand(RunStep{plan->shape, std::move(plan->lanes[lane])}))};
      for (const int node : nodes_of_lane_[lane]) actions_.send(node, relay);
    }
    rank_table_.on_plan(plan->shape.step);
    watchdog_.on_progress();
    if (recent_steps_.size() == kRecentSteps) recent_steps_.pop_front();
    recent_steps_.push_back(std::move(plan->shape));
  }
}

void Coordinator::end_epoch() {
  next_notice_ = epoch_began_ = now_;
  startup_.reset();
  joiner_.reset();
  recent_steps_.clear();
  rank_table_.begin_phase(Phase::kJoin);
  ++cell_.epoch;
}

void Coordinator::drain(double seconds) {
  if (drain_deadline_) return;
  drain_deadline_ = now_ + (has_served_ && !asleep() ? seconds : 0);
  paused_ = false;
  publish();
  if (dispatcher_.empty() || *drain_deadline_ == now_) return;
  announce(log::Level::kInfo,
           fmt::format("finishing {} request(s), for up to {:g} s; a second signal stops at once",
                       load().running + load().waiting, seconds));
}

void Coordinator::stop(std::optional<Fault> fault) {
  if (std::exchange(stopped_, true)) return;
  fault_ = std::move(fault);
  if (case_) close_case("failed");
  publish();
  const std::string reason = fault_ ? fault_->message : "the server is shutting down";
  dispatcher_.close(reason);
  fail_commands(reason);
  send_to_all(Shutdown{fault_});
}

void Coordinator::hang_up(int node) {
  if (!present_[node]) return;
  forget_node(node, "has fallen silent");
  actions_.hang_up(node);
}

void Coordinator::send_to_all(const NodeCommand& command) {
  // Node 0 comes last, since its supervisor acts on the command before returning.
  for (int node = cell_.layout.nodes; node-- > 0;) {
    if (present_[node]) actions_.send(node, command);
  }
}

void Coordinator::announce(log::Level level, const std::string& text) {
  for (int node = 1; node < cell_.layout.nodes; ++node) {
    if (present_[node]) actions_.send(node, LogLine{level, text});
  }
  actions_.say(level, text);
}

void Coordinator::publish() {
  actions_.publish({.state = state(),
                    .epoch = cell_.epoch,
                    .ranks = rank_table_.statuses(),
                    .incidents = {incidents_.begin(), incidents_.end()},
                    .load = load(),
                    .incidents_total = incidents_total_,
                    .restarts = restarts_,
                    .missing_nodes = missing_nodes(),
                    .left_out_nodes = cell_.layout.left_out_nodes,
                    .experts_touched = experts_touched_,
                    .balance = balancer_ ? balancer_->status() : BalanceStatus{},
                    .weight_version = weight_version_,
                    .paused = paused_,
                    .sleeping = released_ != 0});
}

// Only the ranks that sample answer a step, and another may still be stuck in it.
bool Coordinator::owed() const {
  return !ready() || dispatcher_.last_answered() < last_step() || rank_table_.any_owes();
}

CellState Coordinator::state() const {
  if (stopped_) return CellState::kFailed;
  if (drain_deadline_) return CellState::kDraining;
  if (!has_served_) return CellState::kStarting;
  if (case_) return CellState::kStalled;
  if (released_ != 0) return CellState::kSleeping;
  if (!ready()) return restart_planned_ ? CellState::kPaused : CellState::kRecovering;
  return holds_requests() ? CellState::kPaused : CellState::kReady;
}

}  // namespace lockstep
