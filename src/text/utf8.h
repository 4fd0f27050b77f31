#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace lockstep {

bool is_utf8(std::string_view bytes);

// Replaces each maximal broken sequence with U+FFFD, as Rust and Python do.
std::string repair_utf8(std::string_view bytes);

// Repairs a stream of bytes. However it is cut, the results join to repair_utf8() of the whole.
class Utf8Stream {
 public:
  // Holds back the start of a character whose end has not come.
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string held_;
};

// Counts the characters that begin in `text`, which may start or end inside one.
size_t count_characters(std::string_view text);

// The rest take valid UTF-8.

constexpr bool is_continuation_byte(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

// These return the character after or before `offset`, and move `offset` across it.
char32_t next_character(std::string_view text, size_t& offset);
char32_t previous_character(std::string_view text, size_t& offset);

void append_character(std::string& text, char32_t character);

template <class Predicate>
std::string_view trim_start_if(std::string_view text, Predicate drop) {
  for (size_t next = 0; !text.empty() && drop(next_character(text, next)); next = 0) {
    text.remove_prefix(next);
  }
  return text;
}

template <class Predicate>
std::string_view trim_end_if(std::string_view text, Predicate drop) {
  for (size_t end = text.size(); end > 0 && drop(previous_character(text, end));) {
    text = text.substr(0, end);
  }
  return text;
}

// Unicode's White_Space, which is what these trim.
bool is_white_space(char32_t character);
std::string_view trim_start(std::string_view text);
std::string_view trim_end(std::string_view text);
std::string_view trim(std::string_view text);

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace lockstep
