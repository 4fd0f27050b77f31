#include "text/chat/chat_template.h"

#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "text/chat/builtin_templates.h"
#include "text/chat/conversation.h"
#include "text/chat/kimi_tools.h"
#include "text/json_member.h"
#include "text/reply/markup.h"
#include "text/reply/tool_signatures.h"
#include "text/utf8.h"

namespace lockstep::chat {
namespace {

// Marks where the final message ends in the rendered text. As in transformers, its trailing space
// shows whether the template trims the message.
constexpr std::string_view kContinuationMark = "LOCKSTEP_CONTINUES_HERE ";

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
  if (contains(source, "[gMASK]")) return ReasoningParser::kGlm;
  if (contains(source, "<|im_middle|>")) return ReasoningParser::kKimi;
  if (!contains(source, "<｜Assistant｜>")) return ReasoningParser::kQwen3;
  return contains(source, "thinking") ? ReasoningParser::kDeepSeekV3 : ReasoningParser::kDeepSeekR1;
}

ToolCallParser parser_for_markup(std::string_view source) {
  if (contains(source, reply::kDsmlMark)) {
    return contains(source, "function_calls") ? ToolCallParser::kDeepSeekV32
                                              : ToolCallParser::kDeepSeekV4;
  }
  if (contains(source, reply::kDeepSeekSeparator)) {
    return contains(source, "```json") ? ToolCallParser::kDeepSeekV3 : ToolCallParser::kDeepSeekV31;
  }
  if (contains(source, reply::kGraniteCallsBegin) && contains(source, "<|start_of_role|>")) {
    return ToolCallParser::kGranite;
  }
  if (contains(source, reply::kKimiCallsBegin)) return ToolCallParser::kKimi;
  if (contains(source, reply::kGlmKeyBegin)) return ToolCallParser::kGlm;
  // Qwen3-Coder puts XML, not JSON, inside the same tags.
  const bool holds_xml = contains(source, "<function=");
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

// `continued` is the text of the final message, if the reply continues it. Its last tag decides;
// without one, a tag that ends the prompt before it; and without that, `usual`.
ReasoningStart reasoning_start(ReasoningStart usual, std::string_view prompt,
                               std::string_view continued) {
  if (usual == ReasoningStart::kNever) return usual;
  if (const size_t tag = continued.rfind(reply::kThinkBegin); tag != std::string_view::npos) {
    const bool closed = contains(continued.substr(tag), reply::kThinkEnd);
    return closed ? ReasoningStart::kNever : ReasoningStart::kAtOnce;
  }
  if (contains(continued, reply::kThinkEnd)) return ReasoningStart::kNever;
  prompt = trim_end(prompt);
  continued = trim(continued);
  if (prompt.ends_with(continued)) {
    prompt = trim_end(prompt.substr(0, prompt.size() - continued.size()));
  }
  if (prompt.ends_with(reply::kThinkBegin)) return ReasoningStart::kAtOnce;
  return continued.empty() && !prompt.ends_with(reply::kThinkEnd) ? usual : ReasoningStart::kNever;
}

void cut_at_continuation_mark(std::string& prompt) {
  const size_t mark = prompt.rfind(trim(kContinuationMark));
  if (mark == std::string::npos) {
    fail_input("the chat template drops the final message, so that cannot be continued");
  }
  const bool trims = !std::string_view(prompt).substr(mark).starts_with(kContinuationMark);
  prompt.resize(mark);
  if (trims) prompt.resize(trim_end(prompt).size());
}

}  // namespace

ChatTemplate::ChatTemplate(const TemplateSource& source, const Json& special_tokens,
                           std::optional<ReasoningParser> reasoning,
                           std::optional<ToolCallParser> tool_calls)
    : source_(source.text),
      special_tokens_(std::make_shared<Json>(special_tokens)),
      template_(compile(source)),
      support_(probe_tool_support([this](Json messages, const Json& tools) {
        // Kimi's templates show a call's function only through its id.
        if (contains(source_, reply::kKimiCallsBegin)) give_kimi_call_ids(messages);
        return render_turns(std::move(messages), tools, Json::object(), true);
      })),
      reasoning_parser_(reasoning.value_or(suggested_reasoning_parser(source_))),
      usual_reasoning_start_(usual_reasoning_start(reasoning_parser_, reasoning.has_value())),
      call_markup_(choose_call_markup(tool_calls)),
      leaves_calls_in_content_(tool_calls == ToolCallParser::kNone),
      tool_section_(tool_section_template(call_markup_), "the tool template"),
      tool_calls_(tool_calls_template(call_markup_), "the tool-call template") {}

ToolCallParser ChatTemplate::choose_call_markup(std::optional<ToolCallParser> requested) const {
  const ToolCallParser native = parser_for_markup(source_);
  if (requested.value_or(ToolCallParser::kNone) == ToolCallParser::kNone) {
    const bool knows_tools = support_.shows_tools || support_.shows_calls;
    return native == ToolCallParser::kNone && !knows_tools ? ToolCallParser::kHermes : native;
  }
  if (*requested != native && native != ToolCallParser::kNone) {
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
  if (contains(source_, reply::kKimiCallsBegin)) sort_keys(variables["tools"]);
  if (!tools.is_null() && contains(source_, kTypeScriptToolsVariable)) {
    const std::optional<std::string> text = tools_as_typescript(variables["tools"]);
    if (text) variables[kTypeScriptToolsVariable] = *text;
  }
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

// Puts calls and results in the form that the template shows, or else into the messages' text.
void ChatTemplate::adapt_tool_history(Json& messages) const {
  const bool taught_hermes = call_markup_ == ToolCallParser::kHermes && !support_.shows_calls;
  JsonBudget budget(JsonBudget::kChatBytes);
  for (size_t i = 0; i < messages.size(); ++i) {
    Json& message = messages[i];
    auto& text = message["content"].get_ref<std::string&>();
    if (message["role"] == "tool" && (taught_hermes || !support_.shows_results)) {
      text = fmt::format("<tool_response>\n{}\n</tool_response>", text);
      message["role"] = "user";
    }
    if (!message.contains("tool_calls")) continue;
    const bool shown = (text.empty() ? support_.shows_calls : support_.shows_calls_beside_text) &&
                       (message["tool_calls"].size() == 1 || support_.shows_several_calls);
    normalize_arguments(messages, i, !shown || support_.takes_object_arguments, budget);
    if (shown) {
      if (text.empty() && support_.calls_need_null_content) message["content"] = nullptr;
    } else if (call_markup_ == ToolCallParser::kNone) {
      fail_input(
          "the chat template would drop messages[{}].tool_calls; start the server with a "
          "--tool-call-parser or a --chat-template that fits the model",
          i);
    } else {
      text += tool_calls_.render({{"content", text}, {"calls", message["tool_calls"]}});
      message.erase("tool_calls");
    }
  }
}

ChatPrompt ChatTemplate::render(const ChatRequest& request) const {
  const auto names_role = [&](std::string_view role) {
    return contains(source_, fmt::format("'{}'", role)) ||
           contains(source_, fmt::format("\"{}\"", role));
  };
  Json messages = normalize_messages(or_null(request.messages), names_role, "\n");
  Json tools = normalize_tools(or_null(request.tools));
  const Json kwargs = normalize_template_kwargs(or_null(request.template_kwargs));
  const bool continues = continues_final_message(request, messages.back());

  if (!support_.shows_tools_of_messages) move_tools_of_messages(messages, tools);
  bool offers_tools = !tools.is_null();
  for (const Json& message : messages) offers_tools = offers_tools || message.contains("tools");
  if (offers_tools && call_markup_ == ToolCallParser::kNone && !leaves_calls_in_content_) {
    fail_input(
        "the request has tools, but no parser reads this model's tool calls; start the server "
        "with a --tool-call-parser that does, or with 'none' to get the calls as content");
  }
  if (call_markup_ == ToolCallParser::kKimi) give_kimi_call_ids(messages);
  adapt_tool_history(messages);
  if (!tools.is_null() && !support_.shows_tools) add_tool_section(messages, tools);

  std::string continued;
  if (continues) {
    continued = messages.back()["content"].get<std::string>();
    messages.back()["content"] = continued + std::string(kContinuationMark);
  }
  ChatPrompt prompt = {render_turns(std::move(messages), tools, kwargs,
                                    request.add_generation_prompt && !continues)};
  if (continues) cut_at_continuation_mark(prompt.text);
  prompt.reply_format = {reasoning_start(usual_reasoning_start_, prompt.text, continued),
                         offers_tools ? tool_call_parser() : ToolCallParser::kNone};
  if (call_markup_ == ToolCallParser::kGlm || call_markup_ == ToolCallParser::kKimi) {
    prompt.reply_format.tools = std::make_shared<reply::ToolSignatures>(tools);
    prompt.reply_format.calls_end_reasoning = true;
  }
  return prompt;
}

}  // namespace lockstep::chat
