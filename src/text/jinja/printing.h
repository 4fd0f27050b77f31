#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/heap.h"
#include "text/jinja/value.h"

namespace lockstep::jinja {

// Appends Python's str(value).
void print(Heap& heap, Value value, std::string& output);
std::string_view to_text(Heap& heap, Value value);

// The options of Python's json.dumps.
struct JsonStyle {
  std::optional<std::string_view> indent;
  std::string_view item_separator = ", ";
  std::string_view key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};

Value to_json(Heap& heap, Value value, const JsonStyle& style);

}  // namespace lockstep::jinja
