#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// As in "rank 3" or "ranks 0-7, 9". `numbers` ascends.
inline std::string counted_list(std::string_view noun, const std::vector<int>& numbers) {
  std::string text = std::string(noun) + (numbers.size() == 1 ? " " : "s ");
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text += (first == 0 ? "" : ", ") + std::to_string(numbers[first]);
    if (last > first) text += "-" + std::to_string(numbers[last]);
  }
  return text;
}

inline std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text.append(i == 0 ? "" : separator).append(parts[i]);
  return text;
}

}  // namespace lockstep
