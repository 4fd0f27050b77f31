#include "api/grammar/format.h"

#include <utility>

#include "api/json_writer.h"
#include "base/error.h"
#include "base/units.h"
#include "text/reply/markup.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMaxBytes = size_t{256} << 10;

Format of_type(const char* type, const auto& write_members) {
  Format format{json_object([&](JsonWriter& json) {
    json.member("type", type);
    write_members(json);
  })};
  check_size(format.json.size());
  return format;
}

Format with_text(const char* type, std::string_view text) {
  return of_type(type, [&](JsonWriter& json) { json.member("text", text); });
}

Format with_parts(const char* type, const std::vector<Format>& parts) {
  if (parts.size() == 1) return parts[0];
  return of_type(type, [&](JsonWriter& json) {
    json.list("parts", [&] {
      for (const Format& part : parts) json.raw(part.json);
    });
  });
}

}  // namespace

void check_size(size_t bytes) {
  if (bytes <= kMaxBytes) return;
  fail_input("the grammar for this request's output is larger than {}: use smaller schemas",
             format_bytes(kMaxBytes));
}

Format literal(std::string_view text) {
  return with_text("literal", text);
}

Format matching_regex(std::string_view pattern) {
  return with_text("regex", pattern);
}

Format matching_ebnf(std::string_view rules) {
  return with_text("gbnf", rules);
}

Format matching_schema(std::string_view schema_json, const SchemaOptions& options) {
  constexpr const char* kWrittenAs[] = {"value", "object", "dsml", "glm"};
  return of_type("schema", [&](JsonWriter& json) {
    json.member("name", options.name);
    json.member("strict", options.strict);
    json.member("as", kWrittenAs[static_cast<int>(options.written_as)]);
    if (options.gap) json.member("gap", *options.gap);
    if (options.blank) json.member("blank", *options.blank);
    if (options.forbidden) json.member("forbidden", *options.forbidden);
    json.key("schema");
    json.raw(schema_json);
  });
}

Format text_through(std::string_view end) {
  return with_text("text_through", end);
}

Format text_without(std::string_view pattern) {
  return with_text("text_without", pattern);
}

Format sequence(const std::vector<Format>& parts) {
  return with_parts("sequence", parts);
}

Format one_of(const std::vector<Format>& choices) {
  return with_parts("one_of", choices);
}

Format optional(const Format& part) {
  return one_of({part, literal("")});
}

Format separated(const Format& part, std::string_view separator) {
  return with_parts("separated", {part, literal(separator)});
}

Format after_reasoning(ReasoningStart start, const Format& answer) {
  if (start == ReasoningStart::kNever) return answer;
  const Format rest = sequence({text_through(reply::kThinkEnd), matching_regex("\n{0,2}")});
  if (start == ReasoningStart::kAtOnce) return sequence({rest, answer});
  return sequence({optional(sequence({literal(reply::kThinkBegin), rest})), answer});
}

void FormatList::add(Format format) {
  check_size(bytes_ += format.json.size());
  formats_.push_back(std::move(format));
}

}  // namespace lockstep::grammar
