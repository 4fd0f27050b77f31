#include "api/grammar/reader.h"

#include <utility>
#include <vector>

#include "api/grammar/schema.h"
#include "api/grammar/tool_calls.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMaxChoices = 4096;
constexpr size_t kMaxTools = 1024;

// As an object, or as a string that holds one.
Format read_schema(const Field& field, bool strict) {
  check_size(field.dump().size());
  if (!field.is_string()) return matching_schema(prepare_schema(field, strict));
  const JsonDocument document(*field.text(), field.path());
  return read_schema({document.root().json(), field.path()}, strict);
}

Format read_strict_schema(const Field& field) {
  return read_schema(field, true);
}

Format read_any_object(const Field& /*field*/) {
  return matching_schema(R"({"type":"object","additionalProperties":true})");
}

Format read_regex(const Field& field) {
  return matching_regex(*field.text());
}

Format read_ebnf(const Field& field) {
  return matching_ebnf(*field.text());
}

Format read_choices(const Field& field) {
  FormatList choices;
  for (const Field& choice : field.items(kMaxChoices)) {
    if (!choice.is_string()) choice.reject("it must be a string");
    choices.add(literal(*choice.text()));
  }
  return one_of(choices.all());
}

Format read_response_format(const Field& field) {
  const Field type = field["type"];
  if (type.text() == "json_object") return read_any_object(field);
  if (type.text() != "json_schema") type.reject(R"(use "text", "json_object" or "json_schema")");
  const Field spec = field["json_schema"].given() ? field["json_schema"] : field;
  return read_schema(spec["schema"], spec["strict"].boolean().value_or(true));
}

// The functions that `choice` leaves the model.
std::vector<Field> chosen_functions(const Field& choice, const Field& tools) {
  std::vector<Field> functions;
  for (const Field& tool : tools.items(kMaxTools)) functions.push_back(tool["function"]);
  if (functions.empty()) choice.reject("the request has no tools to call");
  if (!choice.is_object()) return functions;
  const Field name = choice["function"]["name"];
  for (const Field& function : functions) {
    if (function["name"].text() == name.text()) return {function};
  }
  name.reject("it must be the name of one of the tools");
}

}  // namespace

std::shared_ptr<const Source> read_answer_format(const Field& fields) {
  std::shared_ptr<const Source> source;
  const auto consider = [&](const Field& field, Format (*read)(const Field&)) {
    if (!field.asks_for_something()) return;
    if (source) field.reject(fmt::format("it cannot be combined with {}", source->field));
    source = std::make_shared<const Source>(Source{field.path(), read(field)});
  };
  if (const Field format = fields["response_format"];
      format["type"].text().value_or("text") != "text") {
    consider(format, read_response_format);
  }
  const Field vllm = fields["structured_outputs"];
  for (const Field& field : {fields["json_schema"], fields["guided_json"], vllm["json"]}) {
    consider(field, read_strict_schema);
  }
  for (const Field& field : {fields["regex"], fields["guided_regex"], vllm["regex"]}) {
    consider(field, read_regex);
  }
  for (const Field& field : {fields["ebnf"], fields["guided_grammar"], vllm["grammar"]}) {
    consider(field, read_ebnf);
  }
  for (const Field& field : {fields["guided_choice"], vllm["choice"]})
    consider(field, read_choices);
  consider(vllm["json_object"], read_any_object);
  if (const Field tag = vllm["structural_tag"]; tag.given()) tag.reject("it is not supported");
  return source;
}

std::shared_ptr<const Source> read_chat_format(const Field& body, ReplyFormat markup,
                                               const Source* answer) {
  const Field choice = body["tool_choice"];
  const bool is_forced = choice.is_object() || choice.text() == "required";
  if (!is_forced && answer == nullptr) return nullptr;

  std::vector<Format> choices;
  if (!is_forced) choices.push_back(answer->format);
  const bool reads_calls = markup.tool_calls != ToolCallParser::kNone;
  if (is_forced || (reads_calls && body["tools"].item(0).given())) {
    const std::vector<Field> functions = chosen_functions(choice, body["tools"]);
    if (!reads_calls) choice.reject("the server reads no tool calls; set its --tool-call-parser");
    const bool several =
        !choice.is_object() && body["parallel_tool_calls"].boolean().value_or(true);
    choices.push_back(tool_calls(functions, markup.tool_calls, several));
  }
  return std::make_shared<const Source>(Source{is_forced ? "tools" : answer->field,
                                               after_reasoning(markup.reasoning, one_of(choices))});
}

}  // namespace lockstep::grammar
