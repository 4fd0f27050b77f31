#pragma once

#include <cstdint>
#include <string_view>

#include "text/jinja/heap.h"
#include "text/jinja/value.h"

// Python's operators. Operands of the wrong types, and integer overflow, are input errors.
namespace lockstep::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// Indexed by Operator.
inline constexpr std::string_view kOperatorSpellings[] = {
    "+", "-", "*", "/", "//", "%", "**", "~", "==", "!=", "<", "<=", ">", ">=", "in", "not in"};

Value apply(Heap& heap, Operator op, Value left, Value right);
bool equal(Heap& heap, Value left, Value right);
bool less(Heap& heap, Value left, Value right);

// Like std::string_view::find, but linear in the worst case, and charged to the heap.
size_t find_text(Heap& heap, std::string_view text, std::string_view part, size_t offset = 0);

}  // namespace lockstep::jinja
