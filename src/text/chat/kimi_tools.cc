#include "text/chat/kimi_tools.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/template.h"
#include "text/json_member.h"
#include "text/reply/markup.h"

namespace lockstep::chat {
namespace {

// The layout is part of the prompt format, down to Python's spelling of True and None.
constexpr std::string_view kTypeScriptTools = R"jinja(
{%- macro comment(text, indent) %}
  {%- for line in text.split('\n') %}{{ (indent ~ '// ' ~ line if line else '') ~ '\n' }}{% endfor %}
{%- endmacro %}

{%- macro notes(schema, indent) %}
  {%- if schema is mapping %}
    {{- comment(schema.description, indent) if schema.description else '' }}
    {%- set has_type = '$ref' not in schema and 'anyOf' not in schema and 'enum' not in schema %}
    {%- set limits = {'string': ['maxLength', 'minLength', 'pattern'],
                      'number': ['maximum', 'minimum'], 'integer': ['maximum', 'minimum'],
                      'array': ['maxItems', 'minItems']} %}
    {%- set keys = limits.get(schema.type, []) if has_type and schema.type is string else [] %}
    {%- for key in keys if key in schema %}
      {{- (indent ~ '// ' if loop.first else ', ') ~ key ~ ': ' ~ schema[key] }}
      {{- '\n' if loop.last else '' }}
    {%- endfor %}
  {%- endif %}
{%- endmacro %}

{%- macro field(name, schema, required, indent) %}
  {{- notes(schema, indent) }}
  {%- set usual = schema.get('default') if schema is mapping else none %}
  {%- if usual is not none %}
    {%- set shown = usual if usual is number or usual is boolean else usual | tojson %}
    {{- indent ~ '// Default: ' ~ shown ~ '\n' }}
  {%- endif %}
  {{- indent ~ name ~ (': ' if required else '?: ') ~ type_of(schema, indent) }}
{%- endmacro %}

{%- macro object_of(schema, indent, is_interface=false) %}
  {%- set lines, inner, required = [], indent ~ '  ', schema.get('required', []) %}
  {%- for first in ([none] if is_interface else [true, false]) %}
    {%- for name, part in schema.get('properties', {}) | items %}
      {%- if first is none or first == (name in required) %}
        {%- set _ = lines.append(field(name, part, name in required, inner)) %}
      {%- endif %}
    {%- endfor %}
  {%- endfor %}
  {%- set others = schema.get('additionalProperties') %}
  {%- if others is not none and not is_interface %}
    {%- set kind = 'never' if others is false else type_of(others, inner) %}
    {%- set _ = lines.append(inner ~ '[k: string]: ' ~ kind) %}
  {%- endif %}
  {{- '{\n' ~ lines | join(',\n') ~ '\n' ~ indent ~ '}' if lines else '{}' }}
{%- endmacro %}

{%- macro array_of(item, indent) %}
  {%- set inner = indent ~ '  ' %}
  {%- if notes(item, inner) %}
    {{- 'Array<\n' ~ notes(item, inner) ~ inner ~ type_of(item, inner) ~ '\n' ~ indent ~ '>' }}
  {%- else %}
    {{- 'Array<' ~ type_of(item, indent) ~ '>' }}
  {%- endif %}
{%- endmacro %}

{%- macro type_of(schema, indent) %}
  {%- set words = {'integer': 'number', 'object': '{}', 'array': 'Array<any>'} %}
  {%- if schema is not mapping or not schema %}
    {{- 'null' if schema is false else 'any' }}
  {%- elif '$ref' in schema %}
    {{- 'parameters' if schema['$ref'] == '#' else schema['$ref'].split('/')[-1] }}
  {%- elif 'anyOf' in schema %}
    {%- for part in schema.anyOf %}{{ type_of(part, indent) ~ ('' if loop.last else ' | ') }}{% endfor %}
  {%- elif 'enum' in schema %}
    {%- for value in schema.enum %}
      {{- ('"' ~ value ~ '"' if value is string else value) ~ ('' if loop.last else ' | ') }}
    {%- endfor %}
  {%- elif schema.type == 'object' %}
    {{- object_of(schema, indent) }}
  {%- elif schema.type == 'array' %}
    {{- array_of(schema.get('items') or true, indent) }}
  {%- else %}
    {%- for word in ([schema.type] if schema.type is string else schema.type) %}
      {{- words.get(word, word) ~ ('' if loop.last else ' | ') }}
    {%- endfor %}
  {%- endif %}
{%- endmacro %}

{{- '# Tools\n\n## functions\nnamespace functions {\n' }}
{%- for function in functions %}
  {%- if function.recursive %}
    {{- 'interface parameters ' ~ object_of(function.parameters, '', true) ~ '\n' }}
  {%- endif %}
  {%- for name, part in function.definitions %}
    {{- comment(part.description, '') if part.description else '' }}
    {{- 'interface ' ~ name ~ ' ' ~ type_of(part, '') ~ '\n' }}
  {%- endfor %}
  {{- comment(function.description, '') if function.description else '' }}
  {%- set parameters = 'parameters' if function.recursive else object_of(function.parameters, '') %}
  {{- 'type ' ~ function.name ~ ' = (_: ' ~ parameters ~ ') => any;\n' }}
{%- endfor %}
{{- '}\n' }}
)jinja";

bool is_type_name(const Json& name) {
  constexpr std::array kNames = {"string", "number", "integer", "boolean",
                                 "null",   "object", "array"};
  return std::ranges::any_of(kNames, [&](const char* known) { return name == known; });
}

// An enum may have one type, or one and null. As in Python, a boolean is a number.
bool enum_fits_its_type(const Json& schema) {
  Json type = member(schema, "type");
  if (type.is_array()) {
    if (type.size() == 2 && (type[0] == "null" || type[1] == "null")) {
      type.erase(type[0] == "null" ? 0 : 1);
    }
    if (type.size() != 1) return false;
    type = Json(type[0]);
  }
  const Json& values = member(schema, "enum");
  return values.is_array() && std::all_of(values.begin(), values.end(), [&](const Json& value) {
           if (value.is_null()) return true;
           if (type == "string") return value.is_string();
           if (type == "number") return value.is_boolean() || value.is_number();
           if (type == "integer") return value.is_boolean() || value.is_number_integer();
           return type != "boolean" || value.is_boolean();
         });
}

// Walks one function's parameters in the order of Kimi's tokenizer, which knows a definition only
// from the object that holds it onward. Each check says whether a schema has a TypeScript form.
class SchemaSurvey {
 public:
  // What the template needs of the function, or null.
  Json describe(const Json& function) {
    const Json& given = member(function, "parameters");
    const Json parameters = given.is_null() ? Json::object() : given;
    if (!parameters.is_object() || !check_object(parameters)) return nullptr;
    Json result = {{"name", member(function, "name")},
                   {"description", member(function, "description")},
                   {"parameters", parameters},
                   {"recursive", recursive_},
                   {"definitions", Json::array()}};
    // Definitions inside these are added meanwhile, and are not declared.
    const std::vector<Definition> declared = definitions_;
    for (const auto& [name, schema] : declared) {
      if (!schema->is_object() || !check(*schema)) return nullptr;
      result["definitions"].push_back(Json::array({name, *schema}));
    }
    return result;
  }

 private:
  using Definition = std::pair<std::string, const Json*>;

  bool check(const Json& schema) {
    if (!schema.is_object()) return schema.is_boolean();
    if (schema.contains("$ref")) return check_reference(schema["$ref"]);
    if (schema.contains("anyOf")) return schema["anyOf"].is_array() && check_all(schema["anyOf"]);
    if (schema.contains("enum")) return enum_fits_its_type(schema);
    const Json& type = member(schema, "type");
    if (type.is_array()) return std::all_of(type.begin(), type.end(), is_type_name);
    if (type == "object") return check_object(schema);
    const Json& items = member(schema, "items");
    if (type == "array") return items.empty() || check(items);
    return type.is_string() || schema.empty();
  }

  bool check_all(const Json& schemas) {
    return std::all_of(schemas.begin(), schemas.end(), [&](const Json& any) { return check(any); });
  }

  bool check_reference(const Json& target) {
    if (!target.is_string()) return false;
    const auto& path = target.get_ref<const std::string&>();
    recursive_ = recursive_ || path == "#";
    return path == "#" ||
           (path.starts_with("#/$defs/") && places_.contains(path.substr(path.rfind('/') + 1)));
  }

  bool check_object(const Json& schema) {
    const Json& definitions = member(schema, "$defs");
    if (!definitions.is_object() && !definitions.empty()) return false;
    for (const auto& entry : definitions.items()) {
      const auto [place, is_new] = places_.emplace(entry.key(), definitions_.size());
      if (is_new) definitions_.emplace_back();
      definitions_[place->second] = {entry.key(), &entry.value()};
    }
    const Json& others = member(schema, "additionalProperties");
    if (!others.is_null() && !check(others)) return false;
    if (!schema.contains("properties")) return true;
    if (schema.contains("required") && !schema["required"].is_array()) return false;
    return schema["properties"].is_object() && check_all(schema["properties"]);
  }

  std::vector<Definition> definitions_;
  std::map<std::string, size_t> places_;  // In definitions_, by name.
  bool recursive_ = false;
};

}  // namespace

void sort_keys(Json& value) {
  if (!value.is_structured()) return;
  for (Json& part : value) sort_keys(part);
  if (!value.is_object()) return;
  auto& members = value.get_ref<Json::object_t&>();
  std::map<std::string, Json> sorted;
  for (auto& [key, part] : members) sorted[key] = std::move(part);
  members.clear();
  for (auto& [key, part] : sorted) members.emplace_back(key, std::move(part));
}

std::optional<std::string> tools_as_typescript(const Json& tools) {
  static const jinja::Template kTemplate(kTypeScriptTools, "the TypeScript template");
  Json functions = Json::array();
  for (const Json& tool : tools) {
    functions.push_back(SchemaSurvey().describe(member(tool, "function")));
    if (functions.back().is_null()) return std::nullopt;
  }
  try {
    return kTemplate.render({{"functions", functions}});
  } catch (const Error&) {
    return std::nullopt;
  }
}

void give_kimi_call_ids(Json& messages) {
  std::map<std::string, std::string> new_ids;
  int index = 0;
  for (Json& message : messages) {
    const auto renamed = new_ids.find(dump_json(member(message, "tool_call_id")));
    if (message["role"] == "tool" && renamed != new_ids.end()) {
      message["tool_call_id"] = renamed->second;
    }
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      const std::string stem =
          fmt::format("{}{}:", reply::kKimiNamePrefix, call["function"]["name"].get<std::string>());
      const std::string id = stem + std::to_string(index++);
      const Json given = member(call, "id");
      if (given.is_string() && given.get<std::string>().starts_with(stem)) continue;
      new_ids[dump_json(given)] = id;
      call["id"] = id;
    }
  }
}

}  // namespace lockstep::chat
