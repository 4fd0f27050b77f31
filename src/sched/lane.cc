// A lane's events: requests that come and go, results, and transfers.
#include "sched/lane.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"

namespace lockstep {

Lane::Lane(const Layout& layout, int32_t index, PoolSizes sizes, PrefixIndex& prefixes,
           AcceptanceRates& rates, std::vector<RequestUpdate>& updates)
    : limits_(layout.limits),
      policy_(layout.cache),
      numerics_(layout.numerics),
      speculation_(layout.speculation),
      rates_(rates),
      pipelined_(layout.stages() > 1),
      imports_kv_(layout.role == CellRole::kDecode),
      ledger_(sizes.pages, policy_.poison),
      cache_(ledger_, prefixes, index, limits_.page_size, layout.host_pools(sizes).pages,
             policy_.write_through && limits_.windows.empty() &&
                 layout.host_pools(sizes).pages > sizes.pages),
      exports_(ledger_, cache_, limits_, index),
      imports_(ledger_, layout, index),
      by_slot_(limits_.max_running),
      step_experts_{static_cast<int32_t>(layout.stage_layers.back().end), layout.reported_top_k},
      updates_(updates) {
  for (int32_t slot = limits_.max_running; slot-- > 0;) free_slots_.push_back({slot});
  if (limits_.windows.empty()) return;
  for (const WindowGroup& group : limits_.windows)
    ledger_.add_pool(sizes.windows * group.run_pages);
  windows_ = std::make_unique<LaneWindows>(layout, ledger_, cache_, layout.host_pools(sizes));
}

void Lane::flush_cache() {
  cache_.flush();
  if (windows_) windows_->flush();
}

void Lane::submit(RequestId id, Request request) {
  const auto [entry, is_new] =
      jobs_.emplace(id, std::make_unique<Job>(id, std::move(request), numerics_));
  Job* const job = waiting_.emplace_back(entry->second.get());
  LOCKSTEP_CHECK(is_new && job->prompt_length > 0);
  LOCKSTEP_CHECK(pages_for(job->max_length) <= ledger_.total_pages());
  if (job->complete()) return end(*job, Finish::kLength);
  if (job->reports_experts() && step_experts_.top_k == 0) {
    update_of(*job).error = "this cell was started without --enable-return-routed-experts";
    return end(*job, Finish::kFailed);
  }
  job->has_draft_layer = speculation_.has_draft_layer();
  job->drafter = make_drafter(speculation_, rates_);
  request_mask(*job);
}

void Lane::request_mask(Job& job) {
  if (!job.constrained) return;
  const RowDrafts drafts = job.drafter ? job.drafter->propose(job.tokens, false) : RowDrafts{};
  job.constraint->request_mask(std::span(job.tokens).subspan(job.prompt_length), drafts.tokens);
  job.awaits_mask = true;
  awaiting_masks_.push_back(&job);
}

void Lane::add_new_constraints_to(std::vector<Constraint*>& constraints) const {
  for (const Job* job : std::span(awaiting_masks_).subspan(late_masks_)) {
    constraints.push_back(job->constraint.get());
  }
}

void Lane::collect_masks() {
  for (Job* job : std::exchange(awaiting_masks_, {})) {
    try {
      std::optional<TokenMask> mask = job->constraint->take_mask();
      job->awaits_mask = !mask;
      mask ? job->allowed.swap(*mask) : awaiting_masks_.push_back(job);
      if (mask && job->drafter) job->draft_masks = job->constraint->take_draft_masks();
    } catch (const Error& error) {
      job->awaits_mask = false;
      update_of(*job).error = error.what();
      end(*job, Finish::kFailed);
    }
  }
  late_masks_ = awaiting_masks_.size();
}

bool Lane::cancel(RequestId id) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return false;
  end(*found->second, Finish::kCancelled);
  return true;
}

// Without their checkpoints, the pages of a model with windows would be of no use.
std::vector<PrefixCache::HostPage> Lane::host_pages() const {
  return windows_ ? std::vector<PrefixCache::HostPage>() : cache_.host_pages();
}

LaneDelta Lane::launch() {
  next_.earlier_launches = cache_.launches();
  in_flight_.push_back(std::exchange(next_, {}));
  cache_.launch(delta_);
  if (windows_) windows_->launch(delta_);
  delta_.freed = ledger_.take_freed();
  return std::exchange(delta_, {});
}

void Lane::on_result(StepResult result) {
  if (in_flight_.empty() || result.step != last_answered_ + 1) {
    fail(ErrorKind::kPeer,
         "lane {} answered step {} out of turn: {} steps are in flight after step {}", result.lane,
         result.step, in_flight_.size(), last_answered_);
  }
  if (std::ssize(result.samples) != in_flight_.front().totals.samples) {
    fail(ErrorKind::kPeer, "lane {} answered step {} with {} samples instead of {}", result.lane,
         result.step, result.samples.size(), in_flight_.front().totals.samples);
  }
  check_chains(result, in_flight_.front());
  if (step_experts_.top_k > 0) check_experts(result, in_flight_.front());
  step_experts_.ids = std::move(result.routed_experts);
  const PlannedStep step = std::move(in_flight_.front());
  in_flight_.pop_front();
  ++last_answered_;
  // Only a step with tokens shows that every rank has begun it. See PageMover::move.
  if (step.totals.tokens > 0) cache_.confirm_launches(step.earlier_launches);
  for (const PageId page : step.held) ledger_.release(page, PageHolder::kStep);
  for (const PrefixCache::Pin pin : step.pins) cache_.unpin(pin);

  const auto job_ahead = [&](size_t i) {
    return i < step.rows.size() ? by_slot_[step.rows[i].slot.value] : nullptr;
  };
  std::span<ScoredToken> rest = result.samples;
  const bool speculates = speculation_.on();
  size_t chains = 0;
  int64_t expert_tokens = 0;
  for (size_t i = 0; i < step.rows.size(); ++i) {
    prefetch(job_ahead(i + 2 * kPrefetchRows));
    if (const Job* soon = job_ahead(i + kPrefetchRows)) __builtin_prefetch(&soon->tokens.back());
    const AwaitedRow& row = step.rows[i];
    const bool is_chain = speculates && row.samples();
    const int32_t accepted = is_chain ? result.accepted[chains++] : 0;
    const int32_t rejected = is_chain ? row.drafts() - accepted : 0;
    const std::span<ScoredToken> answer = rest.first(row.logit_rows - rejected);
    rest = rest.subspan(row.logit_rows);
    expert_tokens += row.expert_tokens();
    Job* const job = job_of(row);
    if (job == nullptr) continue;  // It ended while the step was in flight.
    if (is_chain && update_of(*job).verification) job->update_index = UINT32_MAX;  // Begin another.
    RequestUpdate& update = update_of(*job);
    const int32_t length = job->length();
    job->accept(answer, row.scores, update);
    if (row.reported > 0) {
      take_experts(*job, row, expert_tokens - row.expert_tokens(), job->length() - length);
    }
    if (is_chain) {
      take_chain(
          *job, {static_cast<uint8_t>(row.drafts()), static_cast<uint8_t>(accepted)},
          std::span(result.drafts).subspan((chains - 1) * step.draft_rounds, step.draft_rounds),
          std::cmp_less(i, step.decodes));
    }
    after_answer(*job, row, update.finish);
  }
}

[[gnu::always_inline]] inline void Lane::after_answer(Job& job, const AwaitedRow& row,
                                                      std::optional<Finish> finish) {
  const bool sound = job.slot.valid() && finish != Finish::kFailed;
  if (sound && KvExports::is_export(row.id)) exports_.offer(job, row.end);
  if (sound && policy_.reuse_prefixes && row.logit_rows > 0) {
    const int32_t computed = row.computed_by(job);
    if (std::exchange(job.confirmed, computed) < computed - computed % limits_.page_size) {
      cache_.publish(job.pin, job.shareable(), job.pages);
    }
  }
  if (windows_ && sound) windows_->advance(job, row.computed_by(job));
  if (finish) {
    end(job, *finish);
  } else if (row.samples()) {
    request_mask(job);
  }
}

Job* Lane::job_of(const AwaitedRow& row) const {
  Job* const seated = by_slot_[row.slot.value];
  if (seated != nullptr && seated->id == row.id) return seated;
  const auto retracted = jobs_.find(row.id);
  return retracted == jobs_.end() ? nullptr : retracted->second.get();
}

void Lane::begin_export(LeaseId lease_id, OpenLease open) {
  exports_.open(lease_id, open);
  submit(KvExports::job_of(lease_id), KvExports::request_for(std::move(open)));
}

bool Lane::end_export(const KvRequest& kv_request) {
  if (!exports_.has(kv_request.lease_id)) return false;
  if (const auto* release = std::get_if<ReleaseLease>(&kv_request.body)) {
    exports_.release(kv_request.lease_id, !release->failure.empty());
  } else {
    exports_.commit(kv_request.lease_id);
  }
  cancel(KvExports::job_of(kv_request.lease_id));
  return true;
}

void Lane::on_kv_reply(KvSourceId source, KvReply answer) {
  if (auto outcome = imports_.on_kv_reply(source, std::move(answer))) settle(std::move(*outcome));
}

void Lane::on_pull_done(PullDone done) {
  if (auto outcome = imports_.on_pull_done(std::move(done))) settle(std::move(*outcome));
}

void Lane::add_load_to(LoadStatus& load) const {
  load.running += std::ssize(running_);
  load.waiting += std::ssize(waiting_);
  load.used_tokens += int64_t{used_pages()} * limits_.page_size;
  load.cache_tokens += int64_t{ledger_.total_pages()} * limits_.page_size;
  load.retractions += retractions_;
  load.verifications += verifications_;
  load.accepted_drafts += accepted_drafts_;
  cache_.add_load_to(load);
  if (windows_) windows_->add_load_to(load);
  exports_.add_load_to(load);
  imports_.add_load_to(load);
}

void Lane::audit() const {
  std::vector<PageLedger::Claim> claims;
  std::vector<PrefixCache::Pin> pins;
  std::vector<int> slot_owners(limits_.max_running);
  for (const SlotId slot : free_slots_) ++slot_owners[slot.value];
  for (const Job* job : running_) {
    ++slot_owners[job->slot.value];
    LOCKSTEP_CHECK(by_slot_[job->slot.value] == job);
    // Pages that were taken for drafts stay, even if those were rejected.
    const int32_t needed = pages_for(std::max(job->planned + job->unsure, job->admitted));
    LOCKSTEP_CHECK(std::ssize(job->pages) >= needed);
    LOCKSTEP_CHECK(std::ssize(job->pages) <=
                   (speculation_.on() ? pages_for(job->max_length) : needed));
    for (const PageId page : job->pages) claims.push_back({page, PageHolder::kRequest});
    pins.push_back(job->pin);
  }
  for (const PlannedStep& step : in_flight_) {
    for (const PageId page : step.held) claims.push_back({page, PageHolder::kStep});
    pins.insert(pins.end(), step.pins.begin(), step.pins.end());
  }
  exports_.add_claims_to(claims, pins);
  imports_.add_claims_to(claims);
  cache_.audit(pins, claims);
  if (windows_) windows_->audit(running_, claims);
  ledger_.audit(claims);
  LOCKSTEP_CHECK(std::ranges::count(slot_owners, 1) == limits_.max_running);
  LOCKSTEP_CHECK(std::ranges::count_if(jobs_, [](const auto& job) {
                   return job.second->awaits_mask;
                 }) == std::ssize(awaiting_masks_));
  LOCKSTEP_CHECK(jobs_.size() == running_.size() + waiting_.size());
}

void Lane::settle(KvImports::Outcome outcome) {
  Job& job = *jobs_.at(outcome.id);
  if (!outcome.failure) {
    if (job.retractions == 0) {
      const int32_t most = std::min(job.planned, job.prompt_length);
      job.cached_tokens = std::clamp(outcome.cached_tokens, job.cached_tokens, most);
    }
    job.lease = {};
  } else if (outcome.failure->fails_request && !job.asks_spare) {
    update_of(job).error = std::move(outcome.failure->reason);
    end(job, Finish::kFailed);
  } else {
    // Pulls may still be writing to its pages, so it starts again in others.
    job.kv_source = std::exchange(job.spare_kv_source, {});
    job.asks_spare = true;
    requeue(job);
  }
}

void Lane::retract_youngest() {
  Job& job = *running_.back();
  ++job.retractions;
  ++retractions_;
  if (!KvExports::is_export(job.id)) return requeue(job);
  update_of(job).error = "its KV cache is full";
  end(job, Finish::kFailed);
}

void Lane::requeue(Job& job) {
  vacate(job);
  waiting_.push_front(&job);
}

// Steps take their holds only here, as the request gives up its own. Holding every page for every
// step would make a step's cost grow with its contexts.
void Lane::vacate(Job& job) {
  if (job.lease.valid()) imports_.abandon(std::exchange(job.lease, {}));
  cache_.hand_over(job.pin, job.shareable(), job.pages);
  if (in_flight(job)) {
    PlannedStep& step = in_flight_[job.last_step - last_answered_ - 1];
    const size_t earlier = step.held.size();
    step.held.insert(step.held.end(), job.pages.begin(), job.pages.end());
    job.add_window_pages_to(step.held);
    for (const PageId page : std::span(step.held).subspan(earlier)) {
      ledger_.hold(page, PageHolder::kStep);
    }
    step.pins.push_back(job.pin);
  }
  const bool keeps_pin = in_flight(job) || exports_.take_over(job);
  if (windows_) windows_->leave(job);
  if (!keeps_pin) cache_.unpin(job.pin);
  for (const PageId page : job.pages) ledger_.release(page, PageHolder::kRequest);
  job.pages.clear();
  job.pin = {};
  job.admitted = job.planned = job.unsure = job.confirmed = 0;
  running_.erase(std::ranges::find(running_, &job));
  by_slot_[job.slot.value] = nullptr;
  delta_.releases.push_back(job.slot);
  free_slots_.push_back(std::exchange(job.slot, {}));
}

void Lane::end(Job& job, Finish finish) {
  update_of(job).finish = finish;
  if (job.slot.valid()) {
    vacate(job);
  } else {
    waiting_.erase(std::ranges::find(waiting_, &job));
  }
  if (job.awaits_mask) {
    const auto place = std::ranges::find(awaiting_masks_, &job);
    if (std::cmp_less(place - awaiting_masks_.begin(), late_masks_)) --late_masks_;
    awaiting_masks_.erase(place);
  }
  exports_.on_end(job.id, update_of(job).error);
  jobs_.erase(jobs_.find(job.id));
}

RequestUpdate& Lane::update_of(Job& job) {
  if (job.update_index >= updates_.size() || updates_[job.update_index].id != job.id) {
    job.update_index = static_cast<uint32_t>(updates_.size());
    updates_.emplace_back().id = job.id;
  }
  RequestUpdate& update = updates_[job.update_index];
  update.retractions = job.retractions;
  update.cached_tokens = job.cached_tokens;
  return update;
}

}  // namespace lockstep
