#include "api/grammar/tool_calls.h"

#include <algorithm>

#include "api/grammar/schema.h"
#include "api/json_writer.h"
#include "text/reply/markup.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

using namespace reply;

constexpr size_t kAnyNumber = SIZE_MAX;  // FormatList limits what is made of them.

// The prepared schema of a function's arguments.
std::string arguments_of(const Field& function) {
  const Field parameters = function["parameters"];
  if (!parameters.asks_for_something()) return R"({"type":"object","properties":{}})";
  check_size(parameters.dump().size());
  return prepare_schema(parameters, function["strict"].boolean().value_or(false));
}

// DSML spells a string bare, unless it has to keep to more than a list of choices.
Format dsml_parameter(const std::string& name, const Field& schema, const Field& root) {
  const auto tag = [&](bool is_string) {
    return literal(
        fmt::format(R"({} name="{}" string="{}">)", kDsmlParameterBegin, name, is_string));
  };
  const std::string end = std::string(kDsmlParameterEnd) + "\n";
  const std::vector<Field> choices = schema["enum"].items(kAnyNumber);
  if (!choices.empty() && std::ranges::all_of(choices, &Field::is_string)) {
    FormatList words;
    for (const Field& choice : choices) words.add(literal(*choice.text()));
    return sequence({tag(true), one_of(words.all()), literal(end)});
  }
  if (schema["type"].dump() == R"("string")" &&
      !schema.any_of({"const", "enum", "pattern", "format"}).given()) {
    return sequence({tag(true), text_through(kDsmlParameterEnd), literal("\n")});
  }
  const std::string alone = json_object([&](JsonWriter& json) {
    const std::string text = schema.dump();
    json.list("allOf", [&] { json.raw(text); });
    for (const char* key : {"$defs", "definitions"}) {
      if (!root[key].given() || !contains(text, "$ref")) continue;
      json.key(key);
      json.raw(root[key].dump());
    }
  });
  return sequence({tag(false), matching_schema(alone), literal(end)});
}

// What cannot be taken apart into parameters is written as a JSON object, which the model also
// does.
Format dsml_arguments(const std::string& arguments) {
  const JsonDocument document(arguments, "a tool's parameters");
  const Field root = document.root();
  const auto properties = root["properties"].members(kAnyNumber);
  if (properties.empty() && root["properties"].given()) return literal("\n");
  if (properties.empty() || contains(arguments, R"("$ref":"#")") ||
      contains(arguments, R"("$ref":"#/properties)") ||
      std::ranges::any_of(properties, [](const auto& one) { return !one.second.is_object(); })) {
    return sequence({matching_schema(arguments), literal("\n")});
  }
  const std::vector<Field> required = root["required"].items(kAnyNumber);
  FormatList parameters;
  for (const auto& property : properties) {
    const Format parameter = dsml_parameter(property.first, property.second, root);
    const bool is_required = std::ranges::any_of(
        required, [&](const Field& name) { return name.text() == property.first; });
    parameters.add(is_required ? parameter : optional(parameter));
  }
  return sequence(parameters.all());
}

Format call_of(const Field& function, ToolCallParser parser) {
  const std::string_view name = *function["name"].text();
  const std::string arguments = arguments_of(function);
  const auto between = [&](const std::string& before, std::string_view after) {
    return sequence({literal(before), matching_schema(arguments), literal(after)});
  };
  switch (parser) {
    case ToolCallParser::kDeepSeekV3:
      return between(
          fmt::format("{}function{}{}\n```json\n", kDeepSeekCallBegin, kDeepSeekSeparator, name),
          fmt::format("\n```{}", kDeepSeekCallEnd));
    case ToolCallParser::kDeepSeekV31:
      return between(fmt::format("{}{}{}", kDeepSeekCallBegin, name, kDeepSeekSeparator),
                     kDeepSeekCallEnd);
    case ToolCallParser::kDeepSeekV32:
      return sequence({literal(fmt::format("{} name=\"{}\">\n", kDsmlInvokeBegin, name)),
                       dsml_arguments(arguments), literal(kDsmlInvokeEnd)});
    case ToolCallParser::kGranite:
      return between(fmt::format("{{\"name\": {}, \"arguments\": ", function["name"].dump()), "}");
    default:
      return between(fmt::format("{}\n{{\"name\": {}, \"arguments\": ", kHermesCallBegin,
                                 function["name"].dump()),
                     fmt::format("}}\n{}", kHermesCallEnd));
  }
}

}  // namespace

Format tool_calls(const std::vector<Field>& functions, ToolCallParser parser, bool several) {
  FormatList choices;
  for (const Field& function : functions) choices.add(call_of(function, parser));
  Format calls = one_of(choices.all());
  if (parser == ToolCallParser::kGranite) {
    return sequence({literal(fmt::format("{}[", kGraniteCallsBegin)),
                     several ? separated(calls, ", ") : calls, literal("]")});
  }
  if (several) calls = separated(calls, parser == ToolCallParser::kDeepSeekV31 ? "" : "\n");
  if (parser == ToolCallParser::kHermes) return calls;
  if (parser != ToolCallParser::kDeepSeekV32) {
    return sequence({literal(kDeepSeekCallsBegin), calls, literal(kDeepSeekCallsEnd)});
  }
  return sequence({optional(literal("\n\n")), literal(fmt::format("{}\n", kDsmlCallsBegin)), calls,
                   literal(fmt::format("\n{}", kDsmlCallsEnd))});
}

}  // namespace lockstep::grammar
