// What GLM's and Kimi's prompts need beyond rendering a template.
#include <gtest/gtest.h>

#include "base/json.h"
#include "support/errors.h"
#include "text/chat/chat_template.h"
#include "text/reply/tool_signatures.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Outlines of the two, with their markup.
constexpr const char* kKimiOutline =
    "{% if tools %}{{ tools_ts_str or 'JSON ' ~ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_middle|>{{ m.tool_call_id }}{{ m.content }}"
    "{% for call in m.tool_calls %}<|tool_calls_section_begin|>{{ call.id }}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}<think>";
constexpr const char* kGlmOutline =
    "[gMASK]{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{% for k, v in call.function.arguments.items() %}<arg_key>{{ k }}</arg_key>{{ v }}"
    "{% endfor %}{% endfor %}{% endfor %}{{ '</think>' if enable_thinking is false else '<think>' "
    "}}";

constexpr const char* kTwoRounds = R"([
  {"role": "user", "content": "Hi"},
  {"role": "assistant", "tool_calls": [
    {"id": "functions.f:7", "function": {"name": "f", "arguments": "{\"to\": \"Oslo\"}"}}]},
  {"role": "tool", "tool_call_id": "functions.f:7", "content": "=1"},
  {"role": "assistant", "tool_calls": [{"id": "toolu_1", "function": {"name": "g"}}]},
  {"role": "tool", "tool_call_id": "toolu_1", "content": "=2"}])";
constexpr const char* kOneTool = R"([{"function": {"name": "f",
  "parameters": {"properties": {"to": {"type": "string"}}}}}])";

chat::ChatTemplate outline(const char* source, std::optional<ToolCallParser> parser = {}) {
  return {{source, "the outline"}, Json::object(), std::nullopt, parser};
}

ChatPrompt prompt_of(const chat::ChatTemplate& chat, const char* messages, const Json& tools) {
  const Json parsed = parse_json(messages, "the messages");
  return chat.render({.messages = &parsed, .tools = &tools});
}

TEST(KimiPrompts, DeclareToolsAsMoonshotsCodeDoesOrElseAsSortedJson) {
  const chat::ChatTemplate kimi = outline(kKimiOutline);
  for (const Json& expected : read_json_file("tests/text/data/kimi_tools.json")) {
    const std::string text = prompt_of(kimi, kTwoRounds, expected["tools"]).text;
    EXPECT_EQ(text.substr(0, text.find("<|im_middle|>")), expected["text"].get<std::string>());
  }
}

TEST(KimiPrompts, GiveEveryCallAnIdThatNamesItsFunction) {
  const chat::ChatTemplate kimi = outline(kKimiOutline);
  EXPECT_EQ(kimi.reasoning_parser(), ReasoningParser::kKimi);
  const std::string text = prompt_of(kimi, kTwoRounds, Json()).text;
  for (const char* part :
       {">functions.f:7{", ">functions.f:7=1", ">functions.g:1{", ">functions.g:1=2"}) {
    EXPECT_TRUE(contains(text, part)) << part << " in " << text;
  }
}

TEST(KimiPrompts, RefuseAnImage) {
  constexpr const char* kPicture =
      R"([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])";
  EXPECT_TRUE(test::fails_with([] { prompt_of(outline(kKimiOutline), kPicture, Json()); },
                               {"image_url", "only text"}));
}

TEST(GlmPrompts, TellTheParserWhatTheToolsTake) {
  const chat::ChatTemplate glm = outline(kGlmOutline);
  EXPECT_EQ(glm.reasoning_parser(), ReasoningParser::kGlm);
  const ChatPrompt prompt = prompt_of(glm, kTwoRounds, parse_json(kOneTool, "the tools"));
  EXPECT_TRUE(contains(prompt.text, "<tool_call>f<arg_key>to</arg_key>Oslo")) << prompt.text;
  const ReplyFormat& format = prompt.reply_format;
  EXPECT_EQ(format.tool_calls, ToolCallParser::kGlm);
  EXPECT_EQ(format.reasoning, ReasoningStart::kAtOnce);
  EXPECT_TRUE(format.calls_end_reasoning);
  EXPECT_EQ(format.tools->types_of("f", "to"), 1U << reply::ToolSignatures::kString);
}

TEST(GlmAndKimiMarkup, IsWrittenForATemplateThatKnowsNoTools) {
  for (const auto& [parser, call] :
       {std::pair(ToolCallParser::kGlm,
                  "<tool_call>f<arg_key>to</arg_key><arg_value>Oslo</arg_value></tool_call>"),
        std::pair(ToolCallParser::kKimi,
                  R"(functions.f:7<|tool_call_argument_begin|>{"to": "Oslo"}<|tool_call_end|>)")}) {
    const chat::ChatTemplate plain =
        outline("{% for m in messages %}{{ m.content }}{% endfor %}", parser);
    const std::string text = prompt_of(plain, kTwoRounds, parse_json(kOneTool, "the tools")).text;
    EXPECT_TRUE(contains(text, call) && contains(text, "You can call these functions")) << text;
  }
}

}  // namespace
}  // namespace lockstep
