#pragma once

#include <cstdint>
#include <string_view>

#include "text/jinja/heap.h"
#include "text/jinja/value.h"

// Python's string operations, which filters and methods share.
namespace lockstep::jinja {

bool is_python_space(char32_t character);

enum class StripSides : uint8_t { kStart, kEnd, kBoth };

// Strips white space if `characters` is absent.
Value strip(Heap& heap, std::string_view text, Value characters, StripSides ends);

enum class LetterCase : uint8_t {
  kLower,
  kUpper,
  kCapitalized,
  kTitleOfFilter,  // A word starts after white space, a hyphen or an opening bracket.
  kTitleOfMethod,  // A word starts after anything but a letter.
};

Value change_case(Heap& heap, std::string_view text, LetterCase style);

// A negative or absent `limit` is no limit.
Value replace(Heap& heap, std::string_view text, std::string_view from, std::string_view to,
              Value limit);
Value split(Heap& heap, std::string_view text, Value separator, Value limit);
Value split_from_end(Heap& heap, std::string_view text, Value separator, Value limit);
Value split_lines(Heap& heap, std::string_view text);
Value join(Heap& heap, std::string_view separator, const std::vector<Value>& items);

}  // namespace lockstep::jinja
