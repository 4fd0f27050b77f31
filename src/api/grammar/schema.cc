#include "api/grammar/schema.h"

#include <algorithm>
#include <initializer_list>

#include "api/grammar/pattern.h"
#include "api/json_writer.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kUnlimited = SIZE_MAX;  // The size of the whole schema is limited.

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool has_type(const Field& schema, std::string_view name) {
  const Field type = schema["type"];
  const auto is_it = [&](const Field& one) { return one.text() == name; };
  return type.is_list() ? std::ranges::any_of(type.items(kUnlimited), is_it) : is_it(type);
}

bool is_enforced(const Field& schema, std::string_view keyword, const Field& value) {
  if (is_among(keyword, {"not", "if", "dependentRequired", "dependentSchemas", "dependencies",
                         "contains", "multipleOf", "$dynamicRef"})) {
    return false;
  }
  if (keyword == "uniqueItems") return !value.asks_for_something();
  if (keyword == "allOf" && value.item(1).given()) return false;
  if (keyword == "$ref" && !value.text().value_or("").starts_with('#')) return false;
  // xgrammar follows these, and then reads nothing beside them.
  if (is_among(keyword, {"$ref", "allOf", "anyOf", "oneOf"})) {
    return !schema.any_of({"properties", "required", "items"}).given();
  }
  if (keyword == "minLength" || keyword == "maxLength") return !schema["pattern"].given();
  return keyword != "required" ||
         std::ranges::all_of(value.items(kUnlimited), [&](const Field& name) {
           return schema["properties"][name.text().value_or("")].given();
         });
}

class SchemaWriter {
 public:
  SchemaWriter(std::string& out, bool strict) : json_(out), strict_(strict) {}

  void write(const Field& schema) {
    if (schema.is_list()) {
      return json_.list([&] {
        for (const Field& item : schema.items(kUnlimited)) write(item);
      });
    }
    if (!schema.is_object()) return json_.raw(schema.dump());
    json_.object([&] {
      for (const auto& [keyword, value] : schema.members(kUnlimited)) {
        if (strict_ && !is_enforced(schema, keyword, value)) {
          value.reject("that cannot be enforced here; remove it, or set strict to false");
        }
        json_.key(keyword);
        write_value(keyword, value);
      }
      write_what_is_implied(schema);
    });
  }

 private:
  void write_value(std::string_view keyword, const Field& value) {
    if (is_among(keyword, {"properties", "patternProperties", "$defs", "definitions"})) {
      json_.object([&] {
        for (const auto& [name, schema] : value.members(kUnlimited)) {
          json_.key(keyword == "patternProperties" ? pattern_in_json(name) : name);
          write(schema);
        }
      });
    } else if (is_among(keyword, {"items", "prefixItems", "unevaluatedItems", "propertyNames",
                                  "additionalProperties", "unevaluatedProperties", "allOf", "anyOf",
                                  "oneOf"})) {
      write(value);
    } else if (keyword == "pattern" && value.given()) {
      json_.value(pattern_in_json(*value.text()));
    } else {
      json_.raw(value.dump());
    }
  }

  void write_what_is_implied(const Field& schema) {
    // xgrammar allows no member or item that is not listed, even if none is.
    const auto lists = [&](std::initializer_list<std::string_view> keywords) {
      return schema.any_of(keywords).given();
    };
    if (has_type(schema, "object") && !lists({"properties", "patternProperties",
                                              "additionalProperties", "unevaluatedProperties"})) {
      json_.member("additionalProperties", true);
    }
    if (has_type(schema, "array") && !lists({"items", "prefixItems", "unevaluatedItems"})) {
      json_.member("items", true);
    }
    // Its own rule for a string of limited length lets control characters through.
    if (lists({"minLength", "maxLength"}) && !lists({"pattern"})) {
      const std::optional<int32_t> most = schema["maxLength"].integer(0);
      json_.member("pattern", pattern_in_json(fmt::format(
                                  R"([\s\S]{{{},{}}})", schema["minLength"].integer(0).value_or(0),
                                  most ? std::to_string(*most) : "")));
    }
    // It takes two schemas for the same if they differ only in properties named as annotations are.
    if (schema["properties"]
            .any_of({"title", "description", "default", "examples", "deprecated", "readOnly",
                     "writeOnly"})
            .given()) {
      json_.member("x-distinct", ++marks_);
    }
  }

  JsonWriter json_;
  bool strict_;
  int marks_ = 0;
};

}  // namespace

std::string prepare_schema(const Field& schema, bool strict) {
  if (!schema.is_object()) schema.reject("it must be a JSON schema, as an object");
  std::string text;
  SchemaWriter(text, strict).write(schema);
  return text;
}

}  // namespace lockstep::grammar
