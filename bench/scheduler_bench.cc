// Times the real scheduler for a wide cell in a steady state: all that the leader's thread does for
// one step, from new requests and the results of the last step to the next plan.
#include <fmt/core.h>

#include <algorithm>
#include <chrono>

#include "base/random.h"
#include "sched/scheduler.h"

namespace lockstep {
namespace {

constexpr int kLanes = 144;
constexpr int kRunning = 128;
constexpr int kPageSize = 64;
constexpr int kSharedTokens = 64;
constexpr int kPromptTokens = 192;
constexpr int kMostOutput = 1024;
constexpr int kTimedSteps = 300;

Request request_for(int64_t id, int32_t max_tokens) {
  Request request{.prompt = std::vector<Token>(kPromptTokens), .max_tokens = max_tokens};
  for (int i = kSharedTokens; i < kPromptTokens; ++i) {
    request.prompt[i] = static_cast<Token>(random_bits(id, i) % 100'000);
  }
  return request;
}

std::vector<StepResult> results_of(const StepPlan& plan) {
  std::vector<StepResult> results;
  for (int lane = 0; lane < kLanes; ++lane) {
    results.push_back({plan.shape.epoch, plan.shape.step, lane,
                       std::vector<ScoredToken>(plan.shape.lanes[lane].samples)});
  }
  return results;
}

// Each lane has `queue` requests waiting, and the prompts of `history` earlier ones in its cache.
void measure(int queue, int history) {
  const Layout layout{.lanes = kLanes,
                      .stage_layers = {{0, 1}},
                      .limits = {.page_size = kPageSize,
                                 .max_running = kRunning,
                                 .max_step_tokens = 8192,
                                 .max_samples = kRunning},
                      .cache = {.reuse_prefixes = true}};
  Scheduler scheduler(layout, 1, 8192);
  int64_t submitted = 0;
  for (; submitted < int64_t{kLanes} * history; ++submitted) {
    scheduler.submit({submitted}, request_for(submitted, 1));
  }
  while (const auto plan = scheduler.plan()) {
    for (StepResult& result : results_of(*plan)) scheduler.on_result(std::move(result));
  }
  scheduler.take_updates();
  const int64_t cached_pages = scheduler.load().idle_tokens / kPageSize / kLanes;

  using Clock = std::chrono::steady_clock;
  std::vector<double> planning;
  std::vector<double> whole;
  std::vector<StepResult> results;
  int64_t vacancies = int64_t{kLanes} * (kRunning + queue);
  for (int step = 0; step < kTimedSteps; ++step) {
    std::vector<Request> arrivals;
    for (int64_t id = submitted; id < submitted + vacancies; ++id) {
      arrivals.push_back(request_for(id, 1 + static_cast<int>(random_bits(id, 0) % kMostOutput)));
    }
    const auto begin = Clock::now();
    for (Request& request : arrivals) scheduler.submit({submitted++}, std::move(request));
    for (StepResult& result : results) scheduler.on_result(std::move(result));
    vacancies = std::ranges::count_if(scheduler.take_updates(), [](const RequestUpdate& update) {
      return update.finish.has_value();
    });
    const auto middle = Clock::now();
    const StepPlan plan = scheduler.plan().value();
    const auto end = Clock::now();
    planning.push_back(std::chrono::duration<double, std::milli>(end - middle).count());
    whole.push_back(std::chrono::duration<double, std::milli>(end - begin).count());
    results = results_of(plan);
  }
  std::ranges::sort(planning);
  std::ranges::sort(whole);
  fmt::print("{:>8}{:>14}{:>10.2f}{:>18.2f}\n", queue, cached_pages, planning[kTimedSteps / 2],
             whole[kTimedSteps / 2]);
}

}  // namespace
}  // namespace lockstep

int main() {
  fmt::print("{} lanes of {} requests; medians in ms\n", lockstep::kLanes, lockstep::kRunning);
  fmt::print("{:>8}{:>14}{:>10}{:>18}\n", "waiting", "cached pages", "plan", "with its results");
  lockstep::measure(32, 128);
  lockstep::measure(320, 128);
  lockstep::measure(32, 1280);
}
