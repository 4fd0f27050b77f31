// From an alarm to its outcome: the verdict, the grace for a stall, and the restart or the end.
#include <algorithm>
#include <utility>

#include "cluster/coordinator.h"

namespace lockstep {
namespace {

constexpr double kPauseAfterFailedStart = 1;
constexpr size_t kListedIncidents = 100;

}  // namespace

void Coordinator::watch() {
  if (ready() && now_ - ready_since_ > kSecondsToForgive)
    restarts_in_a_row_ = suspect_failures_ = growths_ = 0;
  if (!watchdog_.broken()) return watch_stall();
  const std::optional<FailureAlarm> alarm = watchdog_.failure();
  if (!alarm) return;
  // Transports give up on a stall that has been explained already.
  const bool explained = alarm->kind == FailureAlarm::Kind::kPeerError ||
                         alarm->kind == FailureAlarm::Kind::kNodeSilent;
  if (case_ && !explained) close_case(has_served_ ? "restarted" : "failed");
  if (!case_) open_case(*alarm);
  restart_or_fail();
}

void Coordinator::watch_stall() {
  const FailurePolicy& policy = cell_.policy;
  if (const std::optional<FailureAlarm> alarm = watchdog_.stall(owed())) {
    const bool fresh = !case_;
    if (fresh) open_case(*alarm);
    case_->last_alarm = now_;
    // A node may be heard again well before it hears the leader: only a later step proves both.
    const bool silent = alarm->kind == FailureAlarm::Kind::kNodeSilent;
    case_->last_step = std::max(case_->last_step, last_step() + (silent ? 1 : 0));
    if (now_ - case_->since >= policy.grace || (owed() && watchdog_.overrun()) ||
        (fresh && find_mismatch(snapshot()))) {
      restart_or_fail();
    } else if (fresh) {
      announce(
          log::Level::kWarning,
          fmt::format("waiting up to {:g} s for the stall to end (--stall-grace)", policy.grace));
    }
    return;
  }
  if (!case_) return;
  // Links come back one by one, so a first movement does not yet mean that the stall is over.
  // Nor does an answered step, in which a rank that does not sample may still be stuck.
  const bool past =
      startup_->phase() != case_->phase || (ready() && rank_table_.all_have_done(case_->last_step));
  if (!past && now_ - case_->last_alarm < 2 * policy.stall) return;
  announce(log::Level::kInfo,
           fmt::format("the stall has ended by itself, {:.1f} s after its verdict",
                       case_->last_alarm - case_->since));
  close_case("resolved");
}

void Coordinator::open_case(const FailureAlarm& alarm) {
  Verdict verdict = make_verdict(alarm, rank_table_, cell_.policy);
  verdict.incident.epoch = cell_.epoch;
  IncidentRecord record = record_of(verdict.incident, rank_table_);
  record.recent_steps = recent_steps_;
  record.load = load();
  // A wrong flag or checkpoint has its whole explanation in its message.
  const bool worth_a_file = verdict.error != ErrorKind::kInput || has_served_;
  if (worth_a_file) actions_.keep(record);
  remember(record.incident);
  case_ = {std::move(verdict), std::move(record), now_, now_, startup_->phase()};
  publish();
  if (!worth_a_file) return;
  for (const std::string& line : lines_of(case_->record.incident)) {
    announce(log::Level::kError, line);
  }
}

Verdict Coordinator::close_case(const char* outcome) {
  Case closed = *std::exchange(case_, std::nullopt);
  closed.record.incident.outcome = outcome;
  if (!closed.record.incident.file.empty()) actions_.keep(closed.record);
  for (Incident& incident : incidents_) {
    if (incident.outcome == "open") incident.outcome = outcome;
  }
  return std::move(closed.verdict);
}

void Coordinator::restart_or_fail() {
  const FailurePolicy& policy = cell_.policy;
  // What fails before the cell has ever served would fail again.
  const bool can_go_back = undo_ || cell_.layout.left_out_nodes.size() < served_without_.size();
  if (!has_served_ || (restarts_in_a_row_ >= policy.max_restarts && !can_go_back)) {
    const Verdict verdict = close_case("failed");
    const std::string limit = fmt::format(
        "; giving up after {} restart(s) in a row (--max-restarts)", restarts_in_a_row_);
    return stop(Fault{verdict.error, verdict.incident.message + (restarts_ > 0 ? limit : "")});
  }
  const Verdict verdict = close_case("restarted");
  // The pools of the last epoch may no longer fit.
  if (startup_->phase() == Phase::kCapture) dispatcher_.drop_host_tiers();
  next_launch_ = now_ + (ready() ? 0 : kPauseAfterFailedStart);
  end_epoch();
  restart_planned_ = false;
  ++restarts_;
  const bool was_changing = undo_.has_value();  // Then the checkpoint is the likelier cause.
  if (was_changing) {
    retry_or_undo_change(verdict);
  } else if (!sleeps_for_weights(verdict)) {
    ++restarts_in_a_row_;
  }
  publish();
  if (dispatcher_.suspend(verdict.incident.message, verdict.requests_suspected,
                          policy.max_replays)) {
    announce(log::Level::kWarning, "one request has kept failing the cell, and has been ended");
    restarts_in_a_row_ = suspect_failures_ = 0;
  } else if (!was_changing && !asleep()) {
    blame_nodes(verdict);
  }
  if (!asleep()) {
    announce(log::Level::kWarning, fmt::format("restarting all ranks as epoch {}", cell_.epoch));
  }
  for (const int node : watchdog_.silent_nodes()) hang_up(node);
  send_to_all(StopRanks{});
}

void Coordinator::add_past_incident(Incident incident) {
  incident.outcome = "resolved";
  remember(std::move(incident));
}

void Coordinator::remember(Incident incident) {
  if (incidents_.size() == kListedIncidents) incidents_.pop_front();
  incidents_.push_back(std::move(incident));
  ++incidents_total_;
}

}  // namespace lockstep
