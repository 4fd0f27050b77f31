#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "api/grammar/format.h"
#include "api/grammar/token_masks.h"
#include "plan/constraint.h"

namespace lockstep::grammar {

// Times are processor time.
struct GrammarLimits {
  double compile_seconds = 10;
  int64_t compile_bytes = int64_t{512} << 20;
  // A request fails when its masks have used up a reserve, which each token adds to.
  double reserve_seconds = 1;
  double seconds_per_token = 0.01;
  // What a grammar has learned is dropped beyond this, and found again as it is needed.
  int64_t learned_bytes = int64_t{64} << 20;
  // Of all grammars together. Beyond it, unused ones are dropped. At twice that, new ones are
  // refused and the others keep little of what they learn.
  int64_t cache_bytes = int64_t{512} << 20;
};

// For good. It then gets a tenth of a processor that a rank or the leader also wants.
void move_this_thread_to_background();

// What the grammars of one model share.
struct GrammarRuntime {
  struct Workers;

  explicit GrammarRuntime(GrammarLimits limits);
  ~GrammarRuntime();

  // Waits for the turns that are running. No other is run, now or later.
  void stop_workers();
  bool is_full() const { return bytes > 2 * limits.cache_bytes; }

  GrammarLimits limits;
  std::optional<Vocabulary> vocabulary;  // Made before the first grammar.
  std::atomic<int64_t> bytes = 0;
  std::unique_ptr<Workers> workers;
};

// A grammar, and the requests that wait for a mask of it.
//
// It is served by one worker at a time, in short turns, so no grammar holds up another. One that
// takes more than a moment for each mask is served in the background until it is quick again.
class CompiledGrammar : public std::enable_shared_from_this<CompiledGrammar> {
 public:
  // Finds the first mask too, so that the first step need not wait for it.
  CompiledGrammar(Format format, Network network, std::shared_ptr<GrammarRuntime> runtime,
                  Budget& budget);
  ~CompiledGrammar();

  std::shared_ptr<Constraint> make_constraint();
  // What a constraint from make_constraint() was compiled from, for a router to pass on.
  static const Format& format_of(const Constraint& constraint);

 private:
  class Matcher;

  void enqueue(std::weak_ptr<Matcher> matcher);
  void post_turn();
  void take_turn();
  void serve(Matcher& matcher, double seconds);
  void account_for_memory();

  const Format format_;
  const Network network_;
  const std::shared_ptr<GrammarRuntime> runtime_;
  std::atomic<double> credit_seconds_;  // For work at normal priority.

  // Only the worker whose turn it is uses these.
  std::optional<TokenMasks> masks_;
  int64_t masks_version_ = 0;  // States of an earlier one mean nothing.
  int64_t counted_bytes_ = 0;

  std::mutex mutex_;  // Guards the rest.
  std::deque<std::weak_ptr<Matcher>> waiting_;
  bool has_turn_ = false;  // Posted or running.
};

}  // namespace lockstep::grammar
