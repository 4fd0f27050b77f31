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

Format with_text(const char* type, const char* key, std::string_view text) {
  return of_type(type, [&](JsonWriter& json) { json.member(key, text); });
}

Format with_elements(const char* type, const std::vector<Format>& elements) {
  if (elements.size() == 1) return elements[0];
  return of_type(type, [&](JsonWriter& json) {
    json.list("elements", [&] {
      for (const Format& element : elements) json.raw(element.json);
    });
  });
}

Format enclosed(const Format& content, std::string_view end) {
  return of_type("tag", [&](JsonWriter& json) {
    json.member("begin", "");
    json.key("content");
    json.raw(content.json);
    json.member("end", end);
  });
}

}  // namespace

void check_size(size_t bytes) {
  if (bytes <= kMaxBytes) return;
  fail_input("the grammar for this request's output is larger than {}: use smaller schemas",
             format_bytes(kMaxBytes));
}

Format literal(std::string_view text) {
  return with_text("const_string", "value", text);
}

Format matching_regex(std::string_view pattern) {
  return with_text("regex", "pattern", pattern);
}

Format matching_ebnf(std::string_view rules) {
  return with_text("grammar", "grammar", rules);
}

Format matching_schema(std::string_view prepared_schema) {
  return of_type("json_schema", [&](JsonWriter& json) {
    json.key("json_schema");
    json.raw(prepared_schema);
  });
}

Format text_through(std::string_view end) {
  return enclosed({R"({"type":"any_text"})"}, end);
}

Format sequence(const std::vector<Format>& parts) {
  return with_elements("sequence", parts);
}

Format one_of(const std::vector<Format>& choices) {
  return with_elements("or", choices);
}

Format optional(const Format& part) {
  return of_type("optional", [&](JsonWriter& json) {
    json.key("content");
    json.raw(part.json);
  });
}

Format separated(const Format& part, std::string_view separator) {
  return of_type("tags_with_separator", [&](JsonWriter& json) {
    json.list("tags", [&] { json.raw(enclosed(part, "").json); });
    json.member("separator", separator);
    json.member("at_least_one", true);
  });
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
