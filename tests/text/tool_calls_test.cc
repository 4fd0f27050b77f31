// Tool calls in a reply, in every format, whole and damaged.
#include "support/errors.h"
#include "text/reply/tool_signatures.h"
#include "text/reply_support.h"
#include "text/support.h"
#include "text/text_model.h"

namespace lockstep::test {
namespace {

using enum ToolCallParser;

constexpr const char* kNested = R"({"q": "é}\"\n", "n": -1.5e3, "o": {"l": [1, {}]}})";

std::string deepseek_call(std::string_view inside) {
  return fmt::format("<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>", inside);
}

std::string deepseek_block(std::string_view calls) {
  return fmt::format("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls);
}

std::string parameter(std::string_view name, bool is_string, std::string_view value) {
  return fmt::format("<｜DSML｜parameter name=\"{}\" string=\"{}\">{}</｜DSML｜parameter>\n", name,
                     is_string, value);
}

std::string invoke_of(std::string_view name, std::string_view body) {
  return fmt::format("<｜DSML｜invoke name=\"{}\">\n{}</｜DSML｜invoke>\n", name, body);
}

std::string glm_argument(std::string_view key, std::string_view value) {
  return fmt::format("<arg_key>{}</arg_key><arg_value>{}</arg_value>", key, value);
}

std::string kimi_call(std::string_view header, std::string_view arguments) {
  return fmt::format("<|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>", header,
                     arguments);
}

// The calls f(kNested) and g(), as each model writes them.
std::string two_calls(ToolCallParser parser) {
  const std::string nested = kNested;
  if (parser == kDeepSeekV3) {
    return deepseek_block(deepseek_call("function<｜tool▁sep｜>f\n```json\n" + nested + "\n```") +
                          "\n" + deepseek_call("function<｜tool▁sep｜>g\n```json\n{}\n```"));
  }
  if (parser == kDeepSeekV31) {
    return deepseek_block(deepseek_call("f<｜tool▁sep｜>" + nested) +
                          deepseek_call("g<｜tool▁sep｜>{}"));
  }
  if (parser == kDeepSeekV32 || parser == kDeepSeekV4) {
    const std::string tag =
        parser == kDeepSeekV4 ? "｜DSML｜tool_calls>" : "｜DSML｜function_calls>";
    return "\n\n<" + tag + "\n" +
           invoke_of("f", parameter("q", true, "é}\"\n") + parameter("n", false, "-1.5e3") +
                              parameter("o", false, R"({"l": [1, {}]})")) +
           invoke_of("g", "\n") + "</" + tag;
  }
  if (parser == kGlm) {
    return "<tool_call>f" + glm_argument("q", "é}\"\n") + glm_argument("n", "-1.5e3") + "\n" +
           glm_argument("o", R"({"l": [1, {}]})") + "</tool_call><tool_call>g\n</tool_call>";
  }
  if (parser == kKimi) {
    return "<|tool_calls_section_begin|>" + kimi_call("functions.f:4", nested) +
           kimi_call("g:5", "{}") + "<|tool_calls_section_end|>";
  }
  if (parser == kGranite) {
    return R"(<|tool_call|>[{"name": "f", "arguments": )" + nested +
           R"(}, {"name": "g", "arguments": {}}])";
  }
  return "\n<tool_call>\n{\"name\": \"f\", \"arguments\": " + nested +
         "}\n</tool_call>\n<tool_call>\n{\"name\": \"g\", \"arguments\": {}}\n</tool_call>";
}

class ToolCalls : public testing::TestWithParam<ToolCallParser> {
 protected:
  const ReplyOptions options_ = {.format = {ReasoningStart::kAtTag, GetParam()}};
  const std::vector<ToolCall> calls_ = {{"f", kNested, GetParam() == kKimi ? "functions.f:4" : ""},
                                        {"g", "{}", GetParam() == kKimi ? "g:5" : ""}};
};

TEST_P(ToolCalls, FollowContent) {
  const Outcome outcome = under_every_split("I <look>." + two_calls(GetParam()), options_);
  EXPECT_EQ(outcome.reply, (Reply{"I <look>.", "", calls_}));
  EXPECT_TRUE(outcome.made_tool_calls);
}

TEST_P(ToolCalls, FollowReasoningAtOnce) {
  EXPECT_EQ(under_every_split("<think>a</think>" + two_calls(GetParam()), options_).reply,
            (Reply{"", "a", calls_}));
}

TEST_P(ToolCalls, LeaveAPlainAnswerAlone) {
  const Outcome outcome = under_every_split(" 1 < 2\n\n<b> </", options_);
  EXPECT_EQ(outcome.reply, Reply{" 1 < 2\n\n<b> </"});
  EXPECT_FALSE(outcome.made_tool_calls);
}

TEST_P(ToolCalls, AreNeverCompleteWhenCutShort) {
  const std::string text = two_calls(GetParam());
  for (size_t size = 1; size < text.size(); ++size) {
    const Outcome outcome = run({text.substr(0, size)}, options_);
    const std::vector<ToolCall>& calls = outcome.reply.tool_calls;
    for (size_t i = 0; i < calls.size(); ++i) {
      EXPECT_EQ(calls[i].name, calls_[i].name);
      EXPECT_TRUE(calls[i] == calls_[i] || !outcome.made_tool_calls) << text.substr(0, size);
    }
    if (calls.empty()) {
      EXPECT_EQ(outcome.reply.content, repair_utf8(text.substr(0, size)));
    }
  }
}

// Those of two_calls(), and the tags of reasoning.
std::vector<std::string> markers_of(ToolCallParser parser) {
  std::set<std::string> markers = {"<think>", "</think>"};
  const std::string text = two_calls(parser);
  for (size_t at = text.find('<'); at != std::string::npos; at = text.find('<', at + 1)) {
    const size_t end = text.find_first_of("> ", at);
    markers.insert(text.substr(at, end - at + (text[end] == '>' ? 1 : 0)));
  }
  return {markers.begin(), markers.end()};
}

TEST_P(ToolCalls, LeaveAStrayMarkerAndTheTextAfterIt) {
  for (const std::string& marker : markers_of(GetParam())) {
    const std::string prose = "Write " + marker + " like this.";
    const Outcome outcome = run({prose + two_calls(GetParam())}, options_);
    EXPECT_EQ(outcome.reply, (Reply{prose, "", calls_}));
    EXPECT_TRUE(outcome.made_tool_calls) << marker;
    EXPECT_EQ(run({prose}, options_).reply, Reply{prose});
  }
}

constexpr std::array kWords = {"Ж1", "Ж2", "Ж3", "Ж4", "Ж5", "Ж6"};

// two_calls() with markers added, spans removed or repeated, and perhaps its end cut off. Then each
// of kWords is put in anywhere.
std::string damaged_calls(ToolCallParser parser, uint64_t seed) {
  const std::vector<std::string> markers = markers_of(parser);
  std::string text = two_calls(parser);
  uint64_t draws = 0;
  const auto below = [&](size_t limit) { return random_bits(seed, draws++) % limit; };
  // Half of the places are at a marker, and none is inside a character or a word.
  const auto place = [&] {
    size_t at = below(text.size() + 1);
    if (below(2) == 0) at = std::min(text.find('<', at), text.size());
    while (is_continuation_byte(text[at]) || text.substr(0, at).ends_with("Ж")) --at;
    return at;
  };
  for (size_t edits = below(4); edits > 0; --edits) {
    const auto [begin, end] = std::minmax({place(), place()});
    const size_t kind = below(6);
    if (kind == 0) text.erase(begin, end - begin);
    if (kind == 1) text.insert(place(), text.substr(begin, end - begin));
    if (kind == 2) text.resize(end);
    if (kind > 2) text.insert(end, markers[below(markers.size())]);
  }
  for (const char* word : kWords) text.insert(place(), word);
  return text;
}

Pieces cut_at_random(const std::string& text, uint64_t seed, size_t longest) {
  Pieces pieces;
  for (size_t at = 0; at < text.size(); at += pieces.back().size()) {
    pieces.push_back(text.substr(at, 1 + random_bits(seed, at) % longest));
  }
  return pieces;
}

TEST_P(ToolCalls, LoseNoTextOfADamagedReplyHoweverItIsCut) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    const std::string text = damaged_calls(GetParam(), seed);
    SCOPED_TRACE(text);
    const auto start = static_cast<ReasoningStart>(seed % 3);
    const ReplyOptions options = {
        .format = {start, GetParam(), nullptr, /*calls_end_reasoning=*/true}};
    const std::array ways = {cut_at_random(text, seed, 1), cut_at_random(text, seed, 40)};
    std::set<std::string> vocabulary = {text};
    for (const Pieces& pieces : ways) vocabulary.insert(pieces.begin(), pieces.end());
    const Script script(vocabulary);
    const Outcome whole = script.run({text}, options);
    for (const Pieces& pieces : ways) {
      const Outcome streamed = script.run(pieces, options);
      ASSERT_EQ(streamed.reply, whole.reply);
      ASSERT_EQ(streamed.made_tool_calls, whole.made_tool_calls);
    }
    const std::string all = testing::PrintToString(whole.reply);
    for (const char* word : kWords) ASSERT_TRUE(contains(all, word)) << word << " in " << all;
    if (start == ReasoningStart::kNever && whole.reply.tool_calls.empty()) {
      ASSERT_EQ(whole.reply.content, text);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Reply, ToolCalls,
                         testing::Values(kDeepSeekV3, kDeepSeekV31, kDeepSeekV32, kHermes, kGranite,
                                         kGlm, kKimi, kDeepSeekV4),
                         [](const auto& test) { return std::string(name_of(test.param)); });

ReplyOptions with_signatures(ToolCallParser parser) {
  const Json tools = parse_json(R"([
    {"function": {"name": "f", "parameters": {"$defs": {"Code": {"enum": ["7", "x"]}}, "properties": {
      "text": {"type": "string"}, "count": {"type": "integer"}, "code": {"$ref": "#/$defs/Code"},
      "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "loop": {"$ref": "#"}}}}},
    {"function": {"name": "g", "parameters": {"properties": {"text": {}, "other": {}}}}}])",
                                "the tools");
  return {.format = {ReasoningStart::kAtOnce, parser,
                     std::make_shared<reply::ToolSignatures>(tools), /*calls_end_reasoning=*/true}};
}

TEST(GlmCalls, TakeTheTypesOfTheirValuesFromTheSchema) {
  for (const auto& [key, value, json] : std::initializer_list<std::array<const char*, 3>>{
           {"text", "7", R"("7")"},
           {"text", R"( "a" </tool_call> )", R"(" \"a\" </tool_call> ")"},
           {"count", " 7", "7"},
           {"count", "seven", R"("seven")"},
           {"code", "7", R"("7")"},
           {"maybe", "7", R"("7")"},
           {"maybe", "null", "null"},
           {"loop", "[7]", "[7]"},
           {"unknown", "true", "true"}}) {
    const Outcome outcome = under_every_split(
        "Hm.\n<tool_call>f" + glm_argument(key, value) + "</tool_call>", with_signatures(kGlm));
    EXPECT_EQ(outcome.reply,
              (Reply{"", "Hm.", {{"f", fmt::format(R"({{"{}": {}}})", key, json)}}}));
    EXPECT_TRUE(outcome.made_tool_calls);
  }
  EXPECT_FALSE(run({"<tool_call>f<arg_value>1</arg_value></tool_call>"}, with_signatures(kGlm))
                   .made_tool_calls);
}

TEST(KimiCalls, WithOnlyAnIndexGoToTheFunctionThatTakesTheirArguments) {
  const auto outcome = [](const char* arguments) {
    return under_every_split("Hm.<|tool_calls_section_begin|>" + kimi_call("3", arguments),
                             with_signatures(kKimi));
  };
  EXPECT_EQ(outcome(R"({"other": 1})").reply, (Reply{"", "Hm.", {{"g", R"({"other": 1})", "3"}}}));
  EXPECT_FALSE(outcome(R"({"text": "a"})").made_tool_calls);
}

TEST(IrregularToolCalls, AreReadAsFarAsTheyMakeSense) {
  const struct {
    ToolCallParser parser;
    std::string text;
    Reply reply;
    bool complete;
  } cases[] = {
      {kDeepSeekV31,
       deepseek_call("f<｜tool▁sep｜>") + " Done.",
       {"Done.", "", {{"f", "{}"}}},
       true},
      {kDeepSeekV31, deepseek_call("f<｜tool▁sep｜>oops"), {"oops", "", {{"f", ""}}}, false},
      {kDeepSeekV31,
       deepseek_call("f<｜tool▁sep｜>{\"a") + deepseek_call("g<｜tool▁sep｜>{}"),
       {"", "", {{"f", "{\"a"}, {"g", "{}"}}},
       false},
      {kDeepSeekV3, deepseek_call("function<｜tool▁sep｜>f\n{}"), {"", "", {{"f", "{}"}}}, true},
      {kDeepSeekV32,
       invoke_of("f", parameter("a", false, "Oslo")),
       {"", "", {{"f", R"({"a": "Oslo"})"}}},
       true},
      {kDeepSeekV32,
       "<｜DSML｜function_calls>\n" + invoke_of("f", kNested) + "<｜DSML｜invoke name=\"g\"/>",
       {"", "", {{"f", kNested}, {"g", "{}"}}},
       true},
      {kDeepSeekV32,
       invoke_of("f", "<｜DSML｜parameter name=\"a\" string=\"true\">x") + invoke_of("g", ""),
       {"", "", {{"f", R"({"a": "x)"}, {"g", "{}"}}},
       false},
      {kHermes,
       R"(<tool_call>{"arguments": {"name": "</tool_call>"}, "name": "f"})",
       {"", "", {{"f", R"({"name": "</tool_call>"})"}}},
       true},
      {kHermes,
       R"(<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}<tool_call>{"name": "g"})",
       {"", "", {{"f", R"({"a": 1})"}, {"g", "{}"}}},
       true},
      {kHermes, "Use <tool_call> and </tool_call>.", {"Use <tool_call> and </tool_call>."}, false},
      {kHermes,
       R"(<tool_call>{"a": 1}</tool_call>)",
       {R"(<tool_call>{"a": 1}</tool_call>)"},
       false},
      {kHermes, R"(<tool_call>{"name": "f"} Done.)", {"Done.", "", {{"f", "{}"}}}, true},
      {kHermes,
       R"(<tool_call>{"name": "f", "args": {"a": 1}}</tool_call>)",
       {R"("args": {"a": 1})", "", {{"f", ""}}},
       false},
      {kDeepSeekV4,
       "So " + parameter("a", true, "x") + "and" +
           invoke_of("f", "Hm." + parameter("a", true, "x")),
       {"So " + parameter("a", true, "x") + "and\nHm.", "", {{"f", R"({"a": "x"})"}}},
       true},
      {kDeepSeekV4,
       R"(<｜DSML｜invoke name="f"><｜DSML｜parameter name="a" string="false">[1, </｜DSML｜par)",
       {"", "", {{"f", R"({"a": [1, )"}}},
       false},
      {kGlm,
       "Put <tool_call> and a name </tool_call>.",
       {"Put <tool_call> and a name </tool_call>."},
       false},
      {kKimi, kimi_call("3", "{}"), {kimi_call("3", "{}")}, false},
      {kGranite,
       R"(<tool_call>[{"arguments": {"city": "Boston"}, "name": "get_weather"}])",
       {"", "", {{"get_weather", R"({"city": "Boston"})"}}},
       true},
      {kGranite,
       "<|tool_call|><tool_call> [\n {\"name\": \"f\"} ,\n{\"name\": \"g\"}\n] Done.",
       {"Done.", "", {{"f", "{}"}, {"g", "{}"}}},
       true},
      {kGranite, "Say <tool_call> [1].", {"Say <tool_call> [1]."}, false},
      {kGranite, R"([{"name": "Al"}])", {R"([{"name": "Al"}])"}, false},
  };
  for (const auto& [parser, text, reply, complete] : cases) {
    const Outcome outcome = under_every_split(text, {.format = {.tool_calls = parser}});
    EXPECT_EQ(outcome.reply, reply) << text;
    EXPECT_EQ(outcome.made_tool_calls, complete) << text;
  }
}

TEST(SpecialTokens, ReachTheParserOnlyIfTheyAreItsMarkup) {
  const TextModel model(test::tokenizer_data("deepseek_v3"));
  ASSERT_TRUE(model.tokenizer().is_special(*model.tokenizer().find("｜DSML｜")));
  ReplyDecoder decoder(model.tokenizer(), {.format = {.tool_calls = kDeepSeekV32}});
  std::vector<ReplyDelta> deltas;
  for (const Token token : model.tokenizer().encode("a<|im_end|>" + invoke_of("f", ""), false)) {
    decoder.push(token, deltas);
  }
  decoder.finish(deltas);
  Reply reply;
  for (const ReplyDelta& delta : deltas) reply.append(delta);
  EXPECT_EQ(reply, (Reply{"a", "", {{"f", "{}"}}}));
}

TEST(DeepSeekV4Calls, EndReasoningThatHasNoClosingTag) {
  const ReplyOptions options{.format = {.reasoning = ReasoningStart::kAtOnce,
                                        .tool_calls = kDeepSeekV4,
                                        .calls_end_reasoning = true}};
  EXPECT_EQ(under_every_split("Hm." + two_calls(kDeepSeekV4), options).reply,
            (Reply{"", "Hm.", {{"f", kNested}, {"g", "{}"}}}));
}

TEST(ParserNames, AreThoseOfSglangAndVllm) {
  EXPECT_EQ(name_of(tool_call_parser_named("deepseek_v4")), "deepseekv4");
  EXPECT_EQ(name_of(reasoning_parser_named("deepseek_v4")), "deepseek-v4");
  EXPECT_EQ(tool_call_parser_named("deepseek_v31"), tool_call_parser_named("deepseekv31"));
  EXPECT_EQ(tool_call_parser_named("hermes"), tool_call_parser_named("qwen25"));
  EXPECT_EQ(name_of(reasoning_parser_named("deepseek_r1")), "deepseek-r1");
  EXPECT_TRUE(test::fails_with([] { tool_call_parser_named("x"); }, {"'x'", "deepseekv32"}));
}

}  // namespace
}  // namespace lockstep::test
