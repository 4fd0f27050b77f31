// Which drafts a row gets, and how many.
#include <gtest/gtest.h>

#include <functional>

#include "sched/depth_policy.h"
#include "sched/drafter.h"
#include "sched/fake_cell.h"
#include "sched/ngram_matcher.h"
#include "support/errors.h"

namespace lockstep::test {
namespace {

// Of the tokens before `place` and those at the end.
int32_t common_ending(std::span<const Token> tokens, int32_t place) {
  int32_t length = 0;
  while (length < place && tokens[place - 1 - length] == tokens[tokens.size() - 1 - length])
    ++length;
  return length;
}

TEST(NgramMatcher, FindsAsLongAMatchAsAFullSearch) {
  for (uint64_t seed = 1; seed <= 200; ++seed) {
    Dice dice(seed);
    const int32_t shortest = dice.between(1, 3);
    NgramMatcher matcher(shortest, 64);
    std::vector<Token> tokens;
    for (int read = 0; read < 12; ++read) {
      for (int i = dice.between(1, 4); i > 0; --i) tokens.push_back(dice.between(0, 3));
      const bool searches = matcher.length() == 0;
      matcher.read(tokens);
      int32_t longest = 0;
      bool guess_follows_a_match = false;
      for (int32_t place = 1; place < std::ssize(tokens); ++place) {
        const int32_t length = common_ending(tokens, place);
        if (length >= shortest) longest = std::max(longest, length);
        guess_follows_a_match |= matcher.length() > 0 && length == matcher.length() &&
                                 tokens[place] == matcher.guess(tokens, 0);
      }
      ASSERT_TRUE(matcher.length() == longest || !searches) << "seed " << seed;
      ASSERT_EQ(guess_follows_a_match, longest > 0) << "seed " << seed;
    }
  }
}

TEST(NgramDrafter, ARowAheadGoesOnWhereTheOneInFlightWillEnd) {
  AcceptanceRates rates;
  const auto drafter = make_drafter({DraftMethod::kNgram, 3, /*adaptive=*/false}, rates);
  const std::vector<Token> tokens = {1, 2, 3, 4, 5, 6, 7, 1, 2};
  drafter->on_answer(tokens, {}, {});
  const RowDrafts first = drafter->propose(tokens, false);
  EXPECT_EQ(first.tokens, (std::vector<Token>{3, 4, 5}));
  drafter->on_row(first, 3);
  EXPECT_EQ(drafter->propose(tokens, true).tokens, (std::vector<Token>{7, 1, 2}));
  drafter->on_row({.count = 2, .tokens = {3, 9}}, 3);
  EXPECT_EQ(drafter->propose(tokens, true).tokens, (std::vector<Token>{5, 6, 7}));
}

// One lane of so many rows, with a draft layer whose every draft is right with some chance.
class TimedLane {
 public:
  using Cost = std::function<float(int32_t depth)>;

  explicit TimedLane(int32_t rows) : rows_(rows) {}

  // The tokens a second over those of plain decoding.
  double gain_over(int steps, double chance, const Cost& cost) {
    double tokens = 0;
    double seconds = 0;
    for (int step = 0; step < steps; ++step) {
      Forecast forecast{rows_};
      for (int32_t row = 0; row < rows_; ++row) drafter_->add_to(forecast, {}, true);
      const int32_t depth = policy_.choose({&forecast, 1}, true);
      policy_.on_plan({.shape_class = ShapeClass::kDecode,
                       .lanes = {{rows_ * (1 + depth)}},
                       .draft_rounds = depth});
      rates_.age();
      const auto drafts = static_cast<uint8_t>(std::min(depth, std::exchange(drafted_, depth)));
      for (int32_t row = 0; row < rows_; ++row) {
        uint8_t accepted = 0;
        while (accepted < drafts && dice_.between(1, 1000) <= 1000 * chance) ++accepted;
        drafter_->on_answer({}, {drafts, accepted}, {});
        tokens += 1 + accepted;
      }
      // One step in fifty is disturbed.
      const float noise = dice_.one_in(50) ? 5 : static_cast<float>(dice_.between(95, 105)) / 100;
      policy_.on_answer(cost(depth) * noise);
      seconds += cost(depth);
    }
    return tokens / seconds / (static_cast<float>(rows_) / cost(0));
  }

 private:
  int32_t rows_;
  Layout layout_{.limits = {.max_drafts = 96}, .speculation = {DraftMethod::kMtp, 3}};
  Dice dice_{1};
  AcceptanceRates rates_;
  std::unique_ptr<Drafter> drafter_ = make_drafter(layout_.speculation, rates_);
  DepthPolicy policy_{layout_};
  int32_t drafted_ = 0;
};

TEST(DepthPolicy, ComesNearTheBestDepthAndNeverLoses) {
  for (const int32_t rows : {1, 16}) {
    for (const double chance : {0.0, 0.3, 0.6, 0.9}) {
      for (const float each : {0.05F, 0.3F, 1.0F}) {
        const auto cost = [&](int32_t depth) { return 1 + each * static_cast<float>(depth); };
        const double best = std::max(
            {1.0, (1 + chance) / cost(1), (1 + chance * (1 + chance * (1 + chance))) / cost(3)});
        const double gain = TimedLane(rows).gain_over(5000, chance, cost);
        EXPECT_GT(gain, std::max(0.98, 0.93 * best)) << rows << " " << chance << " " << each;
      }
    }
  }
}

TEST(DepthPolicy, DraftsAgainWhenAcceptanceOrCostRecovers) {
  const auto cheap = [](int32_t depth) { return 1 + 0.1F * static_cast<float>(depth); };
  const auto dear = [](int32_t depth) { return 1 + 2 * static_cast<float>(depth); };
  TimedLane lane(4);
  EXPECT_LT(lane.gain_over(2000, 0, cheap), 1.01);
  lane.gain_over(5000, 0.9, cheap);
  EXPECT_GT(lane.gain_over(500, 0.9, cheap), 2.4);
  EXPECT_GT(lane.gain_over(2000, 0.9, dear), 0.97);
  lane.gain_over(5000, 0.9, cheap);
  EXPECT_GT(lane.gain_over(500, 0.9, cheap), 2.4);
}

TEST(DepthPolicy, KeepsToTheRoomForDrafts) {
  const auto free = [](int32_t /*depth*/) { return 1.0F; };
  EXPECT_NEAR(TimedLane(32).gain_over(500, 1, free), 4, 0.1);
  EXPECT_NEAR(TimedLane(33).gain_over(500, 1, free), 2, 0.1);
  EXPECT_EQ(TimedLane(97).gain_over(500, 1, free), 1);
}

TEST(Speculation, AnAnswerThatAcceptsMoreThanWasDraftedIsAPeersError) {
  Scheduler scheduler({.stage_layers = {{0, 1}},
                       .limits = {4, 64, 1, 8, 2, 2, 6, 1},
                       .speculation = {DraftMethod::kNgram, 1}},
                      1, 8);
  scheduler.submit({1}, {.prompt = {1, 2}, .max_tokens = 8});
  ASSERT_TRUE(scheduler.plan());
  const auto answer = [&] {
    scheduler.on_result({.epoch = 1, .step = 1, .samples = {{3}}, .accepted = {1}});
  };
  EXPECT_TRUE(fails_with(answer, {"other drafts"}));
}

}  // namespace
}  // namespace lockstep::test
