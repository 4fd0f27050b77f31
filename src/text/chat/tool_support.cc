#include "text/chat/tool_support.h"

#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "text/utf8.h"

namespace lockstep::chat {
namespace {

constexpr std::string_view kProbeTools = R"([{"type": "function", "function": {
  "name": "probe_offered", "description": "d",
  "parameters": {"type": "object", "required": ["a"],
                 "properties": {"a": {"type": "string", "description": "d"}}}}}])";

Json probe_message(const char* role, const Json& content) {
  return {{"role", role}, {"content", content}};
}

// A question, a message that calls probe_called_1 to probe_called_<count>, and their results.
Json probe_history(const Json& content, int count, bool object_arguments) {
  const Json arguments = {{"a", "probe_value"}};
  Json messages = Json::array({probe_message("user", "q"), probe_message("assistant", content)});
  for (int number = 1; number <= count; ++number) {
    const std::string id = fmt::format("{:09}", number);  // Mistral's templates want 9 characters.
    const Json function = {
        {"name", fmt::format("probe_called_{}", number)},
        {"arguments", object_arguments ? arguments : Json(dump_json(arguments))}};
    messages[1]["tool_calls"].push_back({{"id", id}, {"type", "function"}, {"function", function}});
    messages.push_back(
        {{"role", "tool"}, {"tool_call_id", id}, {"name", "f"}, {"content", "probe_result"}});
  }
  return messages;
}

}  // namespace

ToolSupport probe_tool_support(
    const std::function<std::string(const Json& messages, const Json& tools)>& render) {
  const Json tools = parse_json(kProbeTools, "the probe");
  const auto shows = [&](std::string_view part, const Json& messages, const Json& offered) {
    try {
      return contains(render(messages, offered), part);
    } catch (const Error&) {
      return false;
    }
  };
  ToolSupport support;
  Json question = Json::array({probe_message("system", "s"), probe_message("user", "q")});
  support.shows_tools = shows("probe_offered", Json::array({question[1]}), tools);
  question[0]["tools"] = tools;
  support.shows_tools_of_messages = shows("probe_offered", question, nullptr);

  // SGLang and vLLM give a template "" for no content, so that comes first.
  for (const Json& content : {Json(""), Json(nullptr)}) {
    // A template that prints the arguments as they come would show Python's quotes.
    const Json with_object = probe_history(content, 1, true);
    const bool objects =
        shows("probe_value", with_object, tools) && !shows("{'a': ", with_object, tools);
    if (!objects && !shows("probe_called", probe_history(content, 1, false), tools)) continue;
    support.shows_calls = true;
    support.shows_calls_beside_text = shows("probe_called", probe_history("t", 1, objects), tools);
    support.shows_several_calls =
        shows("probe_called_2", probe_history(content, 2, objects), tools);
    support.calls_need_null_content = content.is_null();
    support.takes_object_arguments = objects;
    break;
  }
  const Json no_text = support.calls_need_null_content ? Json(nullptr) : Json("");
  support.shows_results =
      shows("probe_result", probe_history(no_text, 1, support.takes_object_arguments), tools);
  return support;
}

}  // namespace lockstep::chat
