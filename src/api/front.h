#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <unordered_set>

#include "api/grammar/effort.h"
#include "api/metrics.h"
#include "api/served_model.h"
#include "api/server_options.h"
#include "base/units.h"
#include "plan/engine.h"

namespace lockstep {

class Generation;
class Tokenizer;
namespace grammar {
class Compiler;
}

// Too many sequences are open, and the client should retry when some have ended: HTTP 429.
class QueueFull : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The API layer's state for one engine: its model, options, metrics and open requests. Every method
// may be called from any thread.
class Front {
 public:
  Front(Engine& engine, ServedModel model, ServerOptions options);
  ~Front();

  Engine& engine() const { return engine_; }
  const ServedModel& model() const { return model_; }
  const ServerOptions& options() const { return options_; }
  Metrics& metrics() { return metrics_; }
  int64_t start_time() const { return start_time_; }  // In seconds since 1970.

  const Tokenizer* tokenizer() const;  // Null under --skip-tokenizer-init.
  // Throws an input error that says that `use` needs a tokenizer, if there is none.
  const TextModel& text_for(std::string_view use) const;

  // Gives each sequence that has a grammar its constraint, or returns false if compiling them takes
  // more than `effort`. Throws an input error for a bad grammar.
  bool constrain(std::span<SequenceRequest> specs, grammar::WorkAllowance effort);

  uint64_t draw_seed();
  void seek_seeds(uint64_t count) { seeds_drawn_ = count; }  // As if so many had been drawn.
  std::string draw_id();  // 32 hex digits, unrelated to the model's random seed.

  // When the engine last reported on any request.
  Clock::time_point last_output() const { return last_output_; }
  void note_output(Clock::time_point now) { last_output_ = now; }

  // A generation counts against the queue's limits from enter() to leave(). Throws QueueFull if
  // there is no room, and a peer error if the cell has failed or the front is closed.
  void enter(Generation& generation);
  void leave(Generation& generation);
  int64_t open_sequences();

  // Ends the requests and sequences of that id, or all without one.
  void abort(std::optional<std::string_view> id);

  // Fails every open generation, and refuses new ones.
  void close();
  bool closed() const { return closed_; }

 private:
  Engine& engine_;
  ServedModel model_;
  ServerOptions options_;
  Metrics metrics_;
  std::unique_ptr<grammar::Compiler> grammars_;  // Null without a tokenizer.
  int64_t start_time_;
  uint64_t id_key_;
  std::atomic<uint64_t> ids_drawn_ = 0;
  std::atomic<uint64_t> seeds_drawn_ = 0;
  std::atomic<Clock::time_point> last_output_{};
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::unordered_set<Generation*> open_;
  int64_t open_sequences_ = 0;
  int64_t open_prompt_tokens_ = 0;
};

}  // namespace lockstep
