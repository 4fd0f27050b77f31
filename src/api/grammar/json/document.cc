#include "api/grammar/json/document.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "api/field.h"
#include "api/http.h"
#include "base/json.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

// The path of `wanted` below `value`, as in ".properties.a.anyOf[1]".
std::optional<std::string> path_below(const Json& value, const Json& wanted) {
  if (&value == &wanted) return "";
  if (!value.is_structured()) return std::nullopt;
  for (const auto& part : value.items()) {
    if (const std::optional<std::string> rest = path_below(part.value(), wanted)) {
      return value.is_array() ? fmt::format("[{}]{}", part.key(), *rest)
                              : fmt::format(".{:.60}{}", part.key(), *rest);
    }
  }
  return std::nullopt;
}

const Json* follow_pointer(const Json& from, const std::string& pointer) {
  try {
    return &from.at(Json::json_pointer(pointer));
  } catch (const Json::exception&) {
    return nullptr;
  }
}

// Empty unless `schema` has that key, with a string.
std::string_view text_at(const Json& schema, const char* key) {
  const auto id = schema.find(key);
  return id != schema.end() && id->is_string() ? id->get_ref<const std::string&>()
                                               : std::string_view();
}

}  // namespace

SchemaDocument::SchemaDocument(const Json& root, std::string name, bool strict, Budget& budget)
    : root_(root), name_(std::move(name)), strict_(strict), budget_(budget) {
  if (contains(text_at(root, "$schema"), "draft-04")) id_keyword_ = "id";
  index(root, &root);
}

void SchemaDocument::index(const Json& value, const Json* resource) {
  if (!value.is_structured()) return;
  budget_.spend(std::ssize(value));
  if (const std::string_view id = text_at(value, id_keyword_); id.starts_with('#')) {
    anchors_[{resource, std::string(id.substr(1))}] = &value;
  } else if (!id.empty()) {
    resource = &value;
  }
  for (const char* name : {"$anchor", "$dynamicAnchor"}) {
    const std::string_view anchor = text_at(value, name);
    if (!anchor.empty()) anchors_[{resource, std::string(anchor)}] = &value;
  }
  if (const Json* reference = keyword(value, "$ref")) resources_[reference] = resource;
  for (const Json& part : value) index(part, resource);
}

const Json* SchemaDocument::keyword(const Json& schema, std::string_view name) const {
  if (!schema.is_object()) return nullptr;
  budget_.spend(std::ssize(schema));
  for (const auto& [key, value] : schema.get_ref<const Json::object_t&>()) {
    if (key == name) return value.is_null() && name != "const" ? nullptr : &value;
  }
  return nullptr;
}

const Json* SchemaDocument::target_of(const Json& reference) const {
  const std::string_view uri = text(reference);
  const Json* resource = resources_.at(&reference);
  const size_t hash = std::min(uri.find('#'), uri.size());
  if (hash > 0 && uri.substr(0, hash) != text_at(*resource, id_keyword_)) return nullptr;
  const std::string fragment = percent_decoded(uri.substr(std::min(hash + 1, uri.size())));
  const Json* target = nullptr;
  if (fragment.empty() || fragment.starts_with('/')) {
    target = follow_pointer(*resource, fragment);
    // Some generators give every part an $id, and still point from the root.
    if (target == nullptr && hash == 0) target = follow_pointer(root_, fragment);
  } else if (const auto anchor = anchors_.find({resource, fragment}); anchor != anchors_.end()) {
    target = anchor->second;
  }
  if (target == nullptr) reject(reference, "the schema has no such part");
  return target;
}

std::span<const Json> SchemaDocument::list(const Json& value) const {
  if (!value.is_array()) reject(value, "it must be a list");
  return value.get_ref<const Json::array_t&>();
}

const std::string& SchemaDocument::text(const Json& value) const {
  if (!value.is_string()) reject(value, "it must be a string");
  return value.get_ref<const std::string&>();
}

int32_t SchemaDocument::count(const Json& value) const {
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < 0 || number != std::floor(number)) reject(value, "it must be a whole number");
  return static_cast<int32_t>(std::min<double>(number, INT32_MAX));
}

std::string SchemaDocument::describe_keywords(const Json& schema) const {
  std::string names;
  for (const auto& part : schema.items()) names += (names.empty() ? "" : ", ") + part.key();
  return fmt::format("{}{} ({:.200})", name_, path_below(root_, schema).value_or(""), names);
}

void SchemaDocument::reject(const Json& value, std::string_view remedy) const {
  Field(&value, name_ + path_below(root_, value).value_or("")).reject(remedy);
}

void SchemaDocument::cannot_enforce(const Json& value, std::string_view when) const {
  if (!strict_) return;
  reject(value, fmt::format("that cannot be enforced {}; change it, or set strict to false", when));
}

}  // namespace lockstep::grammar
