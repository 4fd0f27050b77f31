#include "text/jinja/value.h"

#include "base/error.h"

namespace lockstep::jinja {

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !string().empty();
  if (list() != nullptr) return list()->kind == List::Kind::kGenerator || !list()->items.empty();
  if (dict() != nullptr) return !dict()->entries.empty();
  return !is_absent();
}

List* Value::list() const {
  return is<List*>() ? *get_if<List*>() : nullptr;
}

Dict* Value::dict() const {
  return is<Dict*>() && name_space() == nullptr ? *get_if<Dict*>() : nullptr;
}

Dict* Value::name_space() const {
  return is<Dict*>() && (*get_if<Dict*>())->is_namespace ? *get_if<Dict*>() : nullptr;
}

std::string_view Value::string() const {
  if (!is_string()) fail_expected("a string");
  return *get_if<std::string_view>();
}

int64_t Value::integer() const {
  if (!is_integral()) fail_expected("an integer");
  return is<bool>() ? static_cast<int64_t>(*get_if<bool>()) : *get_if<int64_t>();
}

double Value::number() const {
  if (!is_number()) fail_expected("a number");
  return is<double>() ? *get_if<double>() : static_cast<double>(integer());
}

std::string_view Value::type_name() const {
  constexpr std::string_view kNames[] = {"undefined", "None", "bool", "int",  "float",
                                         "str",       "list", "dict", "loop", "function"};
  static_assert(std::size(kNames) == std::variant_size_v<decltype(data_)>);
  return name_space() != nullptr ? "namespace" : kNames[data_.index()];
}

void Value::require_defined() const {
  if (is<Undefined>()) fail_input("'{}' is undefined", get_if<Undefined>()->name);
}

void Value::fail_expected(std::string_view expected) const {
  require_defined();
  fail_input("expected {}, got {}", expected, type_name());
}

}  // namespace lockstep::jinja
