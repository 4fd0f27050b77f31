#include "bench/runner.h"

#include <algorithm>
#include <condition_variable>
#include <memory>

#include "base/random.h"

namespace lockstep {
namespace {

constexpr int kPrefillRuns = 5;  // After one to warm up.

// Counts requests down, and keeps the first failure.
struct Completion {
  std::mutex mutex;
  std::condition_variable all_done;
  int open = 0;
  std::optional<std::string> failure;
};

}  // namespace

StepObserver BenchRunner::observer() {
  const auto on_plan = [this](const StepPlan& plan, const Scheduler& /*scheduler*/) {
    StepRecord record{.decodes = plan.shape.shape_class == ShapeClass::kDecode,
                      .pass = plan.shape.pass,
                      .draft_rounds = plan.shape.draft_rounds};
    for (const LaneDelta& lane : plan.lanes) {
      for (const StepRow& row : lane.rows) record.tokens += row.length;
    }
    record.rows = record.tokens;
    for (const StepRow& row : plan.lanes[0].rows) record.context_tokens += row.end();
    const std::lock_guard lock(mutex_);
    steps_.push_back(std::move(record));
  };
  const auto on_done = [this](const StepDone& done) {
    const std::lock_guard lock(mutex_);
    StepRecord& record = steps_.at(done.result.step - 1);
    record.finished = Clock::now();
    for (const int32_t accepted : done.result.accepted) record.tokens += accepted;
    if (done.result.lane != 0) return;
    record.experts_touched = done.result.experts_touched;
    record.op_microseconds = done.op_microseconds;
  };
  return {on_plan, on_done};
}

std::vector<StepRecord> BenchRunner::run(Engine& engine, int requests, int prompt_length,
                                         int max_tokens) {
  std::unique_lock steps_lock(mutex_);
  const int64_t first = std::ssize(steps_);
  steps_lock.unlock();

  const auto completion = std::make_shared<Completion>();
  completion->open = requests;
  const int32_t vocabulary = engine.limits().vocab_size;
  for (int i = 0; i < requests; ++i) {
    const uint64_t key = mix_bits(++requests_made_);
    Request request{.max_tokens = max_tokens, .sampling = {.top_p = 0.95F, .seed = key}};
    for (int position = 0; position < prompt_length; ++position) {
      request.prompt.push_back(static_cast<Token>(random_bits(key, position) % vocabulary));
    }
    engine.submit(std::move(request), [completion](const RequestUpdate& update) {
      if (!update.finish) return;
      const std::lock_guard lock(completion->mutex);
      if (update.finish == Finish::kFailed && !completion->failure)
        completion->failure = update.error;
      if (--completion->open == 0) completion->all_done.notify_one();
    });
  }
  std::unique_lock lock(completion->mutex);
  completion->all_done.wait(lock, [&] { return completion->open == 0; });
  if (completion->failure) fail(ErrorKind::kSystem, "{}", *completion->failure);
  steps_lock.lock();
  std::vector<StepRecord> steps(steps_.begin() + first, steps_.end());
  std::erase_if(
      steps, [](const StepRecord& step) { return !step.decodes && step.tokens == 0; });  // Moves.
  return steps;
}

int BenchRunner::head_start(const Layout& layout, int batch, int context) {
  const int64_t lane_tokens = ceil_div(batch, layout.lanes) * context;
  return static_cast<int>(ceil_div(lane_tokens, layout.limits.max_prompt_tokens)) +
         2 * layout.limits.steps_in_flight;
}

Measurement BenchRunner::decode(Engine& engine, const Layout& layout, int batch, int context,
                                int steps) {
  // Under speculation some requests run ahead, and none should end before the timing does.
  const int depth = layout.speculation.depth;
  const int max_tokens =
      steps + (depth > 0 ? steps / 4 : 0) + head_start(layout, batch, context) * (depth + 1);
  const int64_t needed =
      ceil_div(batch, layout.lanes) * round_up(context + max_tokens, layout.limits.page_size);
  if (needed > engine.limits().cache_tokens) {
    fail_input(
        "a batch of {} needs a KV cache of {} tokens, and there is room for {}: choose a "
        "smaller --batch-size or --input-len",
        batch, needed, engine.limits().cache_tokens);
  }
  const std::vector<StepRecord> all = run(engine, batch, context, max_tokens);
  // The clock starts when the last step with a prompt in it ends.
  auto start =
      std::find_if(all.rbegin(), all.rend(), [](const StepRecord& step) { return !step.decodes; });
  if (start == all.rend()) --start;
  Measurement measurement{.decodes = true, .size = batch};
  for (auto step = start.base(); step != all.end() && measurement.tokens < int64_t{batch} * steps;
       ++step) {
    measurement.steps.push_back(*step);
    measurement.tokens += step->tokens;
    measurement.seconds = std::chrono::duration<double>(step->finished - start->finished).count();
  }
  return measurement;
}

Measurement BenchRunner::prefill(Engine& engine, int length) {
  run(engine, 1, length, 1);
  std::vector<Measurement> runs;
  for (int i = 0; i < kPrefillRuns; ++i) {
    const Clock::time_point start = Clock::now();
    std::vector<StepRecord> steps = run(engine, 1, length, 1);
    runs.push_back({false, length, length, seconds_since(start), std::move(steps)});
  }
  std::sort(runs.begin(), runs.end(),
            [](const Measurement& a, const Measurement& b) { return a.seconds < b.seconds; });
  return runs[kPrefillRuns / 2];
}

}  // namespace lockstep
