#include "text/jinja/builtins.h"

#include "base/error.h"

namespace lockstep::jinja {
namespace {

// Empty past the last one.
std::string_view parameter_name(std::string_view parameters, size_t index) {
  for (; index > 0; --index) {
    const size_t space = parameters.find(' ');
    if (space == std::string_view::npos) return "";
    parameters.remove_prefix(space + 1);
  }
  return parameters.substr(0, parameters.find(' '));
}

}  // namespace

Value BuiltinCall::operator[](size_t index) const {
  if (index < arguments.positional.size()) return arguments.positional[index];
  return keyword(parameter_name(builtin.parameters, index));
}

Value BuiltinCall::get_or(size_t index, Value fallback) const {
  const Value value = (*this)[index];
  return value.is<Undefined>() ? fallback : value;
}

Value BuiltinCall::keyword(std::string_view name) const {
  for (const auto& [keyword, value] : arguments.keywords) {
    if (keyword == name) return value;
  }
  return Undefined{name};
}

void Builtin::check_positional(size_t count) const {
  if (parameters != "*" && count > 0 && parameter_name(parameters, count - 1).empty()) {
    fail_input("'{}' with {} arguments is not supported", name, count);
  }
}

void Builtin::check_keyword(std::string_view keyword) const {
  if (parameters == "*") return;
  for (size_t index = 0; parameter_name(parameters, index) != keyword; ++index) {
    if (parameter_name(parameters, index).empty()) {
      fail_input("the argument '{}' of '{}' is not supported", keyword, name);
    }
  }
}

Value Builtin::call(Heap& heap, Value self, Arguments arguments) const {
  const DepthGuard level = heap.descend();
  heap.spend_steps(arguments.positional.size() + arguments.keywords.size());
  check_positional(arguments.positional.size());
  for (const auto& keyword : arguments.keywords) check_keyword(keyword.first);
  return run({heap, *this, self, std::move(arguments)});
}

const Builtin& find_builtin(Builtin::Kind kind, std::string_view name) {
  const std::pair<std::string_view, std::span<const Builtin>> tables[] = {
      {"filter", filters()}, {"test", tests()}, {"method", methods()}, {"function", functions()}};
  const auto& [noun, table] = tables[static_cast<int>(kind)];
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return builtin;
  }
  fail_input("the {} '{}' is not supported", noun, name);
}

}  // namespace lockstep::jinja
