#include "api/grammar/regex/cursor.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep::grammar {

bool SourceCursor::skip(std::string_view word) {
  if (!sees(word)) return false;
  offset_ += word.size();
  return true;
}

std::string_view SourceCursor::take_while(bool (*wanted)(char)) {
  const size_t first = offset_;
  while (!at_end() && wanted(text_[offset_])) ++offset_;
  return text_.substr(first, offset_ - first);
}

char32_t SourceCursor::take() {
  if (at_end()) reject("it ends too early");
  return next_character(text_, offset_);
}

char32_t SourceCursor::take_hexadecimal(size_t least_digits, size_t most_digits) {
  const std::string_view digits = rest().substr(0, most_digits);
  uint32_t value = 0;
  const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
  if (std::cmp_less(end - digits.data(), least_digits) || value > 0x10FFFF) {
    reject("the escape does not give a character's number in hexadecimal");
  }
  offset_ += end - digits.data();
  return value;
}

std::optional<int32_t> SourceCursor::take_count() {
  const auto is_space = [](char byte) { return byte == ' '; };
  take_while(is_space);
  const std::string_view digits = take_while([](char byte) { return byte >= '0' && byte <= '9'; });
  take_while(is_space);
  if (digits.empty()) return std::nullopt;
  int32_t count = kUnbounded;  // It stays so if the digits overflow: no reply is that long.
  std::from_chars(digits.data(), digits.data() + digits.size(), count);
  return count;
}

std::optional<Repetition> SourceCursor::take_repetition() {
  if (skip("*")) return Repetition{};
  if (skip("+")) return Repetition{.least = 1};
  if (skip("?")) return Repetition{.most = 1};
  const size_t start = offset_;
  if (!skip("{")) return std::nullopt;
  const std::optional<int32_t> least = take_count();
  const std::optional<int32_t> most = skip(",") ? take_count() : least;
  if ((!least && !most) || !skip("}")) {
    offset_ = start;
    return std::nullopt;
  }
  if (!least || least > most.value_or(kUnbounded)) reject("write a count as {n,m}, with n <= m");
  return Repetition{*least, most.value_or(kUnbounded)};
}

void SourceCursor::reject(std::string_view problem) const {
  const std::string_view before = text_.substr(0, offset_);
  const size_t column = count_characters(before.substr(before.rfind('\n') + 1)) + 1;
  fail_input("at line {}, column {}: {}", std::ranges::count(before, '\n') + 1, column, problem);
}

}  // namespace lockstep::grammar
