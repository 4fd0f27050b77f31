#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace lockstep::jinja {

struct List;
struct Dict;
struct Loop;
struct Statement;

struct Undefined {
  std::string_view name;  // What was looked up, for error messages.
};

struct None {};

// A macro, or else a built-in. Calls are resolved by name, so a built-in needs no more than this.
struct Callable {
  const Statement* macro = nullptr;
};

// A Python value as templates see it. It owns nothing: strings, which are UTF-8, and containers
// live in the Heap, the template or the input, all of which outlast a rendering.
class Value {
 public:
  Value() = default;
  Value(Undefined value) : data_(value) {}
  Value(None value) : data_(value) {}
  Value(bool value) : data_(value) {}
  Value(int64_t value) : data_(value) {}
  Value(double value) : data_(value) {}
  Value(std::string_view value) : data_(value) {}
  Value(List* value) : data_(value) {}
  Value(Dict* value) : data_(value) {}
  Value(const Loop* value) : data_(value) {}
  Value(Callable value) : data_(value) {}
  Value(const char*) = delete;  // It would become a bool.

  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&data_);
  }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }

  bool is_string() const { return is<std::string_view>(); }
  bool is_integral() const { return is<int64_t>() || is<bool>(); }
  bool is_number() const { return is_integral() || is<double>(); }
  bool is_absent() const { return is<Undefined>() || is<None>(); }
  bool truthy() const;

  // Null if the value is something else.
  List* list() const;
  Dict* dict() const;
  Dict* name_space() const;

  // These throw an input error if the value is something else.
  std::string_view string() const;
  int64_t integer() const;
  double number() const;

  std::string_view type_name() const;  // Python's.
  void require_defined() const;
  [[noreturn]] void fail_expected(std::string_view expected) const;

 private:
  std::variant<Undefined, None, bool, int64_t, double, std::string_view, List*, Dict*, const Loop*,
               Callable>
      data_;
};

struct List {
  // A generator is what filters such as `select` give. It is true even when it is empty.
  enum class Kind : uint8_t { kList, kTuple, kGenerator };

  std::vector<Value> items;
  Kind kind = Kind::kList;
};

struct Dict {
  std::vector<std::pair<Value, Value>> entries;  // In order of insertion.
  bool is_namespace = false;
};

// The `loop` variable.
struct Loop {
  std::vector<Value> items;
  int64_t index = 0;
};

}  // namespace lockstep::jinja
