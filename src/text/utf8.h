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

// The rest take valid UTF-8.

constexpr bool is_continuation_byte(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

// These return the character after or before `offset`, and move `offset` across it.
char32_t next_character(std::string_view text, size_t& offset);
char32_t previous_character(std::string_view text, size_t& offset);

size_t count_characters(std::string_view text);
void append_character(std::string& text, char32_t character);

}  // namespace lockstep
