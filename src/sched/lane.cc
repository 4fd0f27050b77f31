#include "sched/lane.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "base/range.h"

namespace lockstep {
namespace {

// Admission keeps room for each request to produce half of what it still may, up to this many
// tokens. Most stop long before max_tokens, so reserving all of it would leave the pool half empty;
// reserving nothing would retract a request right after paying for its prompt.
constexpr int32_t kMaxHeadroom = 128;

// The longest prefix is sought among this many requests, so that a long queue costs no more. And
// none is overtaken more often once it is first in line, so that none starves.
constexpr int32_t kLookahead = 32;

}  // namespace

Lane::Lane(const Layout& layout, int32_t index, int32_t pages)
    : limits_(layout.limits),
      policy_(layout.cache),
      pipelined_(layout.stages() > 1),
      borrows_(layout.role == CellRole::kDecode),
      ledger_(pages),
      cache_(ledger_, limits_.page_size, layout.host_pages(pages)),
      loans_(ledger_, cache_, limits_.page_size, index),
      borrowings_(ledger_, layout, index) {
  for (int32_t slot = limits_.max_running; slot-- > 0;) free_slots_.push_back({slot});
}

void Lane::submit(RequestId id, Request request) {
  const auto job = waiting_.emplace(waiting_.end(), id, std::move(request));
  const bool is_new = jobs_.emplace(id, job).second;
  LOCKSTEP_CHECK(is_new && job->prompt_length > 0);
  LOCKSTEP_CHECK(pages_for(job->max_length) <= ledger_.total_pages());
  if (job->complete()) return end(job, Finish::kLength);
  RequestUpdate outcome;
  job->constrain(outcome);
  if (!outcome.finish) return;
  update_of(*job).error = std::move(outcome.error);
  end(job, *outcome.finish);
}

bool Lane::cancel(RequestId id) {
  const auto found = jobs_.find(id);
  if (found == jobs_.end()) return false;
  end(found->second, Finish::kCancelled);
  return true;
}

void Lane::fail_all(const std::string& message) {
  for (Jobs* jobs : {&running_, &waiting_}) {
    while (!jobs->empty()) {
      update_of(jobs->front()).error = message;
      end(jobs->begin(), Finish::kFailed);
    }
  }
}

LaneRows Lane::fill_step() {
  add_decodes();
  next_.decodes = next_.totals.tokens;
  add_chunks();
  admit_waiting();
  borrowings_.add_pulls(last_answered_, delta_.pulls);
  return next_.totals;
}

LaneDelta Lane::launch() {
  flights_.push_back(std::exchange(next_, {}));
  cache_.launch(delta_);
  return std::exchange(delta_, {});
}

void Lane::on_result(StepResult result) {
  if (flights_.empty() || result.step != last_answered_ + 1) {
    fail(ErrorKind::kPeer, "lane {} answered step {} out of turn: it owes {} steps after step {}",
         result.lane, result.step, flights_.size(), last_answered_);
  }
  if (std::ssize(result.samples) != flights_.front().totals.samples) {
    fail(ErrorKind::kPeer, "lane {} answered step {} with {} samples instead of {}", result.lane,
         result.step, result.samples.size(), flights_.front().totals.samples);
  }
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  ++last_answered_;
  for (const PageId page : flight.held) ledger_.release(page, Hold::kStep);
  for (const PrefixCache::Pin pin : flight.pins) cache_.unpin(pin);

  std::span<ScoredToken> rest = result.samples;
  for (const OwedRow& row : flight.rows) {
    const std::span<ScoredToken> answer = rest.first(row.logit_rows);
    rest = rest.subspan(row.logit_rows);
    const auto found = jobs_.find(row.id);
    if (found == jobs_.end()) continue;  // It ended while the step was in flight.
    const auto job = found->second;
    RequestUpdate& update = update_of(*job);
    job->accept(answer, row.scores, update);
    const bool sound = job->slot.valid() && update.finish != Finish::kFailed;
    if (sound && Loans::is_loan(row.id)) loans_.offer(*job, row.end);
    if (sound && policy_.reuse_prefixes && row.logit_rows > 0) {
      job->confirmed = row.end;
      cache_.publish(job->pin, job->shareable(), job->pages);
    }
    if (update.finish) end(job, *update.finish);
  }
}

void Lane::move_updates_to(std::vector<RequestUpdate>& updates) {
  for (RequestUpdate& update : updates_) {
    if (!Loans::is_loan(update.id)) updates.push_back(std::move(update));
  }
  updates_.clear();
}

void Lane::lend(Ticket ticket, Ask ask) {
  loans_.open(ticket, ask);
  submit(Loans::job_of(ticket), Loans::request_for(std::move(ask)));
}

bool Lane::end_loan(const Plea& plea) {
  if (!loans_.has(plea.ticket)) return false;
  if (const auto* release = std::get_if<Release>(&plea.body)) {
    loans_.release(plea.ticket, !release->failure.empty());
  } else {
    loans_.commit(plea.ticket);
  }
  cancel(Loans::job_of(plea.ticket));
  return true;
}

void Lane::on_answer(SourceId source, Answer answer) {
  if (auto outcome = borrowings_.on_answer(source, std::move(answer))) settle(std::move(*outcome));
}

void Lane::on_pull_done(PullDone done) {
  if (auto outcome = borrowings_.on_pull_done(std::move(done))) settle(std::move(*outcome));
}

void Lane::add_load_to(LoadStatus& load) const {
  load.running += std::ssize(running_);
  load.waiting += std::ssize(waiting_);
  load.used_tokens += int64_t{used_pages()} * limits_.page_size;
  load.cache_tokens += int64_t{ledger_.total_pages()} * limits_.page_size;
  load.retractions += retractions_;
  cache_.add_load_to(load);
  loans_.add_load_to(load);
  borrowings_.add_load_to(load);
}

void Lane::audit() const {
  std::vector<PageLedger::Claim> claims;
  std::vector<PrefixCache::Pin> pins;
  std::vector<int> slot_owners(limits_.max_running);
  for (const SlotId slot : free_slots_) ++slot_owners[slot.value];
  for (const Job& job : running_) {
    ++slot_owners[job.slot.value];
    LOCKSTEP_CHECK(std::ssize(job.pages) == pages_for(std::max(job.planned, job.admitted)));
    for (const PageId page : job.pages) claims.push_back({page, Hold::kRequest});
    pins.push_back(job.pin);
  }
  for (const Flight& flight : flights_) {
    for (const PageId page : flight.held) claims.push_back({page, Hold::kStep});
    pins.insert(pins.end(), flight.pins.begin(), flight.pins.end());
  }
  loans_.add_claims_to(claims, pins);
  borrowings_.add_claims_to(claims);
  cache_.audit(pins, claims);
  ledger_.audit(claims);
  LOCKSTEP_CHECK(std::ranges::count(slot_owners, 1) == limits_.max_running);
  LOCKSTEP_CHECK(jobs_.size() == running_.size() + waiting_.size());
}

// Decoding rows go first, and a step has a token and a sample for every slot.
void Lane::add_decodes() {
  // In a pipeline a request is in one step at a time, so each step takes only its share of them.
  const int64_t share =
      pipelined_ ? ceil_div(std::ssize(running_), limits_.steps_in_flight) : limits_.max_running;
  int32_t promised = 0;  // Draining pages that older requests are waiting for.
  for (Job& job : running_) {
    if (next_.totals.tokens == share) break;
    const std::optional<StepRow> row = job.next_decode(!pipelined_);
    if (!row || !edits_fit(job)) continue;
    if (pages_for(row->end()) > std::ssize(job.pages)) {
      // A victim's pages may only drain, and then a second victim would gain nothing. The youngest
      // has nobody to take from, and keeps its cache until an older request needs it.
      while (cache_.available_pages() == 0 && ledger_.draining_pages() <= promised &&
             &job != &running_.back()) {
        retract_youngest();
      }
      if (cache_.available_pages() == 0) {
        ++promised;
        continue;
      }
      grow(job, row->end());
    }
    add_row(job, *row);
  }
}

void Lane::add_chunks() {
  for (Job& job : running_) {
    if (!job.prefilling() || job.lease.valid() || !edits_fit(job)) continue;
    const StepRow row = job.next_chunk(room());
    if (row.length > 0) add_row(job, row);
  }
}

void Lane::admit_waiting() {
  if (waiting_.empty() || free_slots_.empty()) return;
  int32_t spare = cache_.available_pages();
  for (const Job& job : running_) spare -= pages_expected(job) - std::ssize(job.pages);

  while (!waiting_.empty() && !free_slots_.empty() && room().tokens > 0 && room().samples > 0) {
    const auto job = next_to_admit();
    const PrefixCache::Match match = cache_.match(job->reusable());
    spare -= pages_expected(*job) - match.path.pages + match.cost;
    // A retracted request first collects what is in flight for it, so that nothing is repeated.
    if (spare < 0 || in_flight(*job) || !edits_fit(*job)) return;
    if (job != waiting_.begin()) ++waiting_.front().overtaken;
    admit(job, match);
  }
}

Lane::Jobs::iterator Lane::next_to_admit() {
  auto best = waiting_.begin();
  if (!policy_.longest_prefix_first || best->retractions > 0 || best->overtaken == kLookahead) {
    return best;
  }
  int32_t longest = 0;
  auto job = best;
  for (int seen = 0; seen < kLookahead && job != waiting_.end(); ++seen, ++job) {
    const int32_t pages = cache_.match(job->reusable()).path.pages;
    if (pages > std::exchange(longest, std::max(longest, pages))) best = job;
  }
  return best;
}

void Lane::admit(Jobs::iterator job, const PrefixCache::Match& match) {
  running_.splice(running_.end(), waiting_, job);
  job->slot = free_slots_.back();
  free_slots_.pop_back();
  job->admitted = job->length();
  job->pin = cache_.take(match, job->pages);
  job->planned = job->confirmed = job->pin.pages * limits_.page_size;
  if (job->retractions == 0) job->cached_tokens = std::min(job->planned, job->prompt_length);
  if (borrows_ && !job->kv_source.empty()) {
    job->planned = static_cast<int32_t>(job->reusable().tokens.size());
  }
  const int32_t borrowed = job->planned - job->confirmed;
  delta_.admissions.push_back(
      {job->slot, job->tokens, job->prompt_length, job->sampling, job->confirmed, borrowed});
  if (!job->pages.empty()) delta_.appends.push_back({job->slot, job->pages});
  update_of(*job);  // Even an empty one tells the front that the wait is over.
  grow(*job, job->admitted);
  if (borrowed == 0) return add_row(*job, job->next_chunk(room()));
  job->last_step = next_step();
  job->lease = borrowings_.open(*job);
}

void Lane::add_row(Job& job, const StepRow& row) {
  job.planned = row.end();
  job.last_step = next_step();
  delta_.rows.push_back(row);
  if (row.sample) {
    delta_.rows.back().allowed = job.allowed;
    next_.edits += job.max_edits();
  }
  next_.totals.tokens += row.length;
  next_.totals.samples += row.logit_rows();
  if (row.logit_rows() > 0 || Loans::is_loan(job.id)) {
    next_.rows.push_back({job.id, row.scores, row.logit_rows(), row.end()});
  }
}

LaneRows Lane::room() const {
  const int32_t prompt_tokens = next_.totals.tokens - next_.decodes;
  return {.tokens = std::min(limits_.max_step_tokens - next_.totals.tokens,
                             limits_.max_prompt_tokens - prompt_tokens),
          .samples = limits_.max_samples - next_.totals.samples};
}

int32_t Lane::pages_for(int32_t positions) const {
  return static_cast<int32_t>(ceil_div(positions, limits_.page_size));
}

// Never more than the pool, so a request that is alone is admitted.
int32_t Lane::pages_expected(const Job& job) const {
  const int32_t positions = std::max(job.length(), job.planned);
  const int32_t rest = job.max_length - positions;
  const double headroom = policy_.conservativeness * std::min(rest / 2, kMaxHeadroom);
  return pages_for(positions + std::min(rest, static_cast<int32_t>(headroom)));
}

void Lane::grow(Job& job, int32_t positions) {
  PageAppend& append = delta_.appends.emplace_back(PageAppend{.slot = job.slot});
  while (std::ssize(job.pages) < pages_for(positions)) {
    job.pages.push_back(cache_.allocate(Hold::kRequest));
    append.pages.push_back(job.pages.back());
  }
}

void Lane::settle(Borrowings::Outcome outcome) {
  const auto job = jobs_.at(outcome.id);
  if (!outcome.failure) {
    if (job->retractions == 0) {
      const int32_t most = std::min(job->planned, job->prompt_length);
      job->cached_tokens = std::clamp(outcome.cached_tokens, job->cached_tokens, most);
    }
    job->lease = {};
  } else if (outcome.failure->fails_request) {
    update_of(*job).error = std::move(outcome.failure->reason);
    end(job, Finish::kFailed);
  } else {
    // Pulls may still be writing to its pages, so it computes in others.
    job->kv_source.clear();
    requeue(job);
  }
}

void Lane::retract_youngest() {
  const auto job = std::prev(running_.end());
  ++job->retractions;
  ++retractions_;
  if (!Loans::is_loan(job->id)) return requeue(job);
  update_of(*job).error = "its KV cache is full";
  end(job, Finish::kFailed);
}

void Lane::requeue(Jobs::iterator job) {
  vacate(*job);
  waiting_.splice(waiting_.begin(), running_, job);
}

// Steps take their holds only here, as the request gives up its own. Holding every page for every
// step would make a step's cost grow with its contexts.
void Lane::vacate(Job& job) {
  if (job.lease.valid()) borrowings_.abandon(std::exchange(job.lease, {}));
  cache_.bequeath(job.pin, job.shareable(), job.pages);
  if (in_flight(job)) {
    Flight& flight = flights_[job.last_step - last_answered_ - 1];
    for (const PageId page : job.pages) ledger_.hold(page, Hold::kStep);
    flight.held.insert(flight.held.end(), job.pages.begin(), job.pages.end());
    flight.pins.push_back(job.pin);
  } else if (!loans_.take_over(job)) {
    cache_.unpin(job.pin);
  }
  for (const PageId page : job.pages) ledger_.release(page, Hold::kRequest);
  job.pages.clear();
  job.pin = {};
  job.admitted = job.planned = job.confirmed = 0;
  delta_.releases.push_back(job.slot);
  free_slots_.push_back(std::exchange(job.slot, {}));
}

void Lane::end(Jobs::iterator job, Finish finish) {
  update_of(*job).finish = finish;
  const bool runs = job->slot.valid();
  if (runs) vacate(*job);
  loans_.on_end(job->id, update_of(*job).error);
  jobs_.erase(job->id);
  (runs ? running_ : waiting_).erase(job);
}

RequestUpdate& Lane::update_of(Job& job) {
  if (job.update_index >= updates_.size() || updates_[job.update_index].id != job.id) {
    job.update_index = updates_.size();
    updates_.push_back({.id = job.id});
  }
  RequestUpdate& update = updates_[job.update_index];
  update.retractions = job.retractions;
  update.cached_tokens = job.cached_tokens;
  return update;
}

}  // namespace lockstep
