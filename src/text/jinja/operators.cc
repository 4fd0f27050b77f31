#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/jinja/containers.h"
#include "text/jinja/printing.h"

namespace lockstep::jinja {
namespace {

[[noreturn]] void fail_operands(Operator op, Value left, Value right) {
  left.require_defined();
  right.require_defined();
  fail_input("'{}' does not apply to {} and {}", kOperatorSpellings[static_cast<int>(op)],
             left.type_name(), right.type_name());
}

bool are_alike_lists(Value left, Value right) {
  return left.list() != nullptr && right.list() != nullptr &&
         left.list()->kind == right.list()->kind;
}

int64_t integer_arithmetic(Heap& heap, Operator op, int64_t left, int64_t right) {
  int64_t result = 1;
  bool overflow = false;
  if (op == Operator::kAdd) {
    overflow = __builtin_add_overflow(left, right, &result);
  } else if (op == Operator::kSubtract) {
    overflow = __builtin_sub_overflow(left, right, &result);
  } else if (op == Operator::kMultiply || (op == Operator::kFloorDivide && right == -1)) {
    overflow = __builtin_mul_overflow(left, right, &result);
  } else if (op == Operator::kPower) {
    heap.spend_steps(right);
    for (; right > 0 && !overflow; --right)
      overflow = __builtin_mul_overflow(result, left, &result);
  } else {
    // Python rounds the quotient down, so the remainder has the divisor's sign.
    const int64_t remainder = right == -1 ? 0 : left % right;
    const bool adjust = remainder != 0 && (remainder < 0) != (right < 0);
    result = op == Operator::kModulo ? remainder + (adjust ? right : 0)
                                     : left / right - (adjust ? 1 : 0);
  }
  if (overflow) fail_input("an integer does not fit in 64 bits");
  return result;
}

double float_arithmetic(Operator op, double left, double right) {
  if (op == Operator::kAdd) return left + right;
  if (op == Operator::kSubtract) return left - right;
  if (op == Operator::kMultiply) return left * right;
  if (op == Operator::kDivide) return left / right;
  if (op == Operator::kPower) return std::pow(left, right);
  double remainder = std::fmod(left, right);
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == Operator::kModulo ? remainder : std::round((left - remainder) / right);
}

Value arithmetic(Heap& heap, Operator op, Value left, Value right) {
  const bool divides =
      op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  if (divides && right.number() == 0) fail_input("division by zero");
  const bool fraction = op == Operator::kDivide || (op == Operator::kPower && right.number() < 0);
  if (left.is_integral() && right.is_integral() && !fraction) {
    return integer_arithmetic(heap, op, left.integer(), right.integer());
  }
  return float_arithmetic(op, left.number(), right.number());
}

Value concatenate(Heap& heap, Value left, Value right) {
  std::string text;
  print(heap, left, text);
  print(heap, right, text);
  return heap.make_string(std::move(text));
}

Value repeat(Heap& heap, Value sequence, int64_t count) {
  heap.spend_steps(std::max<int64_t>(count, 0));
  if (const List* list = sequence.list()) {
    std::vector<Value> items;
    for (; count > 0; --count) {
      heap.spend_steps(list->items.size());
      items.insert(items.end(), list->items.begin(), list->items.end());
    }
    return heap.make_list(std::move(items), list->kind);
  }
  std::string text;
  for (; count > 0; --count) heap.append(text, sequence.string());
  return heap.make_string(std::move(text));
}

Value combine(Heap& heap, Operator op, Value left, Value right) {
  if (left.is_number() && right.is_number()) return arithmetic(heap, op, left, right);
  if (op == Operator::kAdd && left.is_string() && right.is_string()) {
    return concatenate(heap, left, right);
  }
  if (op == Operator::kAdd && are_alike_lists(left, right)) {
    std::vector<Value> items = left.list()->items;
    items.insert(items.end(), right.list()->items.begin(), right.list()->items.end());
    return heap.make_list(std::move(items), left.list()->kind);
  }
  if (op == Operator::kMultiply) {
    if (left.is_integral()) std::swap(left, right);
    if (right.is_integral() && (left.is_string() || left.list() != nullptr)) {
      return repeat(heap, left, right.integer());
    }
  }
  fail_operands(op, left, right);
}

bool is_in(Heap& heap, Value item, Value container) {
  if (container.is_string()) {
    return find_text(heap, container.string(), item.string()) != std::string_view::npos;
  }
  if (container.dict() != nullptr) return find_entry(heap, *container.dict(), item) != nullptr;
  const std::vector<Value> items = iterate(heap, container);
  return std::any_of(items.begin(), items.end(),
                     [&](Value other) { return equal(heap, item, other); });
}

// The index of the first items that differ, or the size of the shorter list.
size_t first_difference(Heap& heap, const List& left, const List& right) {
  size_t index = 0;
  while (index < std::min(left.items.size(), right.items.size()) &&
         equal(heap, left.items[index], right.items[index])) {
    ++index;
  }
  return index;
}

bool equal_dicts(Heap& heap, Dict& left, Dict& right) {
  return left.entries.size() == right.entries.size() &&
         std::all_of(left.entries.begin(), left.entries.end(), [&](const auto& entry) {
           const Value* other = find_entry(heap, right, entry.first);
           return other != nullptr && equal(heap, entry.second, *other);
         });
}

}  // namespace

Value apply(Heap& heap, Operator op, Value left, Value right) {
  switch (op) {
    case Operator::kConcatenate:
      return concatenate(heap, left, right);
    case Operator::kEqual:
    case Operator::kNotEqual:
      return equal(heap, left, right) == (op == Operator::kEqual);
    case Operator::kIn:
    case Operator::kNotIn:
      return is_in(heap, left, right) == (op == Operator::kIn);
    case Operator::kGreater:
    case Operator::kGreaterOrEqual:
      std::swap(left, right);
      [[fallthrough]];
    case Operator::kLess:
    case Operator::kLessOrEqual: {
      const bool strict = op == Operator::kLess || op == Operator::kGreater;
      return less(heap, left, right) || (!strict && equal(heap, left, right));
    }
    default:
      return combine(heap, op, left, right);
  }
}

bool equal(Heap& heap, Value left, Value right) {
  const DepthGuard level = heap.descend();
  if (left.is_string() && right.is_string()) {
    if (left.string().size() == right.string().size()) heap.spend_bytes(left.string().size());
    return left.string() == right.string();
  }
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (are_alike_lists(left, right)) {
    const size_t size = left.list()->items.size();
    return size == right.list()->items.size() &&
           first_difference(heap, *left.list(), *right.list()) == size;
  }
  if (left.dict() != nullptr && right.dict() != nullptr) {
    return equal_dicts(heap, *left.dict(), *right.dict());
  }
  if (left.name_space() != nullptr) return left.name_space() == right.name_space();
  return left.is_absent() && left.type_name() == right.type_name();
}

bool less(Heap& heap, Value left, Value right) {
  const DepthGuard level = heap.descend();
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) {
    heap.spend_bytes(std::min(left.string().size(), right.string().size()));
    return left.string() < right.string();
  }
  if (!are_alike_lists(left, right)) fail_operands(Operator::kLess, left, right);
  const std::vector<Value>& a = left.list()->items;
  const std::vector<Value>& b = right.list()->items;
  const size_t index = first_difference(heap, *left.list(), *right.list());
  return index < b.size() && (index == a.size() || less(heap, a[index], b[index]));
}

size_t find_text(Heap& heap, std::string_view text, std::string_view part, size_t offset) {
  if (part.empty()) return offset;
  if (text.size() - offset < part.size()) return std::string_view::npos;
  const auto* found = static_cast<const char*>(
      memmem(text.data() + offset, text.size() - offset, part.data(), part.size()));
  const size_t end = found == nullptr ? text.size() : found - text.data();
  heap.spend_bytes(end - offset + part.size());
  return found == nullptr ? std::string_view::npos : end;
}

}  // namespace lockstep::jinja
