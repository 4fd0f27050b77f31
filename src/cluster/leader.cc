#include "cluster/leader.h"

#include "base/overloaded.h"
#include "cluster/supervisor.h"
#include "program/diagnosis.h"
#include "program/verifier.h"

namespace lockstep {

std::vector<Program> build_verified_programs(const Model& model, const Layout& layout) {
  std::vector<Program> programs;
  for (RankId rank{0}; rank.value < layout.world_size(); ++rank.value) {
    programs.push_back(model.build(layout, rank).program);
  }
  if (const std::optional<Violation> violation = verify(layout, programs)) {
    fail(ErrorKind::kSystem,
         "the ranks' programs do not fit together, which is a bug in lockstep: {}",
         violation->message);
  }
  return programs;
}

Leader::Leader(CellSpec cell, Membership membership, CacheBudget budget, LeaderHooks hooks)
    : cell_(std::move(cell)),
      membership_(std::move(membership)),
      hooks_(std::move(hooks)),
      model_(cell_.model),
      programs_(build_verified_programs(model_, cell_.layout)),
      mailbox_({.vocab_size = model_.facts().vocab_size,
                .context_length = cell_.layout.limits.context_length,
                .cache_tokens = cell_.layout.limits.context_length}),
      dispatcher_(mailbox_, hooks_.steps),
      startup_(cell_.layout, programs_, budget),
      roster_(cell_.layout, programs_),
      watchdog_(roster_, cell_.layout.nodes, Milliseconds(cell_.watchdog_ms)),
      rendezvous_(std::in_place, membership_, cell_.layout.nodes),
      nodes_(cell_.layout.nodes) {
  roster_.set_host(0, host_name());
  publish(CellState::kStarting);
}

void Leader::run() {
  try {
    while (!stop_signal_.raised() && !mailbox_.stop_requested()) turn();
  } catch (const Error& error) {
    // A signal to the whole process group ends the ranks too, which is no failure.
    if (!stop_signal_.raised()) {
      shut_down(Fault{error.kind(), error.what()});
      throw;
    }
  }
  shut_down(std::nullopt);
}

void Leader::turn() {
  watchdog_.set_time(Clock::now());
  const bool ready = startup_.phase() == Phase::kReady;
  if (rendezvous_ || (ready && !dispatcher_.waiting_for_ranks())) watchdog_.on_progress();
  if (rendezvous_) gather_nodes();
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (!nodes_[node]) continue;
    for (NodeReport& report : nodes_[node]->receive()) handle(node, std::move(report));
    if (nodes_[node]->lost()) watchdog_.on_disconnect(node);
  }
  if (std::optional<Verdict> verdict = watchdog_.verdict([this] { return culprits(); })) {
    publish(CellState::kFailed, {verdict->incident});
    throw Error(verdict->kind, verdict->incident.message);
  }
  dispatcher_.read_mail();
  send_plans();  // Before the updates, so that the devices wait for nothing else.
  dispatcher_.deliver_updates();
  if (Clock::now() - last_tick_ >= kHeartbeatInterval) tick();

  interests_ = {stop_signal_.interest(), mailbox_.interest()};
  if (rendezvous_) rendezvous_->add_interests(interests_);
  for (const auto& node : nodes_) {
    if (node) node->add_interests(interests_);
  }
  if (!mailbox_.stop_requested()) wait_for(interests_, kHeartbeatInterval);
}

void Leader::gather_nodes() {
  rendezvous_->poll([this](int node, std::string host, std::unique_ptr<Node> link) {
    roster_.set_host(node, std::move(host));
    nodes_[node] = std::move(link);
  });
  if (!rendezvous_->complete()) return;
  membership_.spec.address = rendezvous_->address();
  rendezvous_.reset();
  nodes_[0] = std::make_unique<Supervisor>(0, membership_.spec);
  roster_.set_phase(startup_.phase());
  send_to_all(Launch{cell_});
}

void Leader::handle(int node, NodeReport report) {
  watchdog_.on_heard(node);
  const auto check_own = [&](RankId rank) {
    if (!cell_.layout.ranks_of_node(node).contains(rank.value)) {
      fail(ErrorKind::kPeer, "node {} spoke for rank {}, which is not its own", node, rank.value);
    }
  };
  if (const auto* heartbeat = std::get_if<Heartbeat>(&report)) {
    if (roster_.update(node, *heartbeat)) watchdog_.on_progress();
  } else if (const auto* exit = std::get_if<RankExited>(&report)) {
    check_own(exit->rank);
    watchdog_.on_exit(*exit);
  } else {
    FromRank& from = std::get<FromRank>(report);
    check_own(from.rank);
    watchdog_.on_progress();
    std::visit(Overloaded{[&](PhaseDone& done) { on_phase_done(from.rank, std::move(done)); },
                          [&](StepDone& done) { dispatcher_.on_step_done(std::move(done)); },
                          [&](const Fault& fault) { watchdog_.on_fault(from.rank, fault); }},
               from.report);
  }
}

void Leader::on_phase_done(RankId rank, PhaseDone done) {
  std::optional<BeginPhase> next = startup_.on_done(rank, std::move(done));
  roster_.set_phase(startup_.phase());
  if (startup_.phase() == Phase::kReady) become_ready();
  if (!next) return;
  loading_.reset();
  log::debug("phase {} begins at {:.2f} s", name_of(next->phase), seconds_since(start_));
  if (next->phase == Phase::kLoad) loading_.emplace("loading weights");
  send_to_all(Relay{.command = wire::encode(RankCommand(std::move(*next)))});
}

void Leader::become_ready() {
  const Layout& layout = cell_.layout;
  const DeviceReport& device = startup_.device({0});
  if (layout.device == Device::kCuda && device.sharers > 1) {
    log::warning("{} ranks share each GPU, which is for trials and not for speed", device.sharers);
  }
  const int64_t tokens = int64_t{startup_.pages()} * layout.limits.page_size;
  log::info(
      "started in {:.1f} s on {}; rank 0 holds {} of weights and a KV cache of {} tokens ({})",
      seconds_since(start_), device.name, format_bytes(programs_[0].bytes_in(Storage::kWeight)),
      tokens, format_bytes(tokens * programs_[0].cache_bytes_per_token()));
  dispatcher_.open(layout, cell_.epoch, startup_.pages());
  dispatcher_.deliver_updates();
  publish(CellState::kReady);
  if (hooks_.on_ready) hooks_.on_ready(startup_);
}

void Leader::send_plans() {
  const Layout& layout = cell_.layout;
  while (std::optional<StepPlan> plan = dispatcher_.plan()) {
    for (int lane = 0; lane < layout.lanes; ++lane) {
      const NodeCommand relay = Relay{
          lane, wire::encode(RankCommand(RunStep{plan->shape, std::move(plan->lanes[lane])}))};
      for (const int node : layout.nodes_of_lane(lane)) nodes_[node]->send(relay);
    }
  }
}

void Leader::send_to_all(const NodeCommand& command) {
  // Node 0 comes last, since its supervisor acts on the command before returning.
  for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
    if (*node) (*node)->send(command);
  }
}

void Leader::tick() {
  last_tick_ = Clock::now();
  send_to_all(Relay{});
  publish(mailbox_.state());
  if (!loading_) return;
  int64_t done = 0;
  int64_t total = 0;
  for (const Position& position : roster_.positions()) {
    done += position.bytes_loaded;
    total += position.bytes_to_load;
  }
  loading_->update(done, total);
}

void Leader::publish(CellState state, std::vector<Incident> incidents) {
  mailbox_.publish({.state = state,
                    .epoch = cell_.epoch,
                    .ranks = roster_.statuses(),
                    .incidents = std::move(incidents)});
}

std::vector<RankId> Leader::culprits() const {
  std::vector<RankId> ranks =
      find_culprits(cell_.layout, programs_, roster_.positions(), dispatcher_.last_step());
  if (ranks.empty()) ranks = startup_.laggards();
  // Every rank has finished its steps, so an answer has gone missing: rank 0 stands for them.
  if (ranks.empty()) ranks = {{0}};
  return ranks;
}

void Leader::shut_down(const std::optional<Fault>& fault) {
  loading_.reset();
  if (mailbox_.state() != CellState::kFailed) publish(CellState::kFailed);
  dispatcher_.close(fault ? fault->message : "the server is shutting down");
  send_to_all(Shutdown{fault});
}

}  // namespace lockstep
