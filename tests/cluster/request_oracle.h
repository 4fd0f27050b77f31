#pragma once

#include <map>
#include <ranges>

#include "cluster/scenario.h"
#include "cluster/simulated_cell.h"

namespace lockstep::test {

// Makes random requests, and checks that each ends once, with what it would get alone on a cell
// that never fails.
class RequestOracle {
 public:
  RequestOracle(Timeline& time, int32_t max_length, Census& census)
      : time_(time), max_length_(max_length), census_(census) {}

  std::pair<RequestId, Request> make(bool poison) {
    Request request;
    request.prompt.resize(1 + time_.below(max_length_ / 2));
    // Many begin alike, for the prefix cache.
    for (Token& token : request.prompt | std::views::drop(time_.pick({0, 8}))) {
      token = time_.below(kVocab);
    }
    if (time_.chance(0.2)) request.constraint = std::make_shared<FakeConstraint>(next_id_);
    request.max_tokens = (poison ? 1 : 0) + time_.below(max_length_ / 2);
    if (time_.chance(0.3)) request.score_prompt_from = 1 + time_.below(std::ssize(request.prompt));
    request.sampling = {.seed = poison ? kPoisonSeed : time_.below(kPoisonSeed),
                        .frequency_penalty = time_.pick({0.0F, 0.0F, 0.5F}),
                        .repetition_penalty = time_.pick({1.0F, 1.0F, 1.5F}),
                        .stop_tokens = {time_.below(kVocab)},
                        .min_tokens = time_.below(request.max_tokens + 1)};
    const RequestId id{next_id_++};
    open_[id] = {.expected = run_alone(request), .restarts_before = restarts_};
    if (poison) poison_ = id;
    return {id, request};
  }

  void on_cancel(RequestId id) {
    if (open_.contains(id)) open_[id].cancelled = true;
  }

  void on_cancel_all() {
    for (auto& [id, open] : open_) open.cancelled = true;
  }

  void on_restart() { ++restarts_; }
  bool all_ended() const { return open_.empty(); }
  bool poison_open() const { return open_.contains(poison_); }

  void check(const RequestUpdate& update, bool cell_failed) {
    require(open_.contains(update.id), "request {} has an update after its last", update.id.value);
    Open& open = open_[update.id];
    follow(update.id, update.prompt_scores, open.expected.prompt_scores, open.scores);
    follow(update.id, update.tokens, open.expected.tokens, open.tokens);
    if (!update.finish) return;
    ++census_["requests " + fate_of(update, open, cell_failed)];
    open_.erase(update.id);
  }

 private:
  struct Open {
    RequestUpdate expected;
    int64_t restarts_before = 0;
    size_t scores = 0;
    size_t tokens = 0;
    bool cancelled = false;
  };

  static void follow(RequestId id, std::span<const ScoredToken> got,
                     std::span<const ScoredToken> expected, size_t& seen) {
    for (const ScoredToken& scored : got) {
      require(seen < expected.size() && scored.token == expected[seen].token &&
                  scored.logprob == expected[seen].logprob,
              "request {} has a wrong token or score at {}", id.value, seen);
      ++seen;
    }
  }

  std::string fate_of(const RequestUpdate& update, const Open& open, bool cell_failed) const {
    const int64_t restarts = restarts_ - open.restarts_before;
    const bool failed = update.finish == Finish::kFailed;
    if (open.cancelled && update.finish == Finish::kCancelled) return "cancelled";
    if (failed && cell_failed) return "failed with their cell";
    if (failed && update.error.starts_with("the cell has failed")) {
      // Without a poisoned request about, three faults in a row may hit one that runs alone.
      require(update.id == poison_ || (!poison_open() && restarts >= 3),
              "request {} was blamed: {}", update.id.value, update.error);
      return update.id == poison_ ? "that were poison, and failed alone" : "blamed by bad luck";
    }
    require(update.finish == open.expected.finish && open.tokens == open.expected.tokens.size() &&
                open.scores == open.expected.prompt_scores.size(),
            "request {} ended wrongly or early: {}", update.id.value, update.error);
    if (failed) return "failed for NaN or at a dead end";
    return restarts > 0 ? "exact after a restart" : "exact";
  }

  Timeline& time_;
  int32_t max_length_;
  Census& census_;
  std::map<RequestId, Open> open_;
  int64_t next_id_ = 0;
  int64_t restarts_ = 0;
  RequestId poison_;
};

}  // namespace lockstep::test
