#include "api/grammar/regex/char_classes.h"

#include <utf8proc.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace lockstep::grammar {
namespace {

using Categories = std::map<std::string, CharSet, std::less<>>;

// By their names of two letters, and in groups by the first.
Categories list_categories() {
  std::map<std::string, std::vector<CharRange>> ranges;
  constexpr int32_t kEnd = 0x110000;
  for (int32_t first = 0, next = 0; first < kEnd; first = next) {
    const utf8proc_category_t category = utf8proc_category(first);
    while (next < kEnd && utf8proc_category(next) == category) ++next;
    const std::string name = utf8proc_category_string(first);
    for (const std::string& key : {name, name.substr(0, 1)}) {
      ranges[key].push_back({static_cast<char32_t>(first), static_cast<char32_t>(next - 1)});
    }
  }
  Categories categories;
  for (auto& [name, list] : ranges) categories.emplace(name, std::move(list));
  return categories;
}

const Categories& categories() {
  static const Categories all = list_categories();
  return all;
}

const CharSet& category(const char* name) {
  return categories().at(name);
}

}  // namespace

CharClass dot_class() {
  return ~CharClass(CharSet({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}), CharSet('\n'));
}

std::optional<CharClass> escape_class(char32_t letter) {
  if (letter == 'D' || letter == 'S' || letter == 'W') return ~*escape_class(letter | 0x20);
  if (letter == 'd') return CharClass(CharSet('0', '9'), category("Nd"));
  if (letter == 's') {
    const CharSet common = CharSet('\t', '\r') | category("Z");
    return CharClass(common | CharSet(0xFEFF), common | CharSet(0x1C, 0x1F) | CharSet(0x85));
  }
  if (letter != 'w') return std::nullopt;
  static const CharClass word(CharSet({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}),
                              category("L") | category("N") | CharSet('_'));
  return word;
}

std::optional<CharSet> general_category(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kLongNames[] = {
      {"Letter", "L"},      {"Mark", "M"},   {"Number", "N"},
      {"Punctuation", "P"}, {"Symbol", "S"}, {"Separator", "Z"}};
  for (const auto& [long_name, short_name] : kLongNames) {
    if (name == long_name) name = short_name;
  }
  const auto found = categories().find(name);
  return found == categories().end() ? std::nullopt : std::optional(found->second);
}

}  // namespace lockstep::grammar
