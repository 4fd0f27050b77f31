#include "plan/mailbox.h"

#include <sys/eventfd.h>

#include "base/error.h"
#include "plan/constraint.h"

namespace lockstep {

Mailbox::Mailbox(RequestLimits limits)
    : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)), limits_(limits) {
  if (!bell_.valid()) fail_errno("cannot create an event descriptor");
  weight_version_ = &weight_versions_.back();
}

CellState Mailbox::state() const {
  const std::lock_guard lock(mutex_);
  return status_.state;
}

CellStatus Mailbox::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

RequestLimits Mailbox::limits() const {
  const std::lock_guard lock(mutex_);
  return limits_;
}

RequestId Mailbox::submit(Request request, Sink sink) {
  check_request(request, limits());
  if (request.constraint) request.constraint->on_ready([this] { ring(); });
  std::unique_lock lock(mutex_);
  if (refusing_) throw Error(ErrorKind::kPeer, "the server is shutting down");
  const RequestId id{next_id_.value++};
  if (closed_) {
    lock.unlock();  // The reason never changes once set.
    sink({.id = id, .finish = Finish::kFailed, .error = *closed_});
  } else {
    commands_.emplace_back(Submission{id, std::move(request), std::move(sink)});
    ring();
  }
  return id;
}

void Mailbox::run_command(const CellCommand& command) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    return command.on_done({*closed_});
  }
  commands_.emplace_back(command);
  ring();
}

void Mailbox::post(Command command) {
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  commands_.push_back(std::move(command));
  ring();
}

void Mailbox::request_stop() {
  stop_requested_ = true;
  ring();
}

void Mailbox::ring() {
  eventfd_write(bell_.get(), 1);
}

std::vector<Mailbox::Command> Mailbox::take_commands() {
  eventfd_t rings = 0;
  eventfd_read(bell_.get(), &rings);
  const std::lock_guard lock(mutex_);
  return std::exchange(commands_, {});
}

void Mailbox::publish(CellStatus status) {
  const std::lock_guard lock(mutex_);
  status_ = std::move(status);
  if (status_.weight_version == weight_versions_.back()) return;
  weight_version_ = &weight_versions_.emplace_back(status_.weight_version);
}

void Mailbox::publish(const LoadStatus& load) {
  const std::lock_guard lock(mutex_);
  status_.load = load;
}

void Mailbox::set_cache_tokens(int64_t tokens) {
  const std::lock_guard lock(mutex_);
  limits_.cache_tokens = tokens;
}

void Mailbox::refuse_submissions() {
  const std::lock_guard lock(mutex_);
  refusing_ = true;
}

void Mailbox::close(const std::string& reason) {
  {
    const std::lock_guard lock(mutex_);
    if (!closed_) closed_ = reason;
  }
  for (const Command& command : take_commands()) {
    if (const auto* submission = std::get_if<Submission>(&command)) {
      submission->sink({.id = submission->id, .finish = Finish::kFailed, .error = reason});
    } else if (const auto* order = std::get_if<CellCommand>(&command)) {
      order->on_done({reason});
    }
  }
}

}  // namespace lockstep
