#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/heap.h"
#include "text/jinja/value.h"

namespace lockstep::jinja {

struct Builtin;

struct Arguments {
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> keywords;
};

// One call of a built-in.
struct BuiltinCall {
  Heap& heap;
  const Builtin& builtin;
  Value self;  // What is filtered or tested, or has the method.
  Arguments arguments;

  // The argument for the built-in's parameter at `index`, given by position or by name.
  Value operator[](size_t index) const;
  Value get_or(size_t index, Value fallback) const;
  Value keyword(std::string_view name) const;
};

struct Builtin {
  enum class Kind : uint8_t { kFilter, kTest, kMethod, kFunction };

  std::string_view name;
  std::string_view parameters;  // Their names, with a space between; "*" takes any arguments.
  Value (*run)(const BuiltinCall&);

  // These throw an input error for an argument that the built-in would not look at.
  void check_positional(size_t count) const;
  void check_keyword(std::string_view keyword) const;

  Value call(Heap& heap, Value self, Arguments arguments) const;
};

std::span<const Builtin> filters();
std::span<const Builtin> tests();
std::span<const Builtin> methods();
std::span<const Builtin> functions();

// Throws an input error that names it if there is none.
const Builtin& find_builtin(Builtin::Kind kind, std::string_view name);

}  // namespace lockstep::jinja
