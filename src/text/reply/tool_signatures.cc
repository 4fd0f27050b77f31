#include "text/reply/tool_signatures.h"

#include <array>

#include "base/error.h"
#include "base/json.h"
#include "text/json_member.h"
#include "text/utf8.h"

namespace lockstep::reply {
namespace {

using Types = ToolSignatures::Types;

// Works out the types of one function's parameters.
class TypeFinder {
 public:
  explicit TypeFinder(const Json& parameters) {
    for (const char* holder : {"$defs", "definitions"}) {
      for (const auto& entry : member(parameters, holder).items()) {
        definitions_[fmt::format("#/{}/{}", holder, entry.key())] = &entry.value();
      }
    }
  }

  Types of_parameter(const Json& schema) {
    steps_left_ = kMostSteps;
    const Types types = of_schema(schema);
    return types.none() ? ~types : types;
  }

 private:
  static constexpr int kMostSteps = 64;  // References may form a cycle.

  static Types named(const Json& name) {
    constexpr std::array kNames = {"string", "number", "boolean", "null", "array", "object"};
    Types types;
    for (size_t i = 0; i < kNames.size(); ++i) types[i] = name == kNames[i];
    if (name == "integer") types.set(ToolSignatures::kNumber);
    return types;
  }

  // Iterating over a lone value visits it once, and over null not at all.
  Types of_schema(const Json& schema) {
    Types types = ~Types();
    if (--steps_left_ < 0) return types;
    const auto keep_any_of = [&](const char* keyword, const auto& types_of_item) {
      if (member(schema, keyword).is_null()) return;
      Types allowed;
      for (const Json& item : member(schema, keyword)) {
        if (allowed.all()) break;
        allowed |= types_of_item(item);
      }
      types &= allowed;
    };
    const auto of_part = [this](const Json& part) { return of_schema(part); };
    keep_any_of("type", named);
    keep_any_of("enum", [](const Json& value) { return named(value.type_name()); });
    keep_any_of("anyOf", of_part);
    keep_any_of("oneOf", of_part);
    keep_any_of("$ref", [this](const Json& target) {
      const auto found = definitions_.find(target.is_string() ? target.get<std::string>() : "");
      return found == definitions_.end() ? ~Types() : of_schema(*found->second);
    });
    for (const Json& part : member(schema, "allOf")) {
      if (steps_left_ < 0) break;
      types &= of_schema(part);
    }
    if (const Json& only = member(schema, "const"); !only.is_null())
      types &= named(only.type_name());
    return types;
  }

  std::map<std::string, const Json*> definitions_;
  int steps_left_ = 0;
};

}  // namespace

ToolSignatures::ToolSignatures(const Json& tools) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    const Json& schema = member(function, "parameters");
    Parameters& parameters = functions_[member(function, "name").get<std::string>()];
    TypeFinder finder(schema);
    for (const auto& entry : member(schema, "properties").items()) {
      parameters[entry.key()] = finder.of_parameter(entry.value());
    }
  }
}

Types ToolSignatures::types_of(std::string_view function, std::string_view parameter) const {
  const auto parameters = functions_.find(function);
  if (parameters == functions_.end()) return ~Types();
  const auto found = parameters->second.find(parameter);
  return found == parameters->second.end() ? ~Types() : found->second;
}

std::string ToolSignatures::only_function_for(std::string_view arguments) const {
  if (functions_.size() == 1) return functions_.begin()->first;
  Json given;
  try {
    given = parse_json(arguments, "a call's arguments");
  } catch (const Error&) {
    return "";
  }
  std::string found;
  for (const auto& [name, parameters] : functions_) {
    bool takes_all = true;
    for (const auto& entry : given.items()) takes_all &= parameters.contains(entry.key());
    if (!takes_all) continue;
    if (!found.empty()) return "";
    found = name;
  }
  return found;
}

ToolSignatures::Type ToolSignatures::type_of_json(std::string_view json) {
  switch (trim(json).front()) {
    case '"':
      return kString;
    case 't':
    case 'f':
      return kBoolean;
    case 'n':
      return kNull;
    case '[':
      return kArray;
    case '{':
      return kObject;
    default:
      return kNumber;
  }
}

}  // namespace lockstep::reply
