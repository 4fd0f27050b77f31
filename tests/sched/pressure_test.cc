// Particular races for pages. FakeCell checks every token, and that no page is reused too soon.
#include <numeric>

#include "sched/fake_cell.h"

namespace lockstep::test {
namespace {

constexpr int32_t kChunk = 4;

class Pressure : public ::testing::Test {
 protected:
  FakeCell& start(int stages, int tokens, double host_ratio = 0) {
    const Layout layout{
        .stage_layers = std::vector<Range>(stages),
        .limits = {.page_size = 4,
                   .max_running = 4,
                   .max_step_tokens = 4 + kChunk,
                   .max_samples = 4,
                   .steps_in_flight = stages + 1,
                   .max_prompt_tokens = kChunk},
        .cache = {.reuse_prefixes = true, .conservativeness = 0, .host_ratio = host_ratio}};
    return cell_.emplace(layout, dice_, coverage_, tokens);
  }

  static Request counting_from(Token first, int prompt, int max_tokens) {
    Request request{.prompt = std::vector<Token>(prompt), .max_tokens = max_tokens};
    std::iota(request.prompt.begin(), request.prompt.end(), first);
    return request;
  }

  // Fills the pipeline, and only then lets its last stage answer.
  void step() {
    for (int i = 0; i < cell_->layout().limits.steps_in_flight; ++i) cell_->plan();
    cell_->answer();
    cell_->scheduler().audit();
    cell_->take_updates();
  }

  void run_until_idle() {
    for (int steps = 0; !cell_->scheduler().idle(); ++steps) {
      ASSERT_LT(steps, 10'000);
      step();
    }
  }

  LoadStatus load() { return cell_->scheduler().load(); }

 private:
  Dice dice_{1};
  Coverage coverage_;
  std::optional<FakeCell> cell_;
};

TEST_F(Pressure, APromptOfFiveChunksIsCancelledTwiceAtEveryStep) {
  for (int steps = 0; steps < 12; ++steps) {
    SCOPED_TRACE(steps);
    FakeCell& cell = start(2, 64);
    cell.submit(counting_from(0, 5, 1));
    run_until_idle();
    // Both share its first page, and end within one.
    const RequestId leaving = cell.submit(counting_from(0, 4 + 4 * kChunk + 2, 4));
    cell.submit(counting_from(0, 10, 4));
    for (int i = 0; i < steps; ++i) step();
    cell.cancel(leaving);
    cell.cancel(leaving);
    run_until_idle();
    EXPECT_GT(load().reused_tokens, 0);
    cell.finish();
  }
}

TEST_F(Pressure, FourStagesRetractForTwiceThePoolAndTheOldestEndsFirst) {
  FakeCell& cell = start(4, 40);
  std::vector<RequestId> ids;
  for (Token first = 0; first < 4; ++first) ids.push_back(cell.submit(counting_from(first, 3, 17)));
  for (int steps = 0; load().retractions == 0; ++steps) {
    ASSERT_LT(steps, 1000);
    step();
  }
  EXPECT_EQ(load().retractions, 1);  // Its pages are draining, so a second victim gains nothing.
  cell.cancel(ids[2]);
  cell.scheduler().flush_cache();
  for (int steps = 0; cell.is_open(ids[0]); ++steps) {
    ASSERT_LT(steps, 1000);
    ASSERT_TRUE(cell.is_open(ids[3]));
    step();
  }
  run_until_idle();
  cell.finish();
}

TEST_F(Pressure, APrefixIsPublishedAndEvictedWhileItsLoadIsInFlight) {
  for (int steps = 0; steps < 8; ++steps) {
    SCOPED_TRACE(steps);
    FakeCell& cell = start(2, 28, 2);
    for (const Request& request : {counting_from(0, 9, 1), counting_from(1, 22, 6)}) {
      cell.submit(request);
      run_until_idle();
    }
    // Scoring makes it compute the pages that the next one loads.
    Request twin = counting_from(0, 9, 1);
    twin.score_prompt_from = 1;
    cell.submit(twin);
    const RequestId loader = cell.submit(counting_from(0, 9, 3));
    while (load().reloaded_tokens == 0) {
      ASSERT_TRUE(cell.is_open(loader));
      step();
    }
    for (int i = 0; i < steps; ++i) step();
    cell.cancel(loader);
    cell.submit(counting_from(2, 21, 7));
    cell.submit(counting_from(0, 9, 3));
    run_until_idle();
    cell.finish();
  }
}

}  // namespace
}  // namespace lockstep::test
