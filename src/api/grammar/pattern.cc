#include "api/grammar/pattern.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

using Characters = std::vector<std::pair<char32_t, char32_t>>;  // Ranges, both ends included.

constexpr char32_t kLast = 0x10FFFF;

// The result ascends, whatever the order of `set`.
Characters complement(Characters set) {
  std::ranges::sort(set);
  Characters rest;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  if (next <= kLast) rest.emplace_back(next, kLast);
  return rest;
}

bool has(const Characters& set, char32_t character) {
  return std::ranges::any_of(set, [&](const auto& range) {
    return range.first <= character && character <= range.second;
  });
}

Characters only(char32_t character) {
  return {{character, character}};
}

// Reads the parts of a pattern that stand for one character. Each gives nothing if it is malformed.
class AtomReader {
 public:
  explicit AtomReader(std::string_view text) : text_(text) {}

  size_t length() const { return offset_; }

  std::optional<Characters> atom() {
    if (skip('.')) return complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}});
    return skip('[') ? bracketed() : single();
  }

 private:
  bool skip(char byte) {
    const bool found = text_.substr(offset_).starts_with(byte);
    offset_ += found ? 1 : 0;
    return found;
  }

  std::optional<Characters> bracketed() {
    const bool negated = skip('^');
    Characters set;
    while (!skip(']')) {
      std::optional<Characters> item = single();
      if (!item) return std::nullopt;
      if (!text_.substr(offset_).starts_with("-]") && is_one(*item) && skip('-')) {
        const std::optional<Characters> last = single();
        if (!last || !is_one(*last) || *last < *item) return std::nullopt;
        item->front().second = last->front().second;
      }
      set.insert(set.end(), item->begin(), item->end());
    }
    return negated ? complement(set) : set;
  }

  std::optional<Characters> single() {
    const bool escaped = skip('\\');
    if (offset_ == text_.size()) return std::nullopt;
    const char32_t character = next_character(text_, offset_);
    return escaped ? escape(character) : only(character);
  }

  std::optional<Characters> escape(char32_t letter) {
    if (letter >= 0x80 || std::isalnum(static_cast<int>(letter)) == 0) return only(letter);
    if (letter == 'D' || letter == 'S' || letter == 'W') return complement(*escape(letter | 0x20));
    if (letter == 'd') return Characters{{'0', '9'}};
    if (letter == 's') return Characters{{'\t', '\r'}, {' ', ' '}};
    if (letter == 'w') return Characters{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    if (letter == 'x' || letter == 'u') return hexadecimal(letter == 'x' ? 2 : 4);
    const size_t control = std::string_view("tnvfr").find(static_cast<char>(letter));
    if (control == std::string_view::npos) return std::nullopt;
    return only('\t' + control);
  }

  std::optional<Characters> hexadecimal(size_t count) {
    const std::string_view digits = text_.substr(offset_, count);
    uint32_t value = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
    if (std::cmp_not_equal(end - digits.data(), count)) return std::nullopt;
    offset_ += count;
    return only(value);
  }

  static bool is_one(const Characters& set) {
    return set.size() == 1 && set[0].first == set[0].second;
  }

  std::string_view text_;
  size_t offset_ = 0;
};

// Control characters that have no short escape are left out. So are all escapes in a counted
// repetition: xgrammar is a thousand times slower to follow one of anything but a plain class.
std::string spelled_in_json(const Characters& set, bool is_counted) {
  Characters not_bare = complement(set);
  not_bare.insert(not_bare.end(), {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}, {0xD800, 0xDFFF}});
  std::string choices;
  // However it is written, xgrammar reads a class that begins with a caret as negated.
  if (const Characters bare = complement(not_bare); !bare.empty() && bare[0].first == '^') {
    choices += R"(|\^)";
    not_bare.emplace_back('^', '^');
  }
  std::string ranges;
  for (const auto& [first, last] : complement(not_bare)) {
    ranges += fmt::format(R"(\U{:08X}-\U{:08X})", uint32_t{first}, uint32_t{last});
  }
  if (!ranges.empty()) choices += "|[" + ranges + "]";

  constexpr std::pair<char, const char*> kEscapes[] = {
      {'"', "\""}, {'\\', R"(\\)"}, {'\n', "n"}, {'\r', "r"}, {'\t', "t"}};
  std::string letters;
  for (const auto& [character, letter] : kEscapes) letters += has(set, character) ? letter : "";
  if (!letters.empty() && (!is_counted || choices.empty())) choices += R"(|\\[)" + letters + "]";
  return choices.empty() ? "[]" : "(?:" + choices.substr(1) + ")";
}

}  // namespace

std::string pattern_in_json(std::string_view pattern) {
  std::string result;
  while (!pattern.empty()) {
    AtomReader reader(pattern);
    const std::optional<Characters> set = reader.atom();
    if (!set) return result.append(pattern);
    const bool needs_escapes =
        has(*set, '"') || has(*set, '\\') || (!set->empty() && std::ranges::min(*set).first < ' ');
    const std::string_view atom = pattern.substr(0, reader.length());
    pattern.remove_prefix(atom.size());
    result += needs_escapes ? spelled_in_json(*set, pattern.starts_with('{')) : atom;
  }
  return result;
}

}  // namespace lockstep::grammar
