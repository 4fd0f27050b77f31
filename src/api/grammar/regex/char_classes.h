#pragma once

#include <optional>
#include <string_view>
#include <utility>

#include "api/grammar/regex/char_set.h"

namespace lockstep::grammar {

// What a class such as \w or [^\d,] means in ECMAScript, which JSON Schema prescribes, and in
// Python and Rust, whose validators most clients run. There \w and \d reach beyond ASCII.
struct CharClass {
  CharSet ecma;
  CharSet python;

  CharClass(CharSet ecma, CharSet python) : ecma(std::move(ecma)), python(std::move(python)) {}
  explicit CharClass(const CharSet& both) : CharClass(both, both) {}

  CharClass operator~() const { return {~ecma, ~python}; }
};

CharClass dot_class();
// For one of the letters in \d, \s, \w, \D, \S and \W.
std::optional<CharClass> escape_class(char32_t letter);
// For what stands in \p{...}, if that is a general category, such as L, Lu or Letter.
std::optional<CharSet> general_category(std::string_view name);

}  // namespace lockstep::grammar
