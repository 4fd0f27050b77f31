#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::preflight {

// As split_words, but the parts outlive `text`.
std::vector<std::string> parts_of(std::string_view text, std::string_view separators);

// Absent unless all of `text` is a number, in decimal or after "0x".
std::optional<int64_t> number_in(std::string_view text);

// The distinct items, in their order, with commas between them.
std::string distinct_list(const std::vector<std::string>& items);

}  // namespace lockstep::preflight
