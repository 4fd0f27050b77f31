#include "sched/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "sched/batch_log.h"
#include "sched/fake_model.h"
#include "sched/page_ledger.h"
#include "support/errors.h"

namespace lockstep {
namespace {

constexpr uint32_t kEpoch = 3;
constexpr Token kAnswer = 7;

Layout layout_of(int lanes = 1, int stages = 1) {
  return {.lanes = lanes,
          .stage_layers = std::vector<Range>(stages),
          .limits = {.page_size = 4,
                     .context_length = 1000,
                     .max_running = 6,
                     .max_step_tokens = 16,
                     .max_samples = 6,
                     .steps_in_flight = stages + 1}};
}

Request request_of(int prompt, int max_tokens) {
  return {.prompt = std::vector<Token>(prompt, 1), .max_tokens = max_tokens};
}

void answer(Scheduler& scheduler, const StepPlan& plan, Token token = kAnswer) {
  for (int lane = 0; lane < std::ssize(plan.lanes); ++lane) {
    StepResult result{kEpoch, plan.shape.step, lane};
    for (const StepRow& row : plan.lanes[lane].rows) {
      result.samples.insert(result.samples.end(), row.logit_rows(), {.token = token});
    }
    scheduler.on_result(result);
  }
}

StepPlan run_step(Scheduler& scheduler) {
  StepPlan plan = scheduler.plan().value();
  answer(scheduler, plan);
  return plan;
}

std::vector<int> lengths(const StepPlan& plan) {
  std::vector<int> result;
  for (const StepRow& row : plan.lanes[0].rows) result.push_back(row.length);
  return result;
}

TEST(PageLedger, FreesAPageWhenItsLastHoldGoes) {
  PageLedger ledger(1);
  const PageId page = ledger.allocate(PageHolder::kRequest);
  ledger.hold(page, PageHolder::kStep);
  EXPECT_EQ(ledger.draining_pages(), 0);
  ledger.release(page, PageHolder::kRequest);
  EXPECT_EQ(ledger.draining_pages(), 1);
  EXPECT_EQ(ledger.free_pages(), 0);
  ledger.release(page, PageHolder::kStep);
  EXPECT_EQ(ledger.draining_pages(), 0);
  EXPECT_EQ(ledger.allocate(PageHolder::kRequest), (PageId{page.index, page.generation + 1}));
  EXPECT_DEATH(ledger.release(page, PageHolder::kRequest), "generation");
  EXPECT_DEATH(ledger.audit({}), "claimed");
}

TEST(Scheduler, MixesDecodingRowsWithChunksInOrderOfArrival) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  EXPECT_FALSE(scheduler.plan());
  scheduler.submit({0}, request_of(3, 9));
  scheduler.submit({1}, request_of(30, 9));
  scheduler.submit({2}, request_of(2, 9));
  EXPECT_EQ(lengths(run_step(scheduler)), (std::vector{3, 13}));
  EXPECT_EQ(lengths(run_step(scheduler)), (std::vector{1, 15}));
  const StepPlan last_chunks = run_step(scheduler);
  EXPECT_EQ(lengths(last_chunks), (std::vector{1, 2, 2}));
  EXPECT_EQ(last_chunks.shape.shape_class, ShapeClass::kMixed);
  EXPECT_EQ(run_step(scheduler).shape.shape_class, ShapeClass::kDecode);
}

TEST(Scheduler, PlansAheadOfTheDeviceButNotPastMaxTokens) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  scheduler.submit({0}, request_of(3, 3));
  const StepPlan first = scheduler.plan().value();
  const StepPlan second = scheduler.plan().value();
  EXPECT_EQ(second.lanes[0].rows.at(0).token, kNoToken);
  EXPECT_FALSE(scheduler.plan());
  answer(scheduler, first);
  const StepPlan third = scheduler.plan().value();
  answer(scheduler, second);
  EXPECT_FALSE(scheduler.plan());
  answer(scheduler, third);
  const std::vector<RequestUpdate> updates = scheduler.take_updates();
  ASSERT_EQ(updates.size(), 1);
  EXPECT_EQ(updates[0].tokens.size(), 3);
  EXPECT_EQ(updates[0].finish, Finish::kLength);
  EXPECT_TRUE(scheduler.idle());
}

TEST(Scheduler, OnlyARequestWithPenaltiesWaitsForItsToken) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  Request penalised = request_of(3, 9);
  penalised.sampling.presence_penalty = 1;
  scheduler.submit({0}, penalised);
  scheduler.submit({1}, request_of(5, 9));
  const StepPlan first = scheduler.plan().value();
  const std::vector<StepRow> ahead = scheduler.plan()->lanes[0].rows;
  ASSERT_EQ(ahead.size(), 1);
  EXPECT_EQ(ahead[0].position, 5);
  answer(scheduler, first);
  EXPECT_EQ(scheduler.plan()->lanes[0].rows.at(0).token, kAnswer);
}

TEST(Scheduler, AResubmittedRequestIsConstrainedFromWhereItWas) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  Request request = request_of(3, 9);
  const auto constraint = std::make_shared<test::FakeConstraint>(1);
  request.constraint = constraint;
  request.earlier_output = {4, 5};
  scheduler.submit({0}, request);
  const StepPlan first = scheduler.plan().value();
  EXPECT_EQ(first.lanes[0].rows.at(0).allowed, wire::encode(constraint->word_after({{4, 5}})));
  EXPECT_FALSE(scheduler.plan()) << "the next mask depends on a token that is still in flight";
  answer(scheduler, first);
  EXPECT_EQ(scheduler.plan()->lanes[0].rows.at(0).allowed,
            wire::encode(constraint->word_after({{4, 5, kAnswer}})));
}

TEST(Scheduler, ARequestWithoutItsMaskSitsOutAndHoldsUpNoOther) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  Request slow = request_of(3, 9);
  slow.constraint = std::make_shared<test::FakeConstraint>(1, /*delay=*/2);
  scheduler.submit({0}, slow);
  scheduler.submit({1}, request_of(5, 9));
  EXPECT_EQ(scheduler.new_constraints(), std::vector{slow.constraint.get()});
  EXPECT_EQ(lengths(run_step(scheduler)), (std::vector{2, 5})) << "all but the token that samples";
  EXPECT_TRUE(scheduler.new_constraints().empty()) << "it has had its moment";
  for (const size_t rows : {1, 2, 1, 1, 2}) EXPECT_EQ(lengths(run_step(scheduler)).size(), rows);
  scheduler.cancel({1});
  EXPECT_FALSE(scheduler.plan());
  scheduler.cancel({0});
  scheduler.audit();
  EXPECT_TRUE(scheduler.idle());
}

TEST(Scheduler, KeepsAStepsLogitEditsWithinTheirBound) {
  Layout layout = layout_of();
  layout.limits.page_size = 1 << 20;
  layout.limits.max_step_tokens = kMaxStepEdits * 2;
  Scheduler scheduler(layout, kEpoch, 100);
  Request penalised = request_of(kMaxStepEdits / 2 - 1, 3);
  penalised.sampling.repetition_penalty = 2;
  for (int id = 0; id < 3; ++id) scheduler.submit({id}, penalised);
  std::vector<size_t> rows;
  while (!scheduler.idle()) rows.push_back(run_step(scheduler).lanes[0].rows.size());
  // Two fit together until their outputs make them too long; then the older goes first.
  EXPECT_EQ(rows, (std::vector<size_t>{2, 2, 2, 1, 1, 1}));
}

TEST(Scheduler, SpreadsDecodingOverThePipeline) {
  Scheduler scheduler(layout_of(1, 2), kEpoch, 100);
  for (int id = 0; id < 6; ++id) scheduler.submit({id}, request_of(2, 9));
  run_step(scheduler);
  for (int step = 0; step < 3; ++step) {
    const std::vector<StepRow> rows = scheduler.plan()->lanes[0].rows;
    ASSERT_EQ(rows.size(), 2);
    EXPECT_EQ(rows[0].slot.value, 2 * step);
    EXPECT_EQ(rows[0].token, kAnswer);
  }
}

TEST(Scheduler, PadsEveryLaneToTheBucketOfTheBusiest) {
  Layout layout = layout_of(2);
  layout.graph_buckets = {1, 3};
  for (const auto& [requests, bucket] : {std::pair{1, 1}, {3, 3}, {6, 3}, {7, 0}}) {
    Scheduler scheduler(layout, kEpoch, 100);
    for (int id = 0; id < requests; ++id) scheduler.submit({id}, request_of(2, 9));
    EXPECT_EQ(run_step(scheduler).shape.graph_bucket, 0);
    const StepShape shape = run_step(scheduler).shape;
    EXPECT_EQ(shape.graph_bucket, bucket);
    const std::vector<LaneRows> unpadded{{4, 4}, {3, 3}};
    EXPECT_EQ(shape.lanes, bucket == 0 ? unpadded : std::vector(2, LaneRows{bucket, bucket}));
  }
}

TEST(Scheduler, CutsAScoredPromptToTheRowsOfLogits) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  Request request = request_of(15, 1);
  request.score_prompt_from = 3;
  scheduler.submit({0}, request);
  EXPECT_EQ(run_step(scheduler).shape.lanes[0], (LaneRows{8, 6}));
  EXPECT_EQ(run_step(scheduler).shape.lanes[0], (LaneRows{6, 6}));
  EXPECT_EQ(run_step(scheduler).shape.lanes[0], (LaneRows{1, 1}));
  EXPECT_EQ(scheduler.take_updates().at(0).prompt_scores.size(), 12);
}

TEST(Scheduler, ARequestForNothingEndsWithoutAStep) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  scheduler.submit({0}, request_of(5, 0));
  EXPECT_EQ(scheduler.take_updates().at(0).finish, Finish::kLength);
  EXPECT_FALSE(scheduler.plan());
}

TEST(Scheduler, CountsDrainingPagesBeforeTakingAnotherVictim) {
  // Four requests fill the pool with a page each, and the oldest is the first to need a second.
  Scheduler scheduler(layout_of(), kEpoch, 5);
  scheduler.submit({0}, request_of(3, 3));
  scheduler.submit({1}, request_of(1, 4));
  scheduler.submit({2}, request_of(1, 4));
  scheduler.submit({3}, request_of(5, 4));
  run_step(scheduler);
  const StepPlan second = scheduler.plan().value();
  EXPECT_EQ(scheduler.load().used_tokens, 20);

  const StepPlan third = scheduler.plan().value();
  EXPECT_EQ(third.lanes[0].releases, std::vector{SlotId{3}});
  EXPECT_EQ(third.lanes[0].rows.size(), 2);
  EXPECT_EQ(scheduler.load().used_tokens, 20);
  answer(scheduler, second);
  EXPECT_EQ(scheduler.plan()->lanes[0].rows.at(0).slot, SlotId{0});
  EXPECT_EQ(scheduler.load().retractions, 1);
}

TEST(Scheduler, ARetractedRequestReturnsOnlyWithTheTokenThatWasInFlight) {
  Scheduler scheduler(layout_of(1, 2), kEpoch, 4);
  scheduler.submit({0}, request_of(3, 3));
  scheduler.submit({1}, request_of(5, 3));
  scheduler.submit({2}, request_of(1, 4));
  run_step(scheduler);
  const std::vector one_each{*scheduler.plan(), *scheduler.plan(), *scheduler.plan()};
  answer(scheduler, one_each[0]);
  EXPECT_FALSE(scheduler.plan());
  EXPECT_EQ(scheduler.load().retractions, 1);

  answer(scheduler, one_each[1]);
  scheduler.cancel({1});  // Now there is room again.
  EXPECT_TRUE(scheduler.plan()->lanes[0].admissions.empty());
  answer(scheduler, one_each[2]);
  EXPECT_EQ(scheduler.plan()->lanes[0].admissions.at(0).tokens, (std::vector{1, kAnswer, kAnswer}));
}

TEST(Scheduler, FillsThePoolWithoutThrashing) {
  Layout layout = layout_of();
  layout.limits.max_running = layout.limits.max_samples = layout.limits.max_step_tokens = 64;
  Scheduler scheduler(layout, kEpoch, 200);
  constexpr int kRequests = 200;
  for (int id = 0; id < kRequests; ++id) scheduler.submit({id}, request_of(40, 10 + id * 7 % 50));
  std::vector<int64_t> used;
  while (scheduler.load().waiting > 0) {
    run_step(scheduler);
    used.push_back(scheduler.load().used_tokens);
  }
  std::ranges::sort(used);
  EXPECT_GT(used[used.size() / 2], 800 * 80 / 100);
  EXPECT_LT(scheduler.load().retractions, kRequests / 10);
}

TEST(Scheduler, ACancelledRequestReportsNothingMoreAndItsPagesDrain) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  scheduler.submit({0}, request_of(5, 9));
  const StepPlan plan = scheduler.plan().value();
  scheduler.cancel({0});
  scheduler.cancel({0});
  EXPECT_EQ(scheduler.take_updates().at(0).finish, Finish::kCancelled);
  EXPECT_EQ(scheduler.load().used_tokens, 8);
  answer(scheduler, plan);
  EXPECT_TRUE(scheduler.take_updates().empty());
  EXPECT_EQ(scheduler.load().used_tokens, 0);
}

TEST(Scheduler, RefusesResultsThatDoNotFitThePlan) {
  Scheduler scheduler(layout_of(), kEpoch, 100);
  scheduler.submit({0}, request_of(5, 9));
  ASSERT_TRUE(scheduler.plan());
  scheduler.on_result({kEpoch - 1, 1, 0, {{}}});
  EXPECT_EQ(scheduler.steps_in_flight(), 1);
  EXPECT_TRUE(test::fails_with([&] { scheduler.on_result({kEpoch, 2, 0}); }, {"out of turn"}));
  EXPECT_TRUE(test::fails_with([&] { scheduler.on_result({kEpoch, 1, 0}); }, {"0 samples"}));
  EXPECT_TRUE(test::fails_with([&] { scheduler.on_result({kEpoch, 1, 1}); }, {"lane 1"}));
}

Layout caching(CachePolicy policy = {}, int lanes = 1) {
  Layout layout = layout_of(lanes);
  layout.cache = policy;
  layout.cache.reuse_prefixes = true;
  return layout;
}

// Runs one request alone, and returns how much of its prompt was cached.
int cached_by(Scheduler& scheduler, Request request, Token answered = kAnswer) {
  scheduler.submit({0}, std::move(request));
  while (const std::optional<StepPlan> plan = scheduler.plan()) answer(scheduler, *plan, answered);
  return scheduler.take_updates().at(0).cached_tokens;
}

Request prompt_of(Token token, int length) {
  return {.prompt = std::vector(length, token), .max_tokens = 1};
}

TEST(PrefixCache, ReusesEveryCachedTokenButTheLast) {
  Scheduler scheduler(caching(), kEpoch, 100);
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 12)), 0);
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 12)), 11);
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 31)), 12);
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 31)), 30);
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 34)), 31);
  Request scored = prompt_of(1, 30);
  scored.score_prompt_from = 8;  // The logits of position 7 are needed.
  EXPECT_EQ(cached_by(scheduler, scored), 7);
}

TEST(PrefixCache, ReusesAPageUpToWhereAPromptTurnsAwayUnlessItIsTheFirst) {
  Scheduler scheduler(caching(), kEpoch, 100);
  const auto cached = [&](std::vector<Token> prompt) {
    return cached_by(scheduler, {.prompt = std::move(prompt), .max_tokens = 1});
  };
  cached({1, 2, 3, 4, 5, 6, 7, 8, 9});
  EXPECT_EQ(cached({1, 2, 3, 4, 5, 1, 1, 1, 1}), 5);
  EXPECT_EQ(cached({1, 2, 3, 4, 5, 6, 7, 1, 1}), 7);
  EXPECT_EQ(cached({1, 2, 3, 4, 5, 6, 9, 9, 9}), 6);
  EXPECT_EQ(cached({1, 2, 3, 4, 5 + 256, 6, 7, 8, 9}), 4);  // Its first byte is the same.
  EXPECT_EQ(cached({1, 2, 3, 9, 5, 6}), 0);
}

TEST(PrefixCache, DoesWithoutATailThatWouldNeedAPageBeyondThePool) {
  Scheduler scheduler(caching(), kEpoch, 3);
  cached_by(scheduler, prompt_of(1, 11));
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 11)), 8);
}

TEST(PrefixCache, KeepsAnOutputForTheNextTurn) {
  Scheduler scheduler(caching(), kEpoch, 100);
  cached_by(scheduler, {.prompt = {kAnswer}, .max_tokens = 12});
  EXPECT_EQ(cached_by(scheduler, prompt_of(kAnswer, 20)), 12);
}

TEST(PrefixCache, SharesNothingAcrossSaltsOrAFlushOrAfterLogitsThatAreNotFinite) {
  Scheduler scheduler(caching(), kEpoch, 100);
  Request salted = prompt_of(1, 9);
  salted.cache_salt = "tenant";
  cached_by(scheduler, salted);
  EXPECT_EQ(cached_by(scheduler, prompt_of(1, 9)), 0);
  EXPECT_EQ(cached_by(scheduler, salted), 8);
  scheduler.flush_cache();
  EXPECT_EQ(cached_by(scheduler, salted, kNoToken), 0);
  EXPECT_EQ(cached_by(scheduler, salted), 0);
}

TEST(PrefixCache, EvictsTheTailOfTheLongestIdleAndKeepsItInTheHostTier) {
  for (const auto& [ratio, kept] : {std::pair(0.0, 4), std::pair(1.0, 12)}) {
    Scheduler scheduler(caching({.host_ratio = ratio}), kEpoch, 10);
    for (const Token token : {1, 2, 3}) cached_by(scheduler, prompt_of(token, 13));
    EXPECT_EQ(cached_by(scheduler, prompt_of(2, 13)), 12);
    EXPECT_EQ(cached_by(scheduler, prompt_of(1, 13)), kept);
    EXPECT_EQ(scheduler.load().reloaded_tokens, kept - 4);
  }
}

TEST(PrefixCache, DrawsRequestsToItsLaneUntilThatIsOverloaded) {
  Scheduler scheduler(caching({}, 2), kEpoch, 100);
  cached_by(scheduler, prompt_of(1, 9));
  for (int id = 0; id < 4; ++id) scheduler.submit({id}, prompt_of(1, 9));
  EXPECT_EQ(scheduler.load_of(0).waiting, 3);
  EXPECT_EQ(scheduler.load_of(1).waiting, 1);
}

TEST(PrefixCache, LetsTheLongestPrefixGoFirstButStarvesNobody) {
  Layout layout = caching({.longest_prefix_first = true});
  layout.limits.max_running = 1;
  Scheduler scheduler(layout, kEpoch, 100);
  cached_by(scheduler, prompt_of(1, 9));
  scheduler.submit({0}, prompt_of(2, 9));
  for (int id = 1; id < 100; ++id) scheduler.submit({id}, prompt_of(1, 9));
  int overtakers = 0;
  while (run_step(scheduler).lanes[0].admissions.at(0).cached > 0) ++overtakers;
  EXPECT_EQ(overtakers, 32);
}

TEST(BatchLog, HasALineForEachPrefillAndForEveryFewDecodes) {
  Scheduler scheduler(caching(), kEpoch, 10);
  cached_by(scheduler, request_of(9, 1));
  scheduler.submit({0}, request_of(11, 4));
  BatchLog log(1, 2);
  std::vector<std::string> lines;
  double seconds = 7;
  while (const std::optional<StepPlan> plan = scheduler.plan()) {
    seconds += 0.25;
    std::ranges::move(log.lines_for(*plan, scheduler, seconds), std::back_inserter(lines));
    answer(scheduler, *plan);
  }
  ASSERT_EQ(lines.size(), 2U);
  EXPECT_EQ(lines[0],
            "Prefill batch, #new-seq: 1, #new-token: 2, #cached-token: 9, token usage: 0.40, "
            "#running-req: 0, #queue-req: 0");
  EXPECT_EQ(lines[1],
            "Decode batch, #running-req: 1, #token: 16, token usage: 0.40, cuda graph: False, gen "
            "throughput (token/s): 4.00, #queue-req: 0");
}

}  // namespace
}  // namespace lockstep
