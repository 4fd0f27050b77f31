#include "base/strings.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

namespace lockstep {

std::vector<std::string_view> split_words(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    if (end > 0) words.push_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return words;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string escape_controls(std::string_view text) {
  std::string escaped;
  unsigned char before = 0;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool two_bytes = before == 0xc2 && byte >= 0x80 && byte < 0xa0;  // U+0080 to U+009F.
    if (two_bytes) escaped.pop_back();
    if (two_bytes || byte < 0x20 || byte == 0x7f) {
      escaped += fmt::format("\\x{:02x}", byte);
    } else {
      escaped += c;
    }
    before = byte;
  }
  return escaped;
}

}  // namespace lockstep
