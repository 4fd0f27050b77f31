// Where a model with window groups reuses a prefix. FakeCell checks every token and every window.
#include "sched/fake_cell.h"

namespace lockstep::test {
namespace {

constexpr int32_t kWidestWindow = 6;

class Checkpoint : public ::testing::Test {
 protected:
  static Layout windowed() {
    return {.stage_layers = {{0, 1}},
            .limits = {.page_size = 8,
                       .max_running = 4,
                       .max_step_tokens = 60,
                       .max_samples = 12,
                       .max_prompt_tokens = 50},
            .cache = {.reuse_prefixes = true, .poison = true}};
  }

  void start(Layout layout, int windows = 32) {
    layout.limits.windows = with_run_pages({{4, kWidestWindow}, {2, 3}}, layout);
    cell_.emplace(std::move(layout), dice_, coverage_, 2000, windows);
  }

  // The first `shared` tokens are those of every such prompt.
  static std::vector<Token> prompt(int length, int shared = INT32_MAX, Token rest = 0) {
    std::vector<Token> tokens(length, rest);
    for (int i = 0; i < std::min(length, shared); ++i) tokens[i] = 11 + i % 11;
    return tokens;
  }

  void step() {
    cell_->plan();
    cell_->plan();
    most_running_ = std::max(most_running_, load().running);
    cell_->answer();
    cell_->scheduler().audit();
    cell_->take_updates();
  }

  void run_until_idle() {
    for (int steps = 0; !cell_->scheduler().idle(); ++steps) {
      ASSERT_LT(steps, 1000);
      step();
    }
  }

  // Runs one request alone, and returns how many of its tokens were cached.
  int64_t reused_by(std::vector<Token> tokens, int max_tokens = 1) {
    const int64_t before = load().reused_tokens;
    const Request request{.prompt = std::move(tokens), .max_tokens = max_tokens};
    EXPECT_EQ(run_alone(request).finish, Finish::kLength);
    cell_->submit(request);
    run_until_idle();
    return load().reused_tokens - before;
  }

  // A prompt, its output and some more.
  static std::vector<Token> next_turn(std::vector<Token> tokens, int max_tokens) {
    const RequestUpdate reply = run_alone({.prompt = tokens, .max_tokens = max_tokens});
    for (const ScoredToken& scored : reply.tokens) tokens.push_back(scored.token);
    tokens.insert(tokens.end(), {1, 2, 3});
    return tokens;
  }

  LoadStatus load() { return cell_->scheduler().load(); }
  void TearDown() override { cell_->finish(); }

  Dice dice_{1};
  Coverage coverage_;
  std::optional<FakeCell> cell_;
  int64_t most_running_ = 0;
};

TEST_F(Checkpoint, ARepeatedPromptOfAnyLengthComputesOneToken) {
  for (int length = 1; length <= 20; ++length) {
    start(windowed());
    EXPECT_EQ(reused_by(prompt(length), 4), 0);
    EXPECT_EQ(reused_by(prompt(length), 4), length - 1);
  }
}

TEST_F(Checkpoint, TheLoadCountsAWindowForEachRequestAndThePagesOfCheckpoints) {
  int64_t window = 0;  // Its tokens in both groups.
  for (const WindowGroup& group : with_run_pages({{4, kWidestWindow}, {2, 3}}, windowed())) {
    window += group.run_pages * group.page_size;
  }
  start(windowed(), 32);
  EXPECT_EQ(load().window_tokens, 32 * window);
  EXPECT_EQ(load().window_used_tokens + load().window_idle_tokens, 0);

  // Its checkpoints at 16 and 17 keep positions 11 to 15 and 12 to 16 in pages of 4, and 14 to 15
  // and 15 to 16 in pages of 2. Pages that both need are shared.
  reused_by(prompt(17));
  EXPECT_EQ(load().window_used_tokens, 0);
  EXPECT_EQ(load().window_idle_tokens, 3 * 4 + 2 * 2);

  for (const Token token : {1, 2}) cell_->submit(Request{.prompt = {token}, .max_tokens = 20});
  step();
  EXPECT_EQ(load().window_used_tokens, 2 * window);
  EXPECT_EQ(load().window_idle_tokens, 3 * 4 + 2 * 2);
  run_until_idle();
}

TEST_F(Checkpoint, TheNextTurnContinuesAfterTheOutputOrElseAfterThePrompt) {
  start(windowed());
  reused_by(prompt(21), 10);
  EXPECT_EQ(reused_by(next_turn(prompt(21), 10)), 21 + 10 - 1);
  // Chat templates drop the reasoning, and end the old prompt with another token.
  EXPECT_EQ(reused_by(prompt(30, 20)), 20);
}

TEST_F(Checkpoint, ADraftLayerAllowsForThatOtherToken) {
  Layout layout = windowed();
  layout.speculation = {.method = DraftMethod::kMtp, .depth = 2};
  layout.limits.max_drafts = 4;
  start(layout);
  reused_by(prompt(21), 10);
  EXPECT_EQ(reused_by(prompt(30, 20)), 19);
}

TEST_F(Checkpoint, DeterministicModeKeepsNoOutput) {
  Layout layout = windowed();
  layout.numerics = Numerics::kDeterministic;
  start(layout);
  reused_by(prompt(21), 10);
  EXPECT_EQ(reused_by(next_turn(prompt(21), 10)), 20);
}

TEST_F(Checkpoint, TheSecondRequestWithASystemPromptLeavesOneForTheThird) {
  start(windowed());
  EXPECT_EQ(reused_by(prompt(40, 27, 1)), 0);
  EXPECT_EQ(reused_by(prompt(41, 27, 2)), 0);
  EXPECT_EQ(reused_by(prompt(42, 27, 3)), 27);
  // Less than a window more is not worth another.
  constexpr int kLonger = 27 + kWidestWindow - 1;
  for (const Token other : {4, 5, 6}) {
    std::vector<Token> tokens = prompt(45, 27, 1);
    std::fill(tokens.begin() + kLonger, tokens.end(), other);
    EXPECT_EQ(reused_by(tokens), 27);
  }
}

TEST_F(Checkpoint, ALongPromptLeavesSomeAtTheEndsOfChunks) {
  start(windowed());
  reused_by(prompt(470));
  // Chunks have 50 tokens, and 32 windows 192.
  EXPECT_EQ(reused_by(prompt(470, 460)), 400);
  EXPECT_EQ(reused_by(prompt(470, 399)), 200);
  EXPECT_EQ(reused_by(prompt(470, 199)), 0);
}

TEST_F(Checkpoint, OneThatWasEvictedIsLostUnlessThereIsAHostTier) {
  for (const int ratio : {0, 8}) {
    Layout layout = windowed();
    layout.cache.host_ratio = ratio;
    start(layout, 3);
    reused_by(prompt(21));
    for (const Token other : {1, 2, 3, 4, 5}) reused_by(prompt(14, 0, other));
    EXPECT_EQ(reused_by(prompt(21)), ratio > 0 ? 20 : 0);
    EXPECT_EQ(coverage_["window loads"] > 0, ratio > 0);
    // It is back on the device.
    coverage_.clear();
    EXPECT_EQ(reused_by(prompt(21)), 20);
    EXPECT_EQ(coverage_["window loads"], 0);
  }
}

TEST_F(Checkpoint, AFlushForgetsThemAll) {
  start(windowed());
  reused_by(prompt(5));
  cell_->scheduler().flush_cache();
  reused_by(prompt(7));
  EXPECT_EQ(reused_by(prompt(5)), 0);
}

TEST_F(Checkpoint, FewerWindowsAdmitFewerRequestsAndRetractNone) {
  for (const int windows : {2, 3, 4, 5}) {
    start(windowed(), windows);
    most_running_ = 0;
    for (const Token token : {1, 2, 3, 4, 5}) {
      cell_->submit({.prompt = prompt(9, 0, token), .max_tokens = 30});
    }
    run_until_idle();
    EXPECT_EQ(most_running_, windows - 1);
    EXPECT_EQ(most_running_, most_running(cell_->layout().limits, {1, windows}));
    EXPECT_EQ(load().retractions, 0);
  }
}

}  // namespace
}  // namespace lockstep::test
