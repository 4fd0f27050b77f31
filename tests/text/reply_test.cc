// Characters, stop strings and reasoning in a reply.
#include "base/random.h"
#include "text/reply_support.h"
#include "text/support.h"
#include "text/text_model.h"

namespace lockstep::test {
namespace {

TEST(Characters, AreNeverSplit) {
  EXPECT_EQ(under_every_split("aé世🙂z", {}).reply, Reply{"aé世🙂z"});
  EXPECT_EQ(run({"a\xF0\x9F", "\x99", "\x82!"}, {}).content_so_far, (Pieces{"a", "a", "a🙂!"}));
}

// The expected texts are those of Python's bytes.decode(errors="replace").
TEST(Characters, BrokenOnesAreReplaced) {
  EXPECT_EQ(under_every_split("\xFF\xE4\xB8z\x80\xED\xA0\x80", {}).reply, Reply{"��z����"});
  EXPECT_EQ(under_every_split("é\xF0\x9F\x99", {}).reply, Reply{"é�"});
}

TEST(Characters, StreamedTextEqualsWholeDecoding) {
  const TextModel model(test::tokenizer_data("deepseek_v3"));
  for (uint64_t seed = 0; seed < 500; ++seed) {
    const bool skip = seed % 2 == 0;
    ReplyDecoder decoder(model.tokenizer(), {.skip_special_tokens = skip});
    std::vector<Token> tokens;
    std::vector<ReplyDelta> deltas;
    for (uint64_t i = 0; i < 40; ++i) {
      tokens.push_back(static_cast<Token>(random_bits(seed, i) % (model.tokenizer().size() + 20)));
      decoder.push(tokens.back(), deltas);
    }
    decoder.finish(deltas);
    ASSERT_EQ(deltas.size(), 1);
    ASSERT_EQ(deltas[0].text, model.tokenizer().decode(tokens, skip));
  }
}

TEST(StopStrings, TheEarliestEndingWins) {
  const Outcome inner = under_every_split("xabcde", {.stop = {"abcde", "cd", ""}});
  EXPECT_EQ(inner.reply, Reply{"xab"});
  EXPECT_EQ(inner.matched_stop, "cd");
  EXPECT_EQ(under_every_split("xabc", {.stop = {"bc", "abc"}}).reply, Reply{"x"});
  EXPECT_EQ(under_every_split("aabaabaacz", {.stop = {"aabaac"}}).reply, Reply{"aab"});
  EXPECT_EQ(under_every_split("世。世界!", {.stop = {"世界"}}).reply, Reply{"世。"});
  EXPECT_EQ(under_every_split("a世界!", {.stop = {"世界"}, .keep_stop = true}).reply,
            Reply{"a世界"});
}

TEST(StopStrings, HoldBackOnlyAPossiblePrefix) {
  const Outcome outcome = run({"one E", "N", "T E", "E"}, {.stop = {"END"}});
  EXPECT_EQ(outcome.content_so_far, (Pieces{"one ", "one ", "one ENT ", "one ENT E"}));
  EXPECT_EQ(outcome.reply, Reply{"one ENT EE"});
  EXPECT_FALSE(outcome.matched_stop);
}

TEST(StopStrings, EndTheReplyAtTheTokenThatCompletesThem) {
  const Outcome outcome = run({"a", "bS", "TOPc", "d", "e", "f"}, {.stop = {"STOP"}});
  EXPECT_EQ(outcome.reply, Reply{"ab"});
  EXPECT_EQ(outcome.tokens_kept, 3);
}

TEST(Reasoning, IsSeparatedFromTheAnswer) {
  using enum ReasoningStart;
  const struct {
    ReasoningStart start;
    std::string text;
    Reply reply;
  } cases[] = {
      {kAtOnce, "é</think>z", {"z", "é"}},
      {kAtOnce, "\n<think>\na\n\n<b\n</think>\n\n c\n", {" c\n", "a\n\n<b"}},
      {kAtOnce, "a <think> b</think>c</think>", {"c</think>", "a <think> b"}},
      {kAtOnce, "cut short </thi", {"", "cut short </thi"}},
      {kAtTag, "<think>\n\n</think>\n\nz", {"z", ""}},
      {kAtTag, "<think>no end", {"", "no end"}},
      {kAtTag, " \nz <think>a</think>", {" \nz <think>a</think>", ""}},
      {kAtTag, "\n<thin", {"\n<thin", ""}},
      {kAtTag, " \n", {" \n", ""}},
      {kNever, "<think>a</think>b", {"<think>a</think>b", ""}},
  };
  for (const auto& [start, text, reply] : cases) {
    EXPECT_EQ(under_every_split(text, {.format = {start}}).reply, reply) << text;
  }
}

TEST(Reasoning, CountsItsTokensWithTheTags) {
  const ReplyOptions options = {.format = {ReasoningStart::kAtTag}};
  EXPECT_EQ(run({"<think>", "a", "b", "</think>", "c"}, options).reasoning_tokens, 4);
  EXPECT_EQ(run({"<think>", "a"}, options).reasoning_tokens, 2);
  EXPECT_EQ(run({"a", "b"}, options).reasoning_tokens, 0);
}

TEST(Reasoning, IsNotCutByStopStrings) {
  const std::string text = "<think>\na!\nb\n</think>\n\nyes\nno!";
  for (const auto& [output, reply] :
       {std::pair{ReasoningOutput::kSeparate, Reply{"yes", "a!\nb"}},
        {ReasoningOutput::kInContent, Reply{"<think>\na!\nb\n</think>\n\nyes"}},
        {ReasoningOutput::kOmitted, Reply{"yes"}}}) {
    const Outcome outcome = under_every_split(text, {.stop = {"!", "\n", "think"},
                                                     .format = {ReasoningStart::kAtTag},
                                                     .reasoning_output = output});
    EXPECT_EQ(outcome.reply, reply);
    EXPECT_EQ(outcome.matched_stop, "\n");
  }
  const ReplyOptions options = {.stop = {"<"}, .format = {ReasoningStart::kAtTag}};
  EXPECT_EQ(under_every_split(" <thi", options).reply, Reply{" "});
}

}  // namespace
}  // namespace lockstep::test
