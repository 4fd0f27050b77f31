#include "preflight/text.h"

#include <algorithm>
#include <charconv>

#include "base/list.h"
#include "base/strings.h"

namespace lockstep::preflight {

std::vector<std::string> parts_of(std::string_view text, std::string_view separators) {
  const std::vector<std::string_view> words = split_words(text, separators);
  return {words.begin(), words.end()};
}

std::optional<int64_t> number_in(std::string_view text) {
  const bool hexadecimal = text.starts_with("0x");
  if (hexadecimal) text.remove_prefix(2);
  int64_t number = 0;
  const auto [stop, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, hexadecimal ? 16 : 10);
  if (error != std::errc() || stop != text.data() + text.size()) return {};
  return number;
}

std::string distinct_list(const std::vector<std::string>& items) {
  std::vector<std::string> distinct;
  for (const std::string& item : items) {
    if (std::ranges::count(distinct, item) == 0) distinct.push_back(item);
  }
  return join(distinct, ", ");
}

}  // namespace lockstep::preflight
