#pragma once

#include <poll.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/file.h"
#include "plan/engine.h"

namespace lockstep {

// The only thing that the front's threads and the leader's thread share: requests go in, and the
// cell's status comes out.
class Mailbox final : public Engine {
 public:
  struct Submission {
    RequestId id;
    Request request;
    Sink sink;
  };
  struct Flush {};
  using Command = std::variant<Submission, RequestId, Flush, CellCommand>;  // A bare id cancels.

  explicit Mailbox(RequestLimits limits);

  CellState state() const override;
  CellStatus status() const override;
  RequestLimits limits() const override;
  RequestId submit(Request request, Sink sink) override;
  void cancel(RequestId id) override { post(id); }
  void flush_cache() override { post(Flush{}); }
  void run_command(const CellCommand& command) override;
  std::string_view weight_version() const override { return *weight_version_; }

  // Asks the leader to stop the cell. Any thread may call it.
  void request_stop();

  // For the leader.
  std::vector<Command> take_commands();
  bool stop_requested() const { return stop_requested_; }
  pollfd interest() const { return {.fd = bell_.get(), .events = POLLIN}; }
  void publish(CellStatus status);
  void publish(const LoadStatus& load);
  void set_cache_tokens(int64_t tokens);
  // From now on submit() throws.
  void refuse_submissions();
  // Fails the submissions and commands not yet taken, and all later ones, with `reason`.
  void close(const std::string& reason);

 private:
  void post(Command command);
  void ring();

  UniqueFd bell_;
  std::atomic<bool> stop_requested_ = false;
  std::atomic<const std::string*> weight_version_;                  // It is read for every token.
  mutable std::mutex mutex_;                                        // Guards all that follows.
  std::deque<std::string> weight_versions_{kDefaultWeightVersion};  // All so far.
  std::vector<Command> commands_;
  CellStatus status_;
  RequestLimits limits_;
  RequestId next_id_{0};
  bool refusing_ = false;
  std::optional<std::string> closed_;
};

}  // namespace lockstep
