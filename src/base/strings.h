#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// The non-empty parts of `text` between any of `separators`.
std::vector<std::string_view> split_words(std::string_view text, std::string_view separators);

// Only ASCII letters change.
std::string lower_case(std::string_view text);

// Writes control characters as in "\x1b", so that the text cannot forge a line or drive a terminal.
std::string escape_controls(std::string_view text);

}  // namespace lockstep
