#include "text/chat/chat_template.h"

#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "text/chat/builtin_templates.h"
#include "text/chat/conversation.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::chat {
namespace {

// Marks where the final message ends in the rendered text. As in transformers, its trailing space
// shows whether the template trims the message.
constexpr std::string_view kContinuationMark = "LOCKSTEP_CONTINUES_HERE ";

constexpr std::string_view kProbeTools = R"([{"type": "function", "function": {
  "name": "probe_offered", "description": "d",
  "parameters": {"type": "object", "required": ["a"],
                 "properties": {"a": {"type": "string", "description": "d"}}}}}])";
constexpr std::string_view kProbeQuestion = R"([{"role": "user", "content": "q"}])";
constexpr std::string_view kProbeCall = R"([{"role": "user", "content": "q"},
  {"role": "assistant", "tool_calls": [{"id": "123456789",
    "function": {"name": "probe_called", "arguments": {"a": "probe_value"}}}]},
  {"role": "tool", "tool_call_id": "123456789", "name": "f", "content": "r"}])";

// Clients see errors from rendering, and have no use for a path on the server.
jinja::Template compile(const TemplateSource& source) {
  try {
    jinja::Template compiled(source.text, "the chat template");
    if (!contains(source.text, "messages")) fail_input("the chat template never uses 'messages'");
    return compiled;
  } catch (const Error& error) {
    fail_input("{}: {}. Pass another Jinja file with --chat-template", source.origin, error.what());
  }
}

ReasoningParser suggested_reasoning_parser(std::string_view source) {
  if (!contains(source, reply::kThinkEnd) && !contains(source, reply::kThinkBegin)) {
    return ReasoningParser::kNone;
  }
  if (!contains(source, "<｜Assistant｜>")) return ReasoningParser::kQwen3;
  return contains(source, "thinking") ? ReasoningParser::kDeepSeekV3 : ReasoningParser::kDeepSeekR1;
}

ToolCallParser parser_for_markup(std::string_view source) {
  if (contains(source, "｜DSML｜")) return ToolCallParser::kDeepSeekV32;
  if (contains(source, reply::kDeepSeekSeparator)) {
    return contains(source, "```json") ? ToolCallParser::kDeepSeekV3 : ToolCallParser::kDeepSeekV31;
  }
  // Qwen3-Coder and GLM put XML, not JSON, inside the same tags.
  const bool holds_xml = contains(source, "<function=") || contains(source, "<arg_key>");
  return contains(source, reply::kHermesCallBegin) && !holds_xml ? ToolCallParser::kHermes
                                                                 : ToolCallParser::kNone;
}

// Only a parser asked for by name takes an untagged reply for reasoning. V3 is found with R1's
// template too, and its whole answer would be lost.
ReasoningStart usual_reasoning_start(ReasoningParser parser, bool was_requested) {
  if (parser == ReasoningParser::kNone) return ReasoningStart::kNever;
  return parser == ReasoningParser::kDeepSeekR1 && was_requested ? ReasoningStart::kAtOnce
                                                                 : ReasoningStart::kAtTag;
}

// `usual` holds unless the prompt ends in a tag. `continued` is the text of the final message, if
// the reply continues it.
ReasoningStart reasoning_start(ReasoningStart usual, std::string_view prompt,
                               std::string_view continued) {
  if (usual == ReasoningStart::kNever) return usual;
  prompt = trim_end(prompt);
  continued = trim(continued);
  if (prompt.ends_with(continued)) {
    prompt = trim_end(prompt.substr(0, prompt.size() - continued.size()));
  }
  if (contains(continued, reply::kThinkEnd) || prompt.ends_with(reply::kThinkEnd)) {
    return ReasoningStart::kNever;
  }
  if (continued.starts_with(reply::kThinkBegin) || prompt.ends_with(reply::kThinkBegin)) {
    return ReasoningStart::kAtOnce;
  }
  return continued.empty() ? usual : ReasoningStart::kNever;
}

void fold_tool_messages_into_text(Json& messages) {
  static const jinja::Template kMessage(hermes_message_template(), "the tool-call template");
  for (Json& message : messages) {
    if (message["role"] != "tool" && !message.contains("tool_calls")) continue;
    message["content"] = kMessage.render({{"message", message}});
    message.erase("tool_calls");
    if (message["role"] == "tool") message["role"] = "user";
  }
}

void cut_at_continuation_mark(std::string& prompt) {
  const size_t mark = prompt.rfind(trim(kContinuationMark));
  if (mark == std::string::npos) {
    fail_input("continue_final_message is set, but the chat template drops the final message");
  }
  const bool trims = !std::string_view(prompt).substr(mark).starts_with(kContinuationMark);
  prompt.resize(mark);
  if (trims) prompt.resize(trim_end(prompt).size());
}

const Json& or_null(const Json* field) {
  static const Json kNull;
  return field == nullptr ? kNull : *field;
}

}  // namespace

ChatTemplate::ChatTemplate(const TemplateSource& source, const Json& special_tokens,
                           std::optional<ReasoningParser> reasoning,
                           std::optional<ToolCallParser> tool_calls)
    : source_(source.text),
      special_tokens_(std::make_shared<Json>(special_tokens)),
      template_(compile(source)),
      abilities_(probe()),
      reasoning_parser_(reasoning.value_or(suggested_reasoning_parser(source_))),
      usual_reasoning_start_(usual_reasoning_start(reasoning_parser_, reasoning.has_value())),
      tool_call_parser_(choose_tool_call_parser(tool_calls)),
      tool_section_(tool_section_template(tool_call_parser_), "the tool template") {}

ChatTemplate::Abilities ChatTemplate::probe() const {
  const Json tools = parse_json(kProbeTools, "the probe");
  const auto rendered = [&](std::string_view messages, bool objects) -> std::string {
    try {
      return render_turns(normalize_messages(parse_json(messages, "the probe"), source_, objects),
                          tools, Json::object(), true);
    } catch (const Error&) {
      return "";  // Rejecting the sample is an answer too.
    }
  };
  const std::string with_objects = rendered(kProbeCall, true);
  // A template that prints the arguments as they come would show Python's quotes.
  const bool takes_objects =
      contains(with_objects, "probe_value") && !contains(with_objects, "{'a': ");
  return {.shows_tools = contains(rendered(kProbeQuestion, false), "probe_offered"),
          .shows_calls = takes_objects || contains(rendered(kProbeCall, false), "probe_called"),
          .takes_object_arguments = takes_objects};
}

ToolCallParser ChatTemplate::choose_tool_call_parser(
    std::optional<ToolCallParser> requested) const {
  const ToolCallParser native = parser_for_markup(source_);
  if (!requested) {
    const bool knows_tools = abilities_.shows_tools || abilities_.shows_calls;
    return native == ToolCallParser::kNone && !knows_tools ? ToolCallParser::kHermes : native;
  }
  if (*requested != native && *requested != ToolCallParser::kNone &&
      native != ToolCallParser::kNone) {
    log::warning("--tool-call-parser is {}, but the chat template writes calls for {}",
                 name_of(*requested), name_of(native));
  }
  return *requested;
}

std::string ChatTemplate::render_turns(Json messages, const Json& tools, const Json& kwargs,
                                       bool add_generation_prompt) const {
  Json variables = kwargs;
  for (const auto& [name, text] : special_tokens_->items()) variables.emplace(name, Json(text));
  variables.emplace("documents", nullptr);
  variables["messages"] = std::move(messages);
  variables["tools"] = tools;
  variables["add_generation_prompt"] = add_generation_prompt;
  return template_.render(variables);
}

void ChatTemplate::add_tool_section(Json& messages, const Json& tools) const {
  size_t leading = 0;
  while (leading < messages.size() && messages[leading]["role"] == "system") ++leading;
  if (leading == 0) {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
    leading = 1;
  }
  auto& content = messages[leading - 1]["content"].get_ref<std::string&>();
  if (!content.empty()) content += "\n\n";
  content += tool_section_.render({{"tools", tools}});
}

ChatPrompt ChatTemplate::render(const ChatRequest& request) const {
  const bool folds = !abilities_.shows_calls && tool_call_parser_ == ToolCallParser::kHermes;
  Json messages = normalize_messages(or_null(request.messages), source_,
                                     folds || abilities_.takes_object_arguments);
  const Json tools = normalize_tools(or_null(request.tools));
  const Json kwargs = normalize_template_kwargs(or_null(request.template_kwargs));

  // DeepSeek-V3.2 also takes tools on a message.
  bool offers_tools = !tools.is_null();
  for (const Json& message : messages) offers_tools = offers_tools || message.contains("tools");
  if (folds) fold_tool_messages_into_text(messages);
  if (!tools.is_null() && !abilities_.shows_tools) add_tool_section(messages, tools);

  std::string continued;
  if (request.continue_final_message) {
    continued = messages.back()["content"].get<std::string>();
    messages.back()["content"] = continued + std::string(kContinuationMark);
  }
  ChatPrompt prompt = {
      render_turns(std::move(messages), tools, kwargs,
                   request.add_generation_prompt && !request.continue_final_message)};
  if (request.continue_final_message) cut_at_continuation_mark(prompt.text);
  prompt.reply_format = {reasoning_start(usual_reasoning_start_, prompt.text, continued),
                         offers_tools ? tool_call_parser_ : ToolCallParser::kNone};
  return prompt;
}

}  // namespace lockstep::chat
