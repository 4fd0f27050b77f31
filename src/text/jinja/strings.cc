#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <limits>
#include <string>
#include <utility>

#include "base/error.h"
#include "text/jinja/containers.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

int64_t count_or_all(Value limit) {
  const bool all = limit.is_absent() || limit.integer() < 0;
  return all ? std::numeric_limits<int64_t>::max() : limit.integer();
}

bool starts_word(LetterCase style, char32_t previous) {
  if (style == LetterCase::kTitleOfFilter) {
    return is_python_space(previous) || std::u32string_view(U"-({[<").find(previous) != kNotFound;
  }
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(previous));
  return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
}

std::vector<Value> split_on_spaces(Heap& heap, std::string_view text, int64_t count) {
  heap.spend_bytes(text.size());
  std::vector<Value> words;
  for (; !(text = trim_start_if(text, is_python_space)).empty(); --count) {
    const std::string_view rest =
        count == 0 ? "" : trim_start_if(text, [](char32_t c) { return !is_python_space(c); });
    heap.spend_steps(1);
    words.emplace_back(text.substr(0, text.size() - rest.size()));
    text = rest;
  }
  return words;
}

Value reversed(Heap& heap, Value sequence) {
  return get_slice(heap, sequence, None{}, None{}, int64_t{-1});
}

}  // namespace

bool is_python_space(char32_t character) {
  return is_white_space(character) || (character >= 0x1C && character <= 0x1F);
}

Value strip(Heap& heap, std::string_view text, Value characters, StripSides ends) {
  const auto drop = [&](char32_t character) {
    heap.spend_steps(1);
    if (characters.is_absent()) return is_python_space(character);
    std::string encoded;
    append_character(encoded, character);
    return find_text(heap, characters.string(), encoded) != kNotFound;
  };
  if (ends != StripSides::kEnd) text = trim_start_if(text, drop);
  if (ends != StripSides::kStart) text = trim_end_if(text, drop);
  return text;
}

Value change_case(Heap& heap, std::string_view text, LetterCase style) {
  heap.spend_bytes(4 * text.size());
  std::string result;
  char32_t previous = ' ';
  for (size_t offset = 0; offset < text.size();) {
    const bool upper = style == LetterCase::kUpper ||
                       (style == LetterCase::kCapitalized && offset == 0) ||
                       (style >= LetterCase::kTitleOfFilter && starts_word(style, previous));
    previous = next_character(text, offset);
    const auto character = static_cast<int32_t>(previous);
    if (style == LetterCase::kUpper && previous == U'ß') {
      result += "SS";
    } else {
      append_character(result, upper ? utf8proc_toupper(character) : utf8proc_tolower(character));
    }
  }
  return heap.make_string(std::move(result));
}

Value replace(Heap& heap, std::string_view text, std::string_view from, std::string_view to,
              Value limit) {
  if (!from.empty()) return join(heap, to, split(heap, text, from, limit).list()->items);
  // The empty string is found before each character and at the end.
  std::string result;
  int64_t count = count_or_all(limit);
  for (const Value& character : iterate(heap, text)) {
    if (count-- > 0) heap.append(result, to);
    heap.append(result, character.string());
  }
  if (count > 0) heap.append(result, to);
  return heap.make_string(std::move(result));
}

Value split(Heap& heap, std::string_view text, Value separator, Value limit) {
  int64_t count = count_or_all(limit);
  if (separator.is_absent()) return heap.make_list(split_on_spaces(heap, text, count));
  if (separator.string().empty()) fail_input("a string cannot be split on an empty separator");
  std::vector<Value> parts;
  for (; count > 0; --count) {
    const size_t end = find_text(heap, text, separator.string());
    if (end == kNotFound) break;
    heap.spend_steps(1);
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + separator.string().size());
  }
  parts.emplace_back(text);
  return heap.make_list(std::move(parts));
}

Value split_from_end(Heap& heap, std::string_view text, Value separator, Value limit) {
  if (!separator.is_absent()) separator = reversed(heap, separator.string());
  const Value parts = split(heap, reversed(heap, text).string(), separator, limit);
  for (Value& part : parts.list()->items) part = reversed(heap, part);
  return reversed(heap, parts);
}

Value split_lines(Heap& heap, std::string_view text) {
  constexpr std::u32string_view kLineEnds = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  heap.spend_bytes(text.size());
  std::vector<Value> lines;
  while (!text.empty()) {
    const std::string_view rest =
        trim_start_if(text, [&](char32_t c) { return kLineEnds.find(c) == kNotFound; });
    heap.spend_steps(1);
    lines.emplace_back(text.substr(0, text.size() - rest.size()));
    size_t line_end = rest.starts_with("\r\n") ? 1 : 0;
    if (!rest.empty()) next_character(rest, line_end);
    text = rest.substr(line_end);
  }
  return heap.make_list(std::move(lines));
}

Value join(Heap& heap, std::string_view separator, const std::vector<Value>& items) {
  std::string text;
  for (const Value& item : items) {
    if (&item != items.data()) heap.append(text, separator);
    print(heap, item, text);
  }
  return heap.make_string(std::move(text));
}

}  // namespace lockstep::jinja
