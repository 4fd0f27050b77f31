#include "text/chat/kimi_tools.h"

#include <map>

#include "base/error.h"
#include "base/json.h"
#include "text/jinja/template.h"
#include "text/json_member.h"
#include "text/reply/markup.h"

namespace lockstep::chat {
namespace {

// The layout is part of the prompt format, down to Python's spelling of True and None.
constexpr std::string_view kTypeScriptTools = R"jinja(
{%- set function = namespace(definitions={}, recursive=false) %}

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
    {%- set shown = usual if usual is number or usual is boolean else usual | tojson(sort_keys=true) %}
    {{- indent ~ '// Default: ' ~ shown ~ '\n' }}
  {%- endif %}
  {{- indent ~ name ~ (': ' if required else '?: ') ~ type_of(schema, indent) }}
{%- endmacro %}

{%- macro object_of(schema, indent, is_interface=false) %}
  {%- set lines, inner, required = [], indent ~ '  ', schema.get('required', []) %}
  {%- for first in ([none] if is_interface else [true, false]) %}
    {%- for name, part in schema.get('properties', {}) | dictsort(true) %}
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
  {%- elif schema['$ref'] == '#' %}
    {%- set function.recursive = true %}
    {{- 'parameters' }}
  {%- elif '$ref' in schema %}
    {%- set name = schema['$ref'].removeprefix('#/$defs/') %}
    {{- name if name in function.definitions else raise_exception('an unknown reference') }}
  {%- elif 'anyOf' in schema %}
    {%- for part in schema.anyOf %}{{ type_of(part, indent) ~ ('' if loop.last else ' | ') }}{% endfor %}
  {%- elif 'enum' in schema %}
    {%- for value in schema.enum %}
      {{- ('"' ~ value ~ '"' if value is string else value) ~ ('' if loop.last else ' | ') }}
    {%- endfor %}
  {%- elif 'type' not in schema %}
    {{- raise_exception('a schema without a type') }}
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
{%- for tool in tools %}
  {%- set schema = tool.function.get('parameters') or {} %}
  {%- set function.definitions = schema.get('$defs') or {} %}
  {%- set function.recursive = false %}
  {%- set parameters = object_of(schema, '') %}
  {%- if function.recursive %}
    {{- 'interface parameters ' ~ object_of(schema, '', true) ~ '\n' }}
    {%- set parameters = 'parameters' %}
  {%- endif %}
  {%- for name, part in function.definitions | dictsort(true) %}
    {{- comment(part.description, '') if part.description else '' }}
    {{- 'interface ' ~ name ~ ' ' ~ type_of(part, '') ~ '\n' }}
  {%- endfor %}
  {{- comment(tool.function.description, '') if tool.function.description else '' }}
  {{- 'type ' ~ tool.function.name ~ ' = (_: ' ~ parameters ~ ') => any;\n' }}
{%- endfor %}
{{- '}\n' }}
)jinja";

}  // namespace

std::optional<std::string> tools_as_typescript(const Json& tools) {
  static const jinja::Template kTemplate(kTypeScriptTools, "the TypeScript template");
  try {
    return kTemplate.render({{"tools", tools}});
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
