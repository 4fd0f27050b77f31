#include "cluster/leader.h"

#include "cluster/supervisor.h"

namespace lockstep {

Leader::Leader(CellSpec cell, Membership membership, CacheBudget budget, LeaderHooks hooks)
    : cell_(std::move(cell)),
      membership_(std::move(membership)),
      hooks_(std::move(hooks)),
      model_(cell_.model),
      programs_(build_verified_programs(model_, cell_.layout)),
      shapes_(model_, hooks_.smaller_shape),
      mailbox_({.vocab_size = model_.facts().vocab_size,
                .context_length = cell_.layout.limits.context_length,
                .cache_tokens = cell_.layout.limits.context_length}),
      coordinator_(cell_, programs_,
                   {.budget = budget,
                    .vocab_size = model_.facts().vocab_size,
                    .join_seconds = membership_.join_seconds,
                    .address = membership_.leader ? membership_.leader->text() : "",
                    .steps = hooks_.steps,
                    .weight_version = membership_.weight_version},
                   *this),
      rendezvous_(membership_, cell_),
      incidents_(membership_.incident_folder, membership_.build),
      nodes_(cell_.layout.nodes) {
  for (const Injection& injection : cell_.injections) {
    check_injection(injection, cell_.layout, programs_);
    log::warning("the fault {} will be injected", injection.text);
  }
  if (cell_.layout.role == CellRole::kPrefill) {
    transfers_ = open_prefill_links(cell_, membership_, coordinator_);
  } else if (cell_.layout.role == CellRole::kDecode) {
    transfers_ = open_decode_links(cell_, membership_, coordinator_);
  }
}

void Leader::run() {
  try {
    if (cell_.layout.nodes == 1) open_own_node("");
    while (!coordinator_.stopped()) turn();
  } catch (const Error& error) {
    coordinator_.stop(Fault{error.kind(), error.what()});
  }
  transfers_.reset();
  leader_watchdog_.reset();
  loading_.reset();
  const std::optional<Fault>& fault = coordinator_.fault();
  mailbox_.close(fault ? fault->message : "the server is shutting down");
  if (!fault) return;
  if (refused_) rendezvous_.turn_away(*fault);
  throw Error(fault->kind, fault->message);
}

void Leader::turn() {
  const double seconds = stopwatch_.lap();
  coordinator_.pass_time(seconds);
  if (std::optional<Incident> incident =
          leader_watchdog_ ? leader_watchdog_->on_turn() : std::nullopt) {
    coordinator_.add_past_incident(std::move(*incident));
  }
  const StopSignal::Wish wish = stop_signal_.wish();
  if (wish == StopSignal::Wish::kFinish) mailbox_.refuse_submissions();
  read_mailbox();
  if (wish == StopSignal::Wish::kStop || mailbox_.stop_requested()) return coordinator_.stop({});
  if (wish == StopSignal::Wish::kFinish) coordinator_.drain(membership_.drain_seconds);

  for (int node = 0; node < std::ssize(nodes_); ++node) listen_to(node);
  admit_nodes();
  if (transfers_) {
    transfers_->receive(seconds);
    transfers_->send();  // Already, since the last commit may let a draining cell stop.
  }
  wait_for_masks();
  coordinator_.act();
  if (transfers_) transfers_->send();
  if (coordinator_.stopped()) return;
  mailbox_.publish(coordinator_.load());
  show_loading();
  hang_if_asked();
  sleep();
}

// Only the first node to arrive shows by which address the others reach this one.
void Leader::open_own_node(const std::string& address) {
  try {
    membership_.settle_at(cell_.layout, address);
  } catch (const Error& error) {
    refused_ = true;
    fail(error.kind(), "node 0 ({}) cannot start: {}", membership_.info.host, error.what());
  }
  nodes_[0] = std::make_unique<Supervisor>(0, membership_.spec, keepers_);
  coordinator_.on_join(0, membership_.info);
  leader_watchdog_.emplace(mailbox_, cell_.policy);
}

void Leader::admit_nodes() {
  std::optional<Fault> conflict;
  std::string address;
  rendezvous_.poll({.vacant = [&](int node) { return coordinator_.vacant(node); },
                    .admit =
                        [&](Rendezvous::Arrival arrival) {
                          address = std::move(arrival.reached_at);
                          nodes_[arrival.node] = std::move(arrival.link);
                          coordinator_.on_join(arrival.node, std::move(arrival.info));
                        },
                    .on_conflict = [&](const Fault& fault) { conflict = fault; },
                    .on_download = std::bind_front(&Coordinator::on_download, &coordinator_)});
  if (conflict && !coordinator_.launched()) {
    refused_ = true;
    throw Error(conflict->kind, conflict->message);
  }
  // Once it runs, the cell outlives a newcomer's mistake.
  if (conflict) log::warning("a node was refused: {}", conflict->message);
  if (!address.empty() && !nodes_[0]) open_own_node(address);
}

void Leader::listen_to(int node) {
  if (!nodes_[node]) return;
  std::vector<NodeReport> reports;
  std::string parting;
  try {
    reports = nodes_[node]->receive();
    if (nodes_[node]->lost()) parting = "closed its connection";
  } catch (const Error& error) {
    parting = fmt::format("was dropped: {}", error.what());
  }
  for (NodeReport& report : reports) {
    coordinator_.on_report(node, std::move(report));
    if (!nodes_[node]) return;
  }
  if (parting.empty()) return;
  nodes_[node].reset();
  coordinator_.on_disconnect(node, std::move(parting));
}

// Most masks take microseconds, and a request whose mask is late loses a whole step.
void Leader::wait_for_masks() {
  constexpr Milliseconds kLongestWait{1};
  const Scheduler* scheduler = coordinator_.scheduler_of(coordinator_.epoch());
  if (scheduler == nullptr) return;
  const Clock::time_point deadline = Clock::now() + kLongestWait;
  for (Constraint* constraint : scheduler->new_constraints()) constraint->wait_until(deadline);
}

void Leader::read_mailbox() {
  for (Mailbox::Command& command : mailbox_.take_commands()) {
    if (auto* submission = std::get_if<Mailbox::Submission>(&command)) {
      sinks_.emplace(submission->id, std::move(submission->sink));
      Request& request = submission->request;
      if (!request.kv_source.empty() && request.spare_kv_source.empty()) {
        request.spare_kv_source = membership_.prefill_cells->spare_for(request.kv_source);
      }
      coordinator_.submit(submission->id, std::move(request));
    } else if (const auto* id = std::get_if<RequestId>(&command)) {
      coordinator_.cancel(*id);
    } else if (auto* order = std::get_if<CellCommand>(&command)) {
      coordinator_.run_command(std::move(*order));
    } else {
      coordinator_.flush_cache();
    }
  }
}

void Leader::show_loading() {
  const CellSnapshot snapshot = coordinator_.snapshot();
  if (snapshot.phase != Phase::kLoad) return loading_.reset();
  if (!loading_) loading_.emplace("loading weights");
  int64_t done = 0;
  int64_t total = 0;
  for (const RankSnapshot& seen : snapshot.ranks) {
    done += seen.position.bytes_loaded;
    total += seen.position.bytes_to_load;
  }
  loading_->update(done, total);
}

void Leader::hang_if_asked() {
  const auto due = std::ranges::find_if(cell_.injections, [&](const Injection& fault) {
    return !fault.rank.valid() && fault.applies_in(coordinator_.epoch()) &&
           coordinator_.last_step() >= fault.step;
  });
  if (due == cell_.injections.end()) return;
  hang_for(due->seconds);
  cell_.injections.erase(due);
}

void Leader::sleep() {
  interests_ = {stop_signal_.interest(), mailbox_.interest()};
  rendezvous_.add_interests(interests_);
  if (transfers_) transfers_->add_interests(interests_);
  for (const auto& node : nodes_) {
    if (node) node->add_interests(interests_);
  }
  if (!mailbox_.stop_requested()) wait_for(interests_, kHeartbeatInterval);
}

void Leader::send(int node, const NodeCommand& command) {
  if (nodes_[node]) nodes_[node]->send(command);
}

void Leader::deliver(RequestUpdate update) {
  const auto sink = sinks_.find(update.id);
  LOCKSTEP_CHECK(sink != sinks_.end());
  const bool last = update.finish.has_value();
  // Whoever sees a request end must not find it still counted.
  if (last) mailbox_.publish(coordinator_.load());
  sink->second(std::move(update));
  if (last) sinks_.erase(sink);
}

void Leader::say(log::Level level, const std::string& text) {
  loading_.reset();  // It may have left a line open.
  log::write(level, text);
}

void Leader::publish(CellStatus status) {
  // Before the state, so that whoever sees the cell ready also sees its limits.
  const int64_t cache_tokens = status.load.cache_tokens / coordinator_.layout().lanes;
  if (cache_tokens > 0) mailbox_.set_cache_tokens(cache_tokens);
  mailbox_.publish(std::move(status));
}

void Leader::keep(IncidentRecord& record) {
  if (record.incident.time == 0) record.incident.time = unix_time();
  incidents_.write(record);
}

void Leader::on_ready(const Startup& startup) {
  if (hooks_.on_ready) std::exchange(hooks_.on_ready, nullptr)(startup);
}

}  // namespace lockstep
