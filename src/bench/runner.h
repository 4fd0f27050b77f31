#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "base/units.h"
#include "cluster/dispatcher.h"
#include "plan/engine.h"

namespace lockstep {

// One step as the leader saw it. What belongs to one rank is that of lane 0's sampling rank.
struct StepRecord {
  bool decodes = false;
  int32_t pass = 0;
  int32_t draft_rounds = 0;
  int64_t tokens = 0;          // Of all lanes, without padding or rejected drafts.
  int64_t rows = 0;            // Likewise, without any drafts.
  int64_t context_tokens = 0;  // Of lane 0.
  Clock::time_point finished;
  std::vector<int32_t> experts_touched;
  std::vector<float> op_microseconds;
};

// The timed part of one benchmark.
struct Measurement {
  bool decodes = false;
  int size = 0;  // The batch, or the prompt's length.
  int64_t tokens = 0;
  double seconds = 0;
  std::vector<StepRecord> steps;
};

// Runs benchmarks as ordinary requests, with sampling, through the real scheduler.
class BenchRunner {
 public:
  // For the leader. The runner outlives it.
  StepObserver observer();

  // Each blocks, on a thread other than the leader's, and throws if a request fails.
  // `steps` decode steps of `batch` requests, timed from the moment that all of them decode.
  Measurement decode(Engine& engine, const Layout& layout, int batch, int context, int steps);
  // The median of a few prompts, each timed from submission to its first token.
  Measurement prefill(Engine& engine, int length);

  // How many tokens the first request may decode while later ones are still being prefilled.
  static int head_start(const Layout& layout, int batch, int context);

 private:
  std::vector<StepRecord> run(Engine& engine, int requests, int prompt_length, int max_tokens);

  std::mutex mutex_;
  std::vector<StepRecord> steps_;  // Guarded by mutex_; index i is step i + 1.
  uint64_t requests_made_ = 0;
};

}  // namespace lockstep
