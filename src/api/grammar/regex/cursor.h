#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "api/grammar/regex/regex.h"

namespace lockstep::grammar {

struct Repetition {
  int32_t least = 0;
  int32_t most = kUnbounded;
};

// A position in the UTF-8 text of a regular expression or a GBNF grammar, and the parts of syntax
// that the two share.
class SourceCursor {
 public:
  explicit SourceCursor(std::string_view text) : text_(text) {}

  std::string_view rest() const { return text_.substr(offset_); }
  bool at_end() const { return offset_ == text_.size(); }
  bool sees(std::string_view word) const { return rest().starts_with(word); }
  bool skip(std::string_view word);
  std::string_view take_while(bool (*wanted)(char));
  char32_t take();

  char32_t take_hexadecimal(size_t least_digits, size_t most_digits);
  std::optional<Repetition> take_repetition();  // *, +, ?, {n}, {n,} or {n,m}, if one follows.

  // Throws an input error that names the position.
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  std::optional<int32_t> take_count();

  std::string_view text_;
  size_t offset_ = 0;
};

}  // namespace lockstep::grammar
