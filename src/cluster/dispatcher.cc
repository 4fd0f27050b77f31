#include "cluster/dispatcher.h"

namespace lockstep {

void Dispatcher::open(const Layout& layout, uint32_t epoch, int32_t pages) {
  scheduler_.emplace(layout, epoch, pages);
  mailbox_.set_cache_tokens(int64_t{pages} * layout.limits.page_size);
  for (auto& [id, request] : std::exchange(early_, {})) schedule(id, std::move(request));
}

void Dispatcher::close(const std::string& reason) {
  if (scheduler_) scheduler_->fail_all(reason);
  deliver_updates();
  for (const auto& [id, request] : std::exchange(early_, {})) {
    deliver({.id = id, .finish = Finish::kFailed, .error = reason});
  }
  mailbox_.close(reason);
}

void Dispatcher::read_mail() {
  for (Mailbox::Letter& letter : mailbox_.take_letters()) {
    if (auto* submission = std::get_if<Mailbox::Submission>(&letter)) {
      sinks_.emplace(submission->id, std::move(submission->sink));
      schedule(submission->id, std::move(submission->request));
    } else {
      cancel(std::get<RequestId>(letter));
    }
  }
}

void Dispatcher::schedule(RequestId id, Request request) {
  if (!scheduler_) {
    early_.emplace(id, std::move(request));
    return;
  }
  // The mailbox may have accepted it before the size of the cache was known.
  if (std::ssize(request.prompt) + request.max_tokens > mailbox_.limits().max_length()) {
    try {
      check_request(request, mailbox_.limits());
    } catch (const Error& error) {
      deliver({.id = id, .finish = Finish::kFailed, .error = error.what()});
      return;
    }
  }
  scheduler_->submit(id, std::move(request));
}

void Dispatcher::cancel(RequestId id) {
  if (scheduler_) {
    scheduler_->cancel(id);
  } else if (early_.erase(id) > 0) {
    deliver({.id = id, .finish = Finish::kCancelled});
  }
}

void Dispatcher::on_step_done(StepDone done) {
  if (!scheduler_) fail(ErrorKind::kPeer, "a rank answered a step before the cell was ready");
  if (observer_.on_done) observer_.on_done(done);
  scheduler_->on_result(std::move(done.result));
}

std::optional<StepPlan> Dispatcher::plan() {
  std::optional<StepPlan> plan = scheduler_ ? scheduler_->plan() : std::nullopt;
  if (!plan) return {};
  last_step_ = plan->shape.step;
  if (observer_.on_plan) observer_.on_plan(*plan);
  return plan;
}

void Dispatcher::deliver_updates() {
  if (!scheduler_) return;
  mailbox_.publish(scheduler_->load());
  for (RequestUpdate& update : scheduler_->take_updates()) deliver(std::move(update));
}

void Dispatcher::deliver(RequestUpdate update) {
  const auto sink = sinks_.find(update.id);
  LOCKSTEP_CHECK(sink != sinks_.end());
  const bool last = update.finish.has_value();
  sink->second(std::move(update));
  if (last) sinks_.erase(sink);
}

}  // namespace lockstep
