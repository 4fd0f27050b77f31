#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "api/sequence.h"
#include "base/units.h"

namespace lockstep {

class Front;

// The sequences of one request, from submission to their endings: the one pipeline behind every
// route. The engine's updates wait in an inbox until the owner takes them with advance().
class Generation {
 public:
  // Submits every sequence, or throws and leaves none running. `wake` is called from any thread
  // when there is work for advance(), and never after destruction.
  Generation(Front& front, std::string id, std::vector<SequenceRequest> specs,
             std::function<void()> wake);
  ~Generation();  // Cancels what still runs.
  Generation(const Generation&) = delete;

  std::vector<SequenceDelta> advance();

  std::span<const ReplySequence> sequences() const { return sequences_; }
  int64_t prompt_tokens() const { return prompt_tokens_; }
  // Roughly how many bytes of JSON it takes to write what advance() would now return, and to write
  // all sequences with their prompts.
  size_t bytes_to_advance() const;
  size_t bytes_held() const;
  // One failed sequence fails them all.
  const std::optional<std::string>& failure() const { return failure_; }
  bool done() const { return unfinished_ == 0 || failure_.has_value(); }

  // Any thread may call these two.
  void abort(std::optional<std::string_view> id);  // The request's, a sequence's, or none for all.
  void fail(const std::string& message);

 private:
  struct QueuedUpdate;
  class Inbox;
  struct SequenceState;

  void submit_all();
  void submit(size_t index);
  bool resubmit_shorter(size_t index);
  bool has_spent_reasoning_budget(size_t index) const;
  bool close_reasoning(SequenceDelta& gain);
  void release();
  void take(QueuedUpdate& arrival, SequenceDelta& gain);
  std::optional<FinishReason> take_token(ScoredToken token, SequenceDelta& gain);
  void end(FinishReason ending, Clock::time_point time, SequenceDelta& gain);

  Front& front_;
  std::string id_;
  Clock::time_point start_ = Clock::now();
  std::shared_ptr<Inbox> inbox_;
  std::vector<ReplySequence> sequences_;
  std::vector<SequenceState> states_;  // One for each sequence.
  int64_t prompt_tokens_ = 0;
  int64_t unreported_prompt_tokens_ = 0;  // Of the sequences that have had no delta yet.
  size_t unfinished_ = 0;
  std::optional<std::string> failure_;
};

}  // namespace lockstep
