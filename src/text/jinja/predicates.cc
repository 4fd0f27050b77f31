// Jinja's tests, as in `x is defined`.

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"

namespace lockstep::jinja {
namespace {

template <class T>
Value is_type(const BuiltinCall& call) {
  return call.self.is<T>();
}

template <bool kValue>
Value is_constant(const BuiltinCall& call) {
  return call.self.is<bool>() && call.self.truthy() == kValue;
}

template <Operator kOperator>
Value compare(const BuiltinCall& call) {
  return apply(call.heap, kOperator, call.self, call[0]);
}

Value is_sequence(const BuiltinCall& call) {
  return call.self.is_string() || call.self.list() != nullptr || call.self.dict() != nullptr ||
         call.self.is<Undefined>();
}

Value has_remainder(const BuiltinCall& call, Value divisor, int64_t remainder) {
  return equal(call.heap, apply(call.heap, Operator::kModulo, call.self, divisor), remainder);
}

Value is_same(const BuiltinCall& call) {
  if (call.self.list() != nullptr) return call.self.list() == call[0].list();
  if (call.self.dict() != nullptr) return call.self.dict() == call[0].dict();
  return call.self.type_name() == call[0].type_name() && equal(call.heap, call.self, call[0]);
}

constexpr Builtin kTests[] = {
    {"defined", "", [](const BuiltinCall& c) { return Value(!c.self.is<Undefined>()); }},
    {"undefined", "", is_type<Undefined>},
    {"none", "", is_type<None>},
    {"boolean", "", is_type<bool>},
    {"true", "", is_constant<true>},
    {"false", "", is_constant<false>},
    {"integer", "", is_type<int64_t>},
    {"float", "", is_type<double>},
    {"number", "", [](const BuiltinCall& c) { return Value(c.self.is_number()); }},
    {"string", "", is_type<std::string_view>},
    {"mapping", "", [](const BuiltinCall& c) { return Value(c.self.dict() != nullptr); }},
    {"sequence", "", is_sequence},
    {"iterable", "", is_sequence},
    {"callable", "", is_type<Callable>},
    {"odd", "", [](const BuiltinCall& c) { return has_remainder(c, int64_t{2}, 1); }},
    {"even", "", [](const BuiltinCall& c) { return has_remainder(c, int64_t{2}, 0); }},
    {"divisibleby", "num", [](const BuiltinCall& c) { return has_remainder(c, c[0], 0); }},
    {"sameas", "other", is_same},
    {"in", "seq", compare<Operator::kIn>},
    {"==", "b", compare<Operator::kEqual>},
    {"eq", "b", compare<Operator::kEqual>},
    {"equalto", "b", compare<Operator::kEqual>},
    {"!=", "b", compare<Operator::kNotEqual>},
    {"ne", "b", compare<Operator::kNotEqual>},
    {"<", "b", compare<Operator::kLess>},
    {"lt", "b", compare<Operator::kLess>},
    {"lessthan", "b", compare<Operator::kLess>},
    {"<=", "b", compare<Operator::kLessOrEqual>},
    {"le", "b", compare<Operator::kLessOrEqual>},
    {">", "b", compare<Operator::kGreater>},
    {"gt", "b", compare<Operator::kGreater>},
    {"greaterthan", "b", compare<Operator::kGreater>},
    {">=", "b", compare<Operator::kGreaterOrEqual>},
    {"ge", "b", compare<Operator::kGreaterOrEqual>},
};

}  // namespace

std::span<const Builtin> tests() {
  return kTests;
}

}  // namespace lockstep::jinja
